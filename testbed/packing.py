"""Reading packing problems in MiniMalloc's CSV format (columns lower, upper, size)."""

import csv
from pathlib import Path

from tvm_ext.memory.packing import Box


def read_problem(path: Path) -> list[Box]:
    with path.open() as rows:
        return [
            Box(int(row["lower"]), int(row["upper"]), 0, int(row["size"]))
            for row in csv.DictReader(rows)
        ]
