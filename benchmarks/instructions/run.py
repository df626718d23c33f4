"""AArch64 instructions of one inference under qemu: tvm_ext against LiteRT or ONNX Runtime."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.instructions.cores import CORES
from benchmarks.instructions.counting import Count, Counter, Subject
from benchmarks.latency.run import ERROR_BOUND, LOSS_BOUND
from benchmarks.models.catalogue import CACHE, INT8, MODELS, QUANTIZED, Model, obtain
from testbed import arm
from tvm_ext import Error
from tvm_ext.checking.comparison import largest_error
from tvm_ext.checking.peers import run_peer

_DEFAULT_MODELS = ["tflm_mobilenet_v2_int8", "tiny_resnet_int8", "tiny_vww_f32"]
_HEADING = """\
| Model | Core | tvm_ext, millions | Peer, millions | Instructions ÷ peer | Modelled cycles ÷ peer | Error |
|---|---|--:|--:|--:|--:|--:|"""  # noqa: E501


def _row(model: str, core: str, ours: Count, peer: Count, error: float) -> str:
    counts = [f"{count.instructions / 1e6:.4g}" for count in (ours, peer)]
    cycles = f"{ours.cycles / peer.cycles:.2f}" if ours.cycles and peer.cycles else ""
    ratio = f"{ours.instructions / peer.instructions:.2f}"
    return (
        f"| {' | '.join([model, core, *counts, ratio, cycles, f'{error:.0e}' if error else '0'])} |"
    )


def _is_right(
    model: Model | None, subject: Subject, outputs: list[np.ndarray], error: float
) -> bool:
    """By the latency benchmark's bounds."""
    if model and model.group == QUANTIZED:
        _, (real, *_) = run_peer(MODELS[model.original].path, subject.inputs)
        ours, peer = (abs(arrays[0] - real).mean() for arrays in (outputs, subject.expected))
        return ours <= LOSS_BOUND * peer
    return error <= (0 if model and model.group == INT8 else ERROR_BOUND)


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, extents = text.rpartition("=")
    return name, [int(extent) for extent in extents.split(",")]


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=_DEFAULT_MODELS, metavar="MODEL",
        help="a .tflite or .onnx file, or the name of one of the benchmark's models",
    )  # fmt: skip
    parser.add_argument(
        "--shape", action="append", type=_shape, default=[], metavar="NAME=1,3,224,224",
        help="fix the free dimensions of a file's input",
    )  # fmt: skip
    parser.add_argument("--cores", nargs="+", choices=CORES, default=["cortex-a76"], metavar="CORE")
    parser.add_argument(
        "--profile", type=int, metavar="BLOCKS",
        help="print where the instructions go, and the code of this many of the hottest blocks",
    )  # fmt: skip
    parser.add_argument("--recount", action="store_true", help="do not reuse the peer's kept count")
    options = parser.parse_args()
    for name in options.models:
        if name not in MODELS and not Path(name).is_file():
            parser.error(f"{name} is neither a file nor one of {', '.join(MODELS)}")
    return options


def main() -> None:
    options = _parse()
    if not arm.is_installed():
        sys.exit(f"Counting needs qemu, a cross compiler and TVM's runtime. Run {arm.NEEDS}.")
    present = obtain([MODELS[name] for name in options.models if name in MODELS])
    counter, wrong = Counter(CACHE / "aarch64", options.profile), []
    print(_HEADING)
    for name in options.models:
        model = MODELS.get(name)
        if model and model not in present:
            continue
        path, shapes = (model.path, model.shapes) if model else (Path(name), dict(options.shape))
        subject = Subject.load(path, shapes)
        for core in map(CORES.__getitem__, options.cores):
            ours, outputs = counter.ours(subject, core)
            error = largest_error(subject.expected, outputs)
            peer = counter.peer(subject, core, again=options.recount)
            print(_row(subject.path.stem, core.name, ours, peer, error), flush=True)
            if not _is_right(model, subject, outputs, error):
                wrong.append(f"{name} ({core.name})")
    if wrong:
        sys.exit(f"wrong values: {', '.join(wrong)}")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(str(error))
