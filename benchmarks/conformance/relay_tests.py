"""TVM's own operator, qnn and pass tests, with `relay.build` routed through `tvm_ext.build`.

    python -m benchmarks.conformance.relay_tests TVM [--per-function 3] [--only test_op_level3]

TVM is a checkout of v0.19.0. Nothing else about the tests changes. What fails runs again on stock.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.conformance.routing import OUTCOMES

_SETTINGS = {"TVM_TEST_TARGETS": "llvm", "TOPHUB_LOCATION": "NONE"}


def run_file(path: Path, options: list[str]) -> dict[str, dict]:
    """Each test's outcome. One that kills its process has failed, and the others go on."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "outcomes.jsonl")
        log.touch()
        command = [
            sys.executable,
            "-m",
            "pytest",
            str(path),
            "-q",
            "--noconftest",
            "-c",
            os.devnull,
        ]
        command += ["-p", "no:cacheprovider", "-p", "tvm.testing.plugin"]
        command += ["-p", "benchmarks.conformance.routing", f"{OUTCOMES}={log}", *options]
        outcomes: dict[str, dict] = {}
        while True:
            done = len(outcomes)
            status = subprocess.run(command, env=os.environ | _SETTINGS, capture_output=True)
            outcomes = {(o := json.loads(line))["test"]: o for line in log.read_text().splitlines()}
            if status.returncode in (0, 1, 5) or len(outcomes) == done:
                if not outcomes and status.returncode != 5:
                    print(f"{path.name}: cannot be collected, also without tvm_ext")
                return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--per-function", type=int, help="a seeded sample of each test's cases")
    parser.add_argument("--only", nargs="+", default=["test_op_*", "test_pass_*"], metavar="GLOB")
    arguments = parser.parse_args()
    folder = arguments.checkout / "tests/python/relay"
    paths = sorted({path for glob in arguments.only for path in folder.glob(f"{glob}.py")})
    if not paths:
        parser.error(f"{folder} has no such tests. Give a checkout of TVM v0.19.0.")
    sample = [f"--per-function={arguments.per_function}"] if arguments.per_function else []
    total: Counter[str] = Counter()
    for path in paths:
        ours = {t: o for t, o in run_file(path, sample).items() if o["builds"]}
        failed = [test for test, outcome in ours.items() if outcome["outcome"] == "failed"]
        theirs = run_file(path, ["--stock", *(f"--pick={t}" for t in failed)]) if failed else {}
        lost = [test for test in failed if theirs[test]["outcome"] == "passed"]
        counts = Counter(
            passed=sum(outcome["outcome"] == "passed" for outcome in ours.values()),
            failed_on_both=len(failed) - len(lost),
            failed_only_here=len(lost),
        )
        total += counts
        print(path.name, dict(+counts), flush=True)
        for test in lost:
            print(f"  {test}: {ours[test]['error']}", flush=True)
    print("Tests that build:", dict(total))
    raise SystemExit(total["failed_only_here"] > 0)


if __name__ == "__main__":
    main()
