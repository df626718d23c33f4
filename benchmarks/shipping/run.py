"""python -m benchmarks.shipping.run [start] [portable] [listed]: tables for docs/standalone.md."""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from benchmarks.latency.measure import Engine, median_seconds
from benchmarks.shipping.libraries import OCR_SHAPES, Subject, model_file
from tvm_ext.checking.comparison import largest_error

Engines = Mapping[str, tuple[str, Path]]  # a runtime and its file, by name; the first is the judge
_MODELS = ["mobilenet_v2", "minilm", "ocr_det"]
_ERROR_BOUND = 1e-3
_MB = 1e6


def row(*cells: object) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def head(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")


def latencies(engines: Engines, inputs: Path, options: argparse.Namespace) -> list[float]:
    """In milliseconds. All must give the first engine's values."""
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(contextlib.closing(Engine(*what, inputs, options.threads)))
            for name, what in engines.items()
        }
        judge, *others = started.values()
        for engine in others:
            assert largest_error(judge.outputs, engine.outputs) < _ERROR_BOUND, engine.process.args
        return [1e3 * seconds for seconds in median_seconds(started, options.rounds).values()]


def first_results(engines: Engines, inputs: Path, options: argparse.Namespace) -> list[list[float]]:
    """For each engine, the median milliseconds and MB of new processes, which take turns."""
    starts: dict[str, list[dict[str, float]]] = {name: [] for name in engines}
    for _ in range(options.rounds):
        for name, what in engines.items():
            with contextlib.closing(Engine(*what, inputs, options.threads)) as engine:
                starts[name].append(engine.start)
    units = {"seconds": 1e-3, "private_bytes": _MB}
    return [
        [statistics.median(start[key] for start in some) / unit for key, unit in units.items()]
        for some in starts.values()
    ]


def megabytes(path: Path) -> float:
    return path.stat().st_size / _MB


def start(folder: Path, options: argparse.Namespace) -> None:
    head(
        *("Model", "First result, ms", "÷ ONNX Runtime", "Private memory, MB", "÷ ONNX Runtime"),
        *("Library, MB", "÷ file", "Latency, ms", "÷ ONNX Runtime", "÷ graph executor"),
    )
    for subject in (Subject(name, folder) for name in options.models):
        file, library = model_file(subject.name), subject.library("native", "--standalone")
        engines = {"peer": ("onnxruntime", file), "ours": ("standalone", library)}
        inputs = subject.inputs(subject.shapes)
        theirs, ours = first_results(engines, inputs, options)
        engines["executor"] = "tvm", subject.library("executor")
        peer, latency, executor = latencies(engines, inputs, options)
        row(
            *(subject.name, ours[0], ours[0] / theirs[0], ours[1], ours[1] / theirs[1]),
            *(megabytes(library), megabytes(library) / megabytes(file)),
            *(latency, latency / peer, latency / executor),
        )
    files = metadata.files("onnxruntime") or []
    size = sum(megabytes(Path(f.locate())) for f in files if f.name.startswith("libonnxruntime.so"))
    print(f"\nBeside the file, a C program needs ONNX Runtime's library of {size:.0f} MB.")


def portable(folder: Path, options: argparse.Namespace) -> None:
    """For an x86-64 machine with AVX2 or more."""
    head("Model", "Library, MB", "÷ native", "Latency ÷ native", "With AVX2 ÷ native for AVX2")
    for subject in (Subject(name, folder) for name in options.models):
        native = subject.library("native", "--standalone")
        older = subject.library("avx2", "--standalone", "--target=llvm -mcpu=x86-64-v3")
        library = subject.library("portable", "--standalone", "--portable")
        files = (native, library, older, Path(f"{library}#avx2"))
        engines = {str(file): ("standalone", file) for file in files}
        times = latencies(engines, subject.inputs(subject.shapes), options)
        size_ratio = megabytes(library) / megabytes(native)
        row(subject.name, megabytes(library), size_ratio, times[1] / times[0], times[3] / times[2])


def listed(folder: Path, options: argparse.Namespace) -> None:
    head("Model", "Shape", "ONNX Runtime, ms", "tvm_ext, ms", "Ratio", "Library ÷ file")
    for name, shapes in OCR_SHAPES.items():
        subject, file = Subject(name, folder), model_file(name)
        library = subject.library("listed", "--standalone", listed=shapes)
        engines = {"peer": ("onnxruntime", file), "ours": ("standalone", library)}
        for some in shapes:
            peer, ours = latencies(engines, subject.inputs(some), options)
            shape = ", ".join(map(str, some["x"][2:]))
            row(name, shape, peer, ours, ours / peer, megabytes(library) / megabytes(file))


def main() -> None:
    tables = {table.__name__: table for table in (start, portable, listed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--models", nargs="+", default=_MODELS, metavar="NAME", help="ONNX ones")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--keep", type=Path, help="a folder whose libraries are reused")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(tables):
        parser.error(f"there is no table {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.tables:
            tables[name](options.keep or Path(folder), options)


if __name__ == "__main__":
    main()
