"""Counts the transforms that `optimize` leaves: python -m benchmarks.layout.models MODEL..."""

import argparse
from pathlib import Path

import tvm_ext
from testbed.layout_census import census


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="llvm -mcpu=core-avx2")
    options = parser.parse_args()
    for path in options.models:
        mod, params = tvm_ext.load(path)
        print(path.stem, census(tvm_ext.optimize(mod, options.target, params=params)), flush=True)


if __name__ == "__main__":
    main()
