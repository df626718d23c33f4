"""`tvm-ext bench`: the latency of a model or a library, alone or against stock TVM."""

import statistics
from argparse import Namespace
from collections.abc import Mapping, Sequence

import numpy as np
import tvm

from tvm_ext.checking.comparison import largest_error
from tvm_ext.checking.inputs import ONES, input_types, random_array, random_inputs
from tvm_ext.cli import building, timing
from tvm_ext.cli.arrays import read_inputs
from tvm_ext.cli.library import Library, is_library, open_library
from tvm_ext.cli.terminal import Terminal
from tvm_ext.ir.graph import DYNAMIC
from tvm_ext.report import Report, Table, kernel_table
from tvm_ext.support import findings
from tvm_ext.support.errors import Error
from tvm_ext.support.target import resolve_target
from tvm_ext.support.text import spell_bytes, spell_seconds

_FOR_MODELS = (
    "target",
    "shape",
    "signature",
    "fix",
    "backend",
    "records",
    "memory_limit",
    "dump",
    "stock",
)


def run(options: Namespace, terminal: Terminal) -> None:
    building.check_outputs(options, options.model, options.records)
    if not is_library(options.model):
        mod = building.load_model(options, terminal)
        bench_module(mod, options, terminal, files=options.input, against_stock=options.stock)
        return
    for flag in _FOR_MODELS:
        if getattr(options, flag):
            raise Error(
                f"{options.model} is compiled already, so --{flag.replace('_', '-')} cannot "
                "apply. Give the model, or leave the flag out."
            )
    library = open_library(options.model, options.threads)
    if options.report and not isinstance(library, Library):
        raise Error("a standalone library cannot time its kernels. Give --report the model.")
    rng, inputs = np.random.default_rng(0), read_inputs(options.input, library.inputs)
    for name, tensor in library.inputs.items():
        if name not in inputs and DYNAMIC in tensor.shape:
            raise Error(f'input "{name}" has several shapes. Give its values with --input.')
        inputs[name] = inputs[name] if name in inputs else random_array(tensor, rng, ONES)
    library.run(inputs)
    with terminal.step("Timing"):
        samples = timing.latencies([library], options.seconds)
    terminal.show(Table("", ("", options.model.name), _latency_rows(samples)))
    terminal.say(timing.describe_threads(library))
    if options.report and isinstance(library, Library):
        _finish_report(Report(), library, inputs, options, terminal)


def bench_module(
    mod: tvm.IRModule,
    options: Namespace,
    terminal: Terminal,
    *,
    files: Sequence[str] = (),
    against_stock: bool,
) -> None:
    target = resolve_target(options.target)
    if obstacle := building.obstacle_to_target(target):
        raise Error(f"cannot time this target: {obstacle}. Leave --target out.")
    inputs = random_inputs(mod, given=read_inputs(files, input_types(mod)), as_indices=True)
    report = Report() if options.report else None
    builds = {"tvm_ext": building.build_ours(mod, target, options, report, terminal)}
    if against_stock:
        builds = {"stock TVM": building.build_stock(mod, target, terminal), **builds}
    libraries = [Library(built.library.module) for built in builds.values()]
    outputs = [library.run(inputs) for library in libraries]
    with terminal.step("Timing"):
        samples = timing.latencies(libraries, options.seconds)
    rows = [
        *_latency_rows(samples),
        ("Layout transforms", *(str(built.layout_transforms) for built in builds.values())),
        ("Working memory", *(spell_bytes(built.memory_bytes) for built in builds.values())),
        ("Compile time", *(f"{built.seconds:.1f} s" for built in builds.values())),
    ]
    if against_stock:
        rows.append(("Largest error", "(reference)", f"{largest_error(*outputs):.1e}"))
    terminal.show(Table("", ("", *builds), rows))
    if against_stock:
        ratio = statistics.median(samples[0]) / statistics.median(samples[1])
        terminal.say(f"tvm_ext runs at {ratio:.2f} times the speed of stock TVM.")
    if builds["tvm_ext"].npu_regions:
        terminal.say("Ethos-U regions ran on this CPU, so these are not the NPU's times.")
    terminal.say(timing.describe_threads(libraries[-1]))
    if report:
        _finish_report(report, libraries[-1], inputs, options, terminal)


def _latency_rows(samples: list[list[float]]) -> list[tuple[str, ...]]:
    return [
        ("Latency, median", *(spell_seconds(statistics.median(times)) for times in samples)),
        ("Latency, best", *(spell_seconds(min(times)) for times in samples)),
    ]


def _finish_report(
    report: Report,
    library: Library,
    inputs: Mapping[str, np.ndarray],
    options: Namespace,
    terminal: Terminal,
) -> None:
    with terminal.step("Timing each kernel"), tvm.transform.PassContext(instruments=[report]):
        findings.publish("kernel_times", timing.kernel_times(library, inputs))
    report.save(options.report)
    terminal.show(kernel_table(report.to_dict()).head(10))
    terminal.say(f"Wrote {options.report}.")
