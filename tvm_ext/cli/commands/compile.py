"""`tvm-ext compile`: build, export, check, and only then replace the earlier library."""

import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from tvm_ext.backends import region_table, writing_regions
from tvm_ext.checking.comparison import Mismatch
from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.cli.arrays import listed, read_inputs
from tvm_ext.cli.building import build_ours, check_outputs, load_model, obstacle_to_target
from tvm_ext.cli.checking import check
from tvm_ext.cli.library import Library
from tvm_ext.cli.linking import export, find_linker
from tvm_ext.cli.terminal import Terminal
from tvm_ext.report import Report, Table
from tvm_ext.support.errors import Error
from tvm_ext.support.files import replacing
from tvm_ext.support.target import resolve_target
from tvm_ext.support.text import spell_bytes


def run(options: Namespace, terminal: Terminal) -> None:
    check_outputs(options, options.model, options.records)
    target = resolve_target(options.target)
    linker = find_linker(target, options.cc, options.output)
    mod = load_model(options, terminal)
    types = input_types(mod)
    given = read_inputs(options.input, types)
    report = Report() if options.report else None
    built = build_ours(mod, target, options, report, terminal)

    with tempfile.TemporaryDirectory() as folder:
        with terminal.step("Linking"):
            exported = export(built.library, linker, Path(folder))
        if options.no_check:
            verdict = "Not checked: --no-check."
        elif obstacle := obstacle_to_target(target):
            verdict = f"Not checked: {obstacle}."
        else:
            with terminal.step("Checking its values"):
                library = Library.load(exported) if linker else Library(built.library.module)
                inputs = random_inputs(mod, given=given, as_indices=True)
                try:
                    outputs = library.run(inputs)
                    verdict = check(outputs, inputs, mod, options.model, options.signature)
                except Mismatch as error:
                    raise Error(
                        f"{options.model}: {error} Nothing was written. If random inputs do not "
                        "suit the model, give real ones with --input; --no-check skips the check."
                    ) from error
        regions = writing_regions(built.npu_regions, options.output)
        with regions as beside, replacing(options.output) as scratch:
            shutil.copy(exported, scratch)
            if report:
                report.save(options.report)

    size = spell_bytes(options.output.stat().st_size)
    cpu = target.attrs.get("mcpu") or target.attrs.get("mtriple") or target.kind.name
    terminal.say(f"Wrote {options.output} ({size}) for {cpu}, compiled in {built.seconds:.1f} s.")
    terminal.say(f"Inputs: {listed(types)}. Working memory: {spell_bytes(built.memory_bytes)}.")
    terminal.say(verdict)
    if built.npu_regions:
        terminal.show(Table("Vela's estimates", *region_table(built.npu_regions)))
    for path in filter(None, (*beside, options.report)):
        terminal.say(f"Wrote {path}.")
