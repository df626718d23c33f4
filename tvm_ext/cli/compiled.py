"""What `tvm-ext compile` makes before it replaces any file, and making it for TVM's runtime."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from tvm.target import Target

from tvm_ext.backends import NpuRegion
from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.checking.reference import Subject
from tvm_ext.cli.arrays import listed, read_inputs
from tvm_ext.cli.building import build_ours, check_outputs, load_model, obstacle_to_target
from tvm_ext.cli.checking import check
from tvm_ext.cli.library import Library
from tvm_ext.cli.linking import export, find_linker
from tvm_ext.cli.terminal import Terminal
from tvm_ext.codegen.standalone.footprint import Footprint
from tvm_ext.report import Report
from tvm_ext.support.target import resolve_target


@dataclass(frozen=True, kw_only=True)
class Compiled:
    files: dict[Path, Path]  # where each lies now, by its final path; the library first
    cpu: str
    seconds: float
    ports: str
    memory_bytes: int
    verdict: str
    npu_regions: tuple[NpuRegion, ...]
    footprint: Footprint | None = None


def compile_for_tvm(
    options: Namespace, folder: Path, report: Report | None, terminal: Terminal
) -> Compiled:
    check_outputs(options, options.model, options.records)
    target = resolve_target(options.target)
    linker = find_linker(target, options.cc, options.output)
    mod = load_model(options, terminal)
    types = input_types(mod)
    given = read_inputs(options.input, types)
    built = build_ours(mod, target, options, report, terminal)
    with terminal.step("Linking"):
        exported = export(built.library, linker, folder)
    if not (verdict := why_unchecked(options, target)):
        with terminal.step("Checking its values"):
            library = Library.load(exported) if linker else Library(built.library.module)
            inputs = random_inputs(mod, given=given, as_indices=True)
            verdict = check([library.run], [(Subject.of(mod), [inputs])], options)
    return Compiled(
        files={options.output: exported},
        cpu=str(target.attrs.get("mcpu") or target.attrs.get("mtriple") or target.kind.name),
        seconds=built.seconds,
        ports=f"Inputs: {listed(types)}.",
        memory_bytes=built.memory_bytes,
        verdict=verdict,
        npu_regions=built.npu_regions,
    )


def why_unchecked(options: Namespace, target: Target) -> str | None:
    obstacle = "--no-check" if options.no_check else obstacle_to_target(target)
    return obstacle and f"Not checked: {obstacle}."
