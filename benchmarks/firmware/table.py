"""RAM, flash and host operators of the MLPerf Tiny models as firmware, beside Vela's own figures.

python -m benchmarks.firmware.table [--backend NAME]
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import tvm_ext
from testbed import firmware, vela_parity
from testbed.shared_files import SHARED
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.codegen.standalone.footprint import Footprint

MODELS = {
    "Anomaly detection": "tiny_ad_int8",
    "Keyword spotting": "tiny_kws_int8",
    "Image classification": "tiny_resnet_int8",
    "Visual wake words": "tiny_vww_int8",
}
WITH_NPU = (
    *("Model", "RAM", "Vela's SRAM", "Flash", "Vela's file", "Stack"),
    *("Host operators", "Vela's", "Cycles", "Vela's"),
)
WITHOUT = "Model", "CPU", "RAM", "Flash", "Stack", "Instructions"


def _kib(*sizes: int) -> list[str]:
    return [f"{size / 1024:.1f}" for size in sizes]


def _footprint(path: Path, board: firmware.Board, folder: Path, *backends: str) -> Footprint:
    mod, _ = tvm_ext.load(path)
    built = tvm_ext.build_standalone(mod, folder / "model.a", board.target, backends=backends)
    assert built.footprint
    return built.footprint


def with_npu(path: Path, backend: str, folder: Path) -> Iterator[str]:
    used = _footprint(path, firmware.M55, folder, backend)
    ours, _ = vela_parity.of_ours(tvm_ext.load(path)[0], backend)
    theirs = vela_parity.of_vela(path, backend)
    yield from _kib(used.ram_bytes, theirs.sram_bytes, used.flash_bytes, theirs.file_bytes)
    yield from _kib(used.stack_bytes)
    yield from (str(ours.host_operators), str(theirs.host_operators))
    yield from (f"{ours.cycles:,}", f"{theirs.cycles:,}")


def without_npu(path: Path, board: firmware.Board, folder: Path) -> Iterator[str]:
    used = _footprint(path, board, folder)
    ran = firmware.run(board, folder, random_inputs(tvm_ext.load(path)[0]).values())
    yield from (board.cpu, *_kib(used.ram_bytes, used.flash_bytes, used.stack_bytes))
    yield f"{ran.instructions / 1e6:.2f} M"


def _show(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _start(columns: Sequence[str]) -> None:
    print("\n|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ethos-u55-128", metavar="NAME")
    backend = parser.parse_args().backend
    paths = {task: SHARED / "models" / f"{name}.tflite" for task, name in MODELS.items()}
    with tempfile.TemporaryDirectory() as folder:
        _start(WITH_NPU)
        for task, path in paths.items():
            _show(task, *with_npu(path, backend, Path(folder)))
        _start(WITHOUT)
        for board in (firmware.M55, firmware.M4):
            for task, path in paths.items():
                _show(task, *without_npu(path, board, Path(folder)))


if __name__ == "__main__":
    main()
