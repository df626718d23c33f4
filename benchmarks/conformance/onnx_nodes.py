"""Run ONNX's own operator tests through `tvm_ext.load` and `tvm_ext.build`.

    python -m benchmarks.conformance.onnx_nodes [--ordinary] [--sample N] [--only REGEX] [--verbose]

Exits with 1 if a case gives a wrong value, a foreign error or a dead process.
"""

import argparse
import collections
import multiprocessing
import random
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from testbed.onnx_conformance import Outcome, all_cases, is_ordinary, judge


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ordinary", action="store_true", help="run the ordinary cases alone")
    parser.add_argument("--sample", type=int, help="run this many cases, drawn with a fixed seed")
    parser.add_argument("--only", default="", help="run the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="print each refusal too")
    options = parser.parse_args()
    cases = [case for case in all_cases() if re.search(options.only, case.name)]
    cases = list(filter(is_ordinary, cases)) if options.ordinary else cases
    if options.sample:
        cases = random.Random(0).sample(cases, options.sample)

    counts: dict[bool, collections.Counter[Outcome]] = collections.defaultdict(collections.Counter)
    worker = None
    for case in cases:
        worker = worker or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            outcome, detail = worker.submit(judge, case).result()
        except BrokenProcessPool:
            outcome, detail, worker = Outcome.DIED, "", None
        counts[is_ordinary(case)][outcome] += 1
        if outcome is not Outcome.PASSED and (options.verbose or outcome is not Outcome.REFUSED):
            print(f"{case.name}: {outcome.value}: {detail}", flush=True)
    for ordinary, counted in sorted(counts.items(), reverse=True):
        print(f"{counted.total()} {'ordinary' if ordinary else 'other'} cases")
        for outcome in Outcome:
            print(
                f"  {outcome.value}: {counted[outcome]} ({counted[outcome] / counted.total():.1%})"
            )
    faults = (Outcome.WRONG, Outcome.RAISED, Outcome.DIED)
    return int(any(counted[fault] for counted in counts.values() for fault in faults))


if __name__ == "__main__":
    sys.exit(main())
