"""Our regions beside Vela's own, on more models than the tests have time for.

python -m tests.backends.parity_sweep [--seeds FIRST END]
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import tvm_ext
from testbed import vela_parity
from testbed.shared_files import SHARED
from tests.backends.quantized_models import STEP, random_network

BACKENDS = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
QUANTIZED = "*_int8.tflite", "*_hybrid.tflite", "tflm_dtln.tflite", "tflm_person_detect.tflite"


def verdict(label, path, backend):
    ours, _ = vela_parity.of_ours(tvm_ext.load(path)[0], backend)
    try:
        theirs = vela_parity.of_vela(path, backend)
    except subprocess.CalledProcessError:
        return "only Vela fails"
    if not (worse := ours.shortfalls(theirs)):
        return (
            "equal"
            if ours.cycles == theirs.cycles and ours.sram_bytes == theirs.sram_bytes
            else "within 2% or better"
        )
    print(f"{label}, {backend}:\n  ours {ours}\n  Vela {theirs}", flush=True)
    return f"more {' and '.join(worse)}"


def random_verdict(seed):
    dtype, backend = list(STEP)[seed % 3], BACKENDS[seed // 3 % 3]
    with tempfile.TemporaryDirectory() as folder:
        path = random_network(seed, dtype, 14).save(Path(folder))
        return verdict(f"seed {seed}, {dtype}", path, backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 180), metavar=("FIRST", "END"))
    seeds = range(*parser.parse_args().seeds)
    print("Random:", dict(Counter(map(random_verdict, seeds))), flush=True)
    paths = sorted(path for pattern in QUANTIZED for path in (SHARED / "models").glob(pattern))
    print("Trained:", dict(Counter(verdict(p.name, p, b) for p in paths for b in BACKENDS)))


if __name__ == "__main__":
    main()
