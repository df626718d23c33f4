"""Convolution -> operator -> convolution, for every family of rules and every pair of layouts.

    python -m benchmarks.layout.sweep [--channels 32] [--to NCHW8c ...]

Checks the values against the untouched module and counts the variants with an inner transform.
"""

import argparse
from itertools import product

from testbed.layout_sweep import check, sandwich
from testbed.layout_variants import FAMILIES, Image
from tvm_ext.layout import ConvertLayout
from tvm_ext.support.errors import summarize


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=32, help="a multiple of 4, above 16")
    parser.add_argument("--written", nargs="+", default=["NHWC", "NCHW"])
    parser.add_argument("--to", nargs="+", default=["plain", "NCHW4c", "NCHW8c", "NCHW16c"])
    parser.add_argument("--compile", action="store_true", help="build each result with stock TVM")
    options = parser.parse_args()
    failed = False
    for written, target in product(options.written, options.to):
        image = Image(written, options.channels)
        target = {"NHWC": "NCHW", "NCHW": "NHWC"}[written] if target == "plain" else target
        convert = ConvertLayout({"nn.conv2d": [target, "default"]})
        variants = [variant for family in FAMILIES for variant in family(image)]
        broken, faults = [], 0
        for name, build in variants:
            before = sandwich(image, build)
            try:
                if not check(before, convert(before), compiled=options.compile):
                    broken.append(name)
            except Exception as error:
                print(f"  {name}: {summarize(error)}")
                faults += 1
        kept = 1 - (len(broken) + faults) / len(variants)
        print(f"{written} -> {target}: {len(variants)} variants, {faults} wrong or crashed")
        print(f"  {kept:.0%} without an inner transform; the rest: {', '.join(broken)}", flush=True)
        failed = failed or faults > 0
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
