"""From the command line's options to a module, a target and a library."""

import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relay
from tvm.relay.backend.executor_factory import ExecutorFactoryModule
from tvm.target import Target

from tvm_ext.backends import NpuRegion, collecting_regions
from tvm_ext.cli.arrays import read_array
from tvm_ext.cli.machine import obstacle_to_running
from tvm_ext.cli.terminal import Advance, Terminal
from tvm_ext.codegen.stamp import Stamp
from tvm_ext.frontend import load, parse_shape
from tvm_ext.frontend.fixing import parse_value
from tvm_ext.ir.depth import require_compilable_depth
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.modules import Arrays
from tvm_ext.ir.passes import PREFIX
from tvm_ext.pipeline import build
from tvm_ext.report import Dump, Report, check_name, count_transforms
from tvm_ext.support import findings, stock
from tvm_ext.support.errors import Error, explained


@dataclass(frozen=True)
class Built:
    library: ExecutorFactoryModule
    seconds: float
    layout_transforms: int
    npu_regions: tuple[NpuRegion, ...] = ()

    @property
    def memory_bytes(self) -> int:
        """What intermediate tensors take, and the largest workspace of a kernel beside them."""
        sizes = {
            str(name): sum(int(size) for size in info.workspace_sizes.values())
            for name, info in self.library.function_metadata.items()
        }
        return sizes.pop("__tvm_main__") + max(sizes.values(), default=0)


def load_model(options: Namespace, terminal: Terminal) -> tvm.IRModule:
    return load_models(options, terminal, several=False)[0]


def load_models(options: Namespace, terminal: Terminal, *, several: bool) -> list[tvm.IRModule]:
    """A module for each set of shapes that --shape lists."""
    up_to, fix = _bounds(options), _fixed_values(options.fix)
    with terminal.step(f"Reading {options.model.name}"):
        return [
            load(options.model, shapes=shapes, up_to=up_to, signature=options.signature, fix=fix)[0]
            for shapes in _listed_shapes(options.shape, several)
        ]


def load_for(options: Namespace, inputs: Arrays, flags: Collection[str]) -> tvm.IRModule:
    """The model at the fixed shapes of these inputs, and with the values of its flags."""
    fix = _fixed_values(options.fix) | {name: inputs[name] for name in flags}
    shapes = {name: array.shape for name, array in inputs.items()}
    return load(options.model, shapes=shapes, up_to={}, signature=options.signature, fix=fix)[0]


def _bounds(options: Namespace) -> dict[str, int]:
    bounds: dict[str, int] = {}
    for flag in getattr(options, "up_to", ()):
        name, _, bound = (part.strip() for part in flag.rpartition("="))
        if not options.standalone:
            raise Error("only a standalone library can leave a dimension free. Add --standalone.")
        if not (name and bound.isascii() and bound.isdecimal() and len(bound) < 19):
            raise Error(f'"{flag}" is no bound. Give one as in --up-to sequence_length=512.')
        if bounds.setdefault(name, int(bound)) != int(bound):
            raise Error(f'--up-to gives "{name}" two bounds. Keep one.')
    return bounds


def _fixed_values(flags: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, equals, text in (flag.rpartition("=") for flag in flags):
        if not (name and equals):
            raise Error(f'--fix "{equals}{text}" names no input. Write it as in --fix sr=16000.')
        if name in values:
            raise Error(f'--fix gives input "{name}" two values. Keep one.')
        values[name] = read_array(Path(text)) if text.endswith(".npy") else parse_value(text)
    return values


def _listed_shapes(flags: Sequence[str], several: bool) -> list[dict[str, Sequence[int | str]]]:
    """The inputs' first shapes go together, then their second. A lone one holds for all."""
    listed: dict[str, list[Sequence[int | str]]] = {}
    for name, shape in map(parse_shape, flags):
        listed.setdefault(name, []).append(shape)
    varying = {name: shapes for name, shapes in listed.items() if len(set(shapes)) > 1}
    if varying and not several:
        raise Error(
            f'--shape gives input "{next(iter(varying))}" two shapes. Keep one, or compile them '
            "into one library with --standalone."
        )
    if len(counts := {len(shapes) for shapes in varying.values()}) > 1:
        given = ", ".join(f'{len(shapes)} for "{name}"' for name, shapes in varying.items())
        raise Error(f"--shape lists shapes that cannot be paired: {given}. Give as many, or one.")
    rows = (
        tuple((name, shapes[number if name in varying else 0]) for name, shapes in listed.items())
        for number in range(max(counts, default=1))
    )
    return [dict(row) for row in dict.fromkeys(rows)]


def check_outputs(options: Namespace, *reads: Path | None, beside: Path | None = None) -> None:
    """Refuse, before the long steps, a file that cannot be written or that the command reads."""
    report = getattr(options, "report", None)
    if report:
        check_name(report)
    taken = {os.path.realpath(path) for path in reads if path}
    for path in filter(None, (getattr(options, "output", None), beside, report)):
        if os.path.realpath(path) in taken:
            raise Error(f"{path}: the command would overwrite its own file. Choose another name.")
        if os.path.exists(path) and not os.path.isfile(path):
            raise Error(f"{path}: this is a folder or a device. Name a file.")
        if not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise Error(f"{path}: its folder is missing or read-only. Choose another.")
        taken.add(os.path.realpath(path))


def obstacle_to_target(target: Target) -> str | None:
    if target.kind.name != "llvm":
        return f"it is for {target.kind.name}, and these commands run on the CPU only"
    return obstacle_to_running(Stamp.of_target(target))


@dataclass
class Compilation:
    """What was seen of a build."""

    dump: Dump | None
    seconds: float = 0
    layout_transforms: int = 0
    npu_regions: tuple[NpuRegion, ...] = ()


@contextlib.contextmanager
def compiling(
    options: Namespace, report: Report | None, terminal: Terminal
) -> Iterator[Compilation]:
    """The context to build in. What it yields is filled in at the end."""
    seen = Compilation(Dump(options.dump) if options.dump else None)
    with terminal.step("Compiling") as advance, collecting_regions() as regions:
        follower = _Follower(advance)
        instruments = [follower, *filter(None, [report, seen.dump])]
        context = tvm.transform.PassContext(opt_level=3, instruments=instruments)
        start = time.perf_counter()
        with context, findings.listening(follower.hear):
            yield seen
    seen.seconds = time.perf_counter() - start
    seen.layout_transforms, seen.npu_regions = follower.transforms, tuple(regions)


def build_options(options: Namespace) -> dict[str, Any]:
    """The keywords that both kinds of build take."""
    return {
        "backends": options.backend,
        "records": options.records,
        "memory_limit_bytes": options.memory_limit,
    }


def build_ours(
    mod: tvm.IRModule, target: Target, options: Namespace, report: Report | None, terminal: Terminal
) -> Built:
    with compiling(options, report, terminal) as seen:
        library = build(mod, target, **build_options(options))
    if seen.dump:
        with terminal.step("Writing the dump"):
            seen.dump.write_kernels(library)
    return Built(library, seen.seconds, seen.layout_transforms, seen.npu_regions)


def build_stock(mod: tvm.IRModule, target: Target, terminal: Terminal) -> Built:
    """Plain `relay.build` at level 3, untuned."""
    require_compilable_depth(mod)
    context = tvm.transform.PassContext(opt_level=3, config=stock.SAFE_CONFIG)
    failure = explained("stock TVM cannot compile the model", "Leave --stock out.")
    with terminal.step("Compiling with stock TVM"), failure, stock.quiet_and_offline(), context:
        start = time.perf_counter()
        library = relay.build(mod, target)
    seconds = time.perf_counter() - start
    return Built(library, seconds, _stock_transforms(library))


def _stock_transforms(library: ExecutorFactoryModule) -> int:
    [main] = library.function_metadata["__tvm_main__"].relay_primfuncs.values()
    kernels = [node.expr.op for node in Graph(main.body).calls()]
    bodies = [kernel.body for kernel in kernels if isinstance(kernel, relay.Function)]
    return sum(len(Graph(body).calls("layout_transform")) for body in bodies)


@tvm.instrument.pass_instrument
class _Follower:
    """Shows which of our passes is running, and counts the transforms that they leave."""

    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._explained: list[dict] = []
        self.transforms = 0

    def hear(self, topic: str, finding: Any) -> None:
        if topic == "layout":
            self._explained += finding["transforms"]

    def run_after_pass(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        if info.name == PREFIX + "Optimize":  # later passes simplify what PackLayouts explained
            self.transforms = count_transforms(mod, self._explained)

    def run_before_pass(self, _: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        if (name := str(info.name)).startswith(PREFIX):
            self._advance(None, name.removeprefix(PREFIX))
        elif name.startswith("tir."):
            self._advance(None, "Generating code")
