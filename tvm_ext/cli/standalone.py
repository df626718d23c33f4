"""`tvm-ext compile --standalone`, up to the check of the library's values."""

import contextlib
import itertools
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tvm
from tvm.target import Target

from tvm_ext.checking.inputs import input_types
from tvm_ext.checking.lengths import inputs_at_several_lengths
from tvm_ext.checking.reference import Subject
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.cli.arrays import fits, read_inputs
from tvm_ext.cli.building import (
    build_options,
    check_outputs,
    compiling,
    load_for,
    load_models,
)
from tvm_ext.cli.checking import Trials, check
from tvm_ext.cli.compiled import Compiled, why_unchecked
from tvm_ext.cli.terminal import Terminal
from tvm_ext.codegen.standalone import Standalone, instruction_sets
from tvm_ext.codegen.standalone.library import header_beside
from tvm_ext.codegen.standalone.system import system_of
from tvm_ext.codegen.standalone.toolchain import link
from tvm_ext.ir.cases import conditions_of, split_cases
from tvm_ext.ir.graph import DYNAMIC, TensorType
from tvm_ext.ir.passes import typed
from tvm_ext.pipeline import build_standalone
from tvm_ext.report import Report
from tvm_ext.runtime import Session
from tvm_ext.support.compilers import find_compiler
from tvm_ext.support.errors import Error
from tvm_ext.support.heap import leave_no_holes, release_dead_weights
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
            trials = _trials(mods, given, options)
            del mods  # the reference is about to load the weights again
            release_dead_weights(built.weight_bytes)
            leave_no_holes()
            shared = _loadable(built, target, options.cc)
            usable = _usable(shared, built.instruction_sets)
            runners = [partial(_run_once, shared, name) for name in usable]
            verdict = check(runners, trials, options)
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
    if given and not any(
        all(inputs[name].shape == array.shape for name, array in given.items())
        for mod in mods
        for case in split_cases(mod)
        for inputs in itertools.islice(_feeds(case, given), 1)
    ):
        raise Error(
            "the arrays of --input have none of the listed shapes, or their lengths disagree or "
            "pass a bound. Save ones that the library takes."
        )
    return given


def _feeds(case: tvm.IRModule, given: Inputs) -> Iterator[Inputs]:
    types = input_types(case := typed(case))
    fitting = {name: array for name, array in given.items() if fits(array, types[name])}
    return inputs_at_several_lengths(case, fitting)


def _trials(mods: Sequence[tvm.IRModule], given: Inputs, options: Namespace) -> list[Trials]:
    def unoptimised(flags: Sequence[str], inputs: Inputs) -> list[np.ndarray]:
        return evaluate(load_for(options, inputs, flags), inputs)

    trials: list[Trials] = []
    for case in (typed(case) for mod in mods for case in split_cases(mod)):
        flags = [name for name, _ in conditions_of(case["main"])]
        trials.append((Subject.of(case, partial(unoptimised, flags)), list(_feeds(case, given))))
    return trials


def _usable(library: Path, instruction_sets: Sequence[str]) -> list[str]:
    """By the library's own word. The last is known to run here."""
    found = []
    for name in instruction_sets[:-1]:
        with contextlib.suppress(Error), Session(library, 1, instruction_set=name):
            found.append(name)
    return [*found, instruction_sets[-1]]


def _run_once(library: Path, instruction_set: str, inputs: Inputs) -> list[np.ndarray]:
    """The library's weights and arena are gone again before the reference runs."""
    with Session(library, instruction_set=instruction_set) as session:
        return list(session.run(inputs).values())


def _loadable(built: Standalone, target: Target, cc: str | None) -> Path:
    """An archive is checked through a shared library of its very objects."""
    shared = built.library.with_suffix(".so")
    if shared != built.library:
        link(find_compiler(target, cc, language="C"), system_of(target), [built.library], shared)
    return shared
