"""The time and peak memory of importing, building and exporting, beside another checkout's.

python -m benchmarks.latency.compiling [--baseline FOLDER] [--target TARGET] [MODEL...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models.catalogue import FLOAT, MODELS, Model, obtain
from testbed.shared_files import ROOT

_ONCE = Path(__file__).with_name("compile_once.py")
_TIMES = ("seconds", "cpu_seconds", "serial_seconds")


def measure(model: Model, checkout: Path, target: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = [str(model.path), json.dumps(model.shapes), target, f"{folder}/model.so"]
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        said = subprocess.check_output([sys.executable, str(_ONCE), *arguments], env=environment)
    return json.loads(said.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="the float CNNs by default")
    parser.add_argument("--baseline", type=Path, help="a checkout of another version")
    parser.add_argument("--target", default="", help="this machine by default")
    options = parser.parse_args()
    names = options.models or [name for name, model in MODELS.items() if model.group == FLOAT]
    checkouts = {"this": ROOT} | ({"baseline": options.baseline} if options.baseline else {})
    print("| Model | File, MiB | Version | Wall, s | CPU, s | Main thread, s ", end="")
    print("| Peak, MiB | With the export |\n|---|--:|---|--:|--:|--:|--:|--:|")
    found: dict[str, list[dict[str, float]]] = {version: [] for version in checkouts}
    for model in obtain([MODELS[name] for name in names]):
        for version, checkout in checkouts.items():
            found[version].append(facts := measure(model, checkout, options.target))
            cells = [model.name, f"{model.path.stat().st_size / 2**20:.1f}", version]
            cells += [f"{facts[key]:.2f}" for key in _TIMES]
            cells += [f"{facts[key] / 2**20:.0f}" for key in ("build_bytes", "export_bytes")]
            print(f"| {' | '.join(cells)} |", flush=True)
    for key in _TIMES if options.baseline else ():
        ours, theirs = (statistics.geometric_mean(f[key] for f in rows) for rows in found.values())
        print(f"{key}: {ours / theirs:.2f} of the baseline's")


if __name__ == "__main__":
    main()
