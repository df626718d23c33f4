"""One import, build and export, measured. It uses only the public API, which every release has.

python compile_once.py MODEL_FILE SHAPES_JSON TARGET OUTPUT
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import onnx  # noqa: F401  (its import is no part of a build)
import tvm

from tvm_ext import build, load


def status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) << 10


def cpu_seconds() -> float:
    """Of all threads, and of the linker."""
    return sum(os.times()[:4])


def main(path: str, shapes: str, target: str, output: str) -> None:
    resident, start, cpu_start = status_bytes("VmRSS"), time.perf_counter(), cpu_seconds()
    serial_start = time.thread_time()
    mod, params = load(path, shapes=json.loads(shapes) or None)
    with tvm.transform.PassContext(3):
        library = build(mod, target or None, params=params)
    build_bytes = status_bytes("VmHWM") - resident
    library.export_library(output)
    facts = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": cpu_seconds() - cpu_start,
        "serial_seconds": time.thread_time() - serial_start,
        "build_bytes": build_bytes,
        "export_bytes": status_bytes("VmHWM") - resident,
    }
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
