"""The packer on problems in MiniMalloc's CSV format (columns lower, upper, size).

python -m benchmarks.memory.packing ../shared/packing/*.csv
"""

import argparse
import itertools
import time
from pathlib import Path

from testbed.packing import read_problem
from tvm_ext.memory.packing import height, pack, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=Path)
    parser.add_argument("--capacity", type=int, default=1 << 20, help="stop at this many bytes")
    parser.add_argument("--steps", type=int, default=60_000, help="the search's budget")
    options = parser.parse_args()
    print("| Problem | Buffers | Lower bound | Greedy | With search | Fits | CPU s |")
    print("|---|---|---|---|---|---|---|")
    for path in options.problems:
        boxes = read_problem(path)
        items, bound = [[box] for box in boxes], peak(boxes)[0]
        start = time.process_time()
        tolerance = max((options.capacity + 0.5) / bound - 1, 0)
        offsets = pack(items, search_steps=options.steps, tolerance=tolerance)
        seconds = time.process_time() - start
        placed = [box._replace(offset=offset) for box, offset in zip(boxes, offsets, strict=True)]
        if any(a.meets(b) for a, b in itertools.combinations(placed, 2)):
            raise SystemExit(f"{path}: two buffers overlap")
        greedy, size = height(items, pack(items, search_steps=0)), height(items, offsets)
        fits = "yes" if size <= options.capacity else "no"
        print(
            f"| {path.stem} | {len(boxes)} | {bound:,} | {greedy:,} | {size:,} | {fits} "
            f"| {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
