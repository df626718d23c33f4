"""`tvm-ext compile --standalone`, up to the check of the library's values."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm
from tvm.target import Target

from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.cli.arrays import fits, read_inputs
from tvm_ext.cli.building import (
    build_options,
    check_outputs,
    compiling,
    load_models,
    obstacle_to_target,
)
from tvm_ext.cli.checking import check
from tvm_ext.cli.compiled import Compiled, why_unchecked
from tvm_ext.cli.library import StandaloneLibrary
from tvm_ext.cli.terminal import Terminal
from tvm_ext.codegen.standalone import Standalone, instruction_sets
from tvm_ext.codegen.standalone.library import header_beside
from tvm_ext.codegen.standalone.system import system_of
from tvm_ext.codegen.standalone.toolchain import link
from tvm_ext.ir.graph import DYNAMIC, TensorType
from tvm_ext.pipeline import build_standalone
from tvm_ext.report import Report
from tvm_ext.support.compilers import find_compiler
from tvm_ext.support.errors import Error
from tvm_ext.support.target import resolve_target

Inputs = Mapping[str, np.ndarray]


def compile_standalone(
    options: Namespace, folder: Path, report: Report | None, terminal: Terminal
) -> Compiled:
    header = header_beside(options.output)
    check_outputs(options, options.model, options.records, beside=header)
    target = resolve_target(options.target)
    mods = load_models(options, terminal, several=True)
    given = _given(options.input, mods)
    with compiling(options, report, terminal) as seen:
        built = build_standalone(
            mods,
            folder / options.output.name,
            target,
            name=options.name,
            portable=options.portable,
            cc=options.cc,
            **build_options(options),
        )
    tiers = instruction_sets(target, mods, portable=options.portable)
    if not (verdict := why_unchecked(options, list(tiers.values())[-1])):
        with terminal.step("Checking its values"):
            shared = _loadable(built, target, options.cc)
            usable = [name for name, tier in tiers.items() if not obstacle_to_target(tier)]
            runners = [StandaloneLibrary(shared, None, name).run for name in usable]
            verdict = check(runners, _trials(mods, given), options)
        if options.portable:
            verdict += f" This CPU runs the code for {', '.join(usable)}."
    return Compiled(
        files={options.output: built.library, header: built.header},
        cpu=", ".join(built.instruction_sets),
        seconds=seen.seconds,
        ports=f"Inputs: {_listed(built.inputs)}. Outputs: {_listed(built.outputs)}.",
        memory_bytes=built.arena_bytes,
        verdict=verdict,
        npu_regions=seen.npu_regions,
        footprint=built.footprint,
    )


def _listed(ports: Mapping[str, str], most: int = 6) -> str:
    shown = [f'"{name}" {port}' for name, port in ports.items()]
    return ", ".join(shown[:most] + [f"{len(shown) - most} more"] * (len(shown) > most)) or "none"


def _given(files: Sequence[str], mods: Sequence[tvm.IRModule]) -> Inputs:
    types = [input_types(mod) for mod in mods]
    any_extents = {n: TensorType((DYNAMIC,) * len(t.shape), t.dtype) for n, t in types[0].items()}
    given = read_inputs(files, any_extents if len(mods) > 1 else types[0])
    if not any(all(fits(array, some[name]) for name, array in given.items()) for some in types):
        raise Error("the arrays of --input have none of the listed shapes. Save ones that do.")
    return given


def _trials(mods: Sequence[tvm.IRModule], given: Inputs) -> Iterator[tuple[tvm.IRModule, Inputs]]:
    for mod in mods:
        types = input_types(mod)
        fitting = {name: array for name, array in given.items() if fits(array, types[name])}
        yield mod, random_inputs(mod, given=fitting, as_indices=True)


def _loadable(built: Standalone, target: Target, cc: str | None) -> Path:
    """An archive is checked through a shared library of its very objects."""
    shared = built.library.with_suffix(".so")
    if shared != built.library:
        link(find_compiler(target, cc, language="C"), system_of(target), [built.library], shared)
    return shared
