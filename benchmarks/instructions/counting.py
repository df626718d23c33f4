"""One inference on one thread, for tvm_ext and for the model's own runtime."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import tvm

import tvm_ext
from benchmarks.instructions import peer_system, pricing, shares
from benchmarks.instructions.cores import Core
from benchmarks.instructions.tracing import Block, build_plugin, trace
from testbed import arm
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_peer
from tvm_ext.support.errors import explained

_ONE_THREAD = {"TVM_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Count:
    instructions: int
    cycles: int | None  # llvm-mca's


@dataclass(frozen=True)
class Subject:
    """A model file, with the seeded inputs that both sides get."""

    path: Path
    mod: tvm.IRModule
    params: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    expected: list[np.ndarray]  # from its own runtime's plainest kernels

    @staticmethod
    def load(path: Path, shapes: Mapping[str, Sequence[int]]) -> "Subject":
        mod, params = tvm_ext.load(path, shapes=shapes or None)
        inputs = random_inputs(mod, as_indices=True)
        with explained(f"{path}: its own runtime fails on it", "Choose another model."):
            _, expected = run_peer(path, inputs)
        return Subject(path.resolve(), mod, params, inputs, expected)


class Counter:
    """`listed` prints a profile of each count, with that many blocks of code."""

    def __init__(self, cache: Path, listed: int | None = None) -> None:
        cache.mkdir(parents=True, exist_ok=True)
        self.cache, self.listed = cache, listed
        self.plugin = self._built("count_blocks.c", Path(__file__), build_plugin)
        self.driver = self._built("arm_driver.cc", Path(arm.__file__), arm.build_driver)

    def _built(self, name: str, beside: Path, build: Callable[[Path], Path]) -> Path:
        path = self.cache / _digest(beside.with_name(name).read_bytes(), str(arm.RUNTIME).encode())
        return path if path.exists() else build(path)

    def ours(self, subject: Subject, core: Core) -> tuple[Count, list[np.ndarray]]:
        """The count, and the emulated outputs."""
        with tvm.transform.PassContext(opt_level=3):
            built = tvm_ext.build(subject.mod, arm.target_of(core.name), params=subject.params)
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            built.export_library(folder / "model.so", cc=arm.COMPILER)
            arm.write_inputs(folder, subject.inputs)
            command: list[str | Path] = [self.driver, folder / "model.so", "2", *subject.inputs]
            blocks = trace(
                command,
                core,
                folder,
                plugin=self.plugin,
                system=arm.SYSTEM,
                environment=_ONE_THREAD,
            )
            return self._count(blocks, core, folder), arm.read_outputs(folder, subject.expected)

    def peer(self, subject: Subject, core: Core, *, again: bool = False) -> Count:
        """Counts repeat, so each is kept for its file, inputs' shapes, core and peer's version."""
        peer = "onnxruntime" if subject.path.suffix == ".onnx" else "ai-edge-litert"
        shapes = [array.shape for array in subject.inputs.values()]
        setting = repr((shapes, core, peer_system.requirement(peer))).encode()
        kept = self.cache / f"{_digest(subject.path.read_bytes(), setting)}.json"
        if kept.exists() and not again:
            return Count(**json.loads(kept.read_text()))
        system, wheels = peer_system.system(self.cache), peer_system.wheels(self.cache, peer)
        program = Path(__file__).with_name("peer_program.py")
        paths = {"PYTHONHOME": str(system / "usr"), "PYTHONPATH": str(wheels)}
        environment = _ONE_THREAD | paths | {"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            np.savez(folder / "inputs.npz", *subject.inputs.values())
            command = [system / "usr" / "bin" / peer_system.PYTHON, program, subject.path]
            blocks = trace(
                command, core, folder, plugin=self.plugin, system=system, environment=environment
            )
            count = self._count(blocks, core, folder)
        kept.write_text(json.dumps(asdict(count)))
        return count

    def _count(self, blocks: list[Block], core: Core, folder: Path) -> Count:
        if self.listed is not None:
            print(shares.describe(blocks, (folder / "maps").read_text(), self.listed))
        cycles = pricing.cycles(blocks, core.pipeline) if core.pipeline else None
        return Count(sum(block.executed for block in blocks), cycles)


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
