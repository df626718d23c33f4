"""`tvm-ext compile`: build, export, check, and only then replace the earlier library."""

import contextlib
import shutil
import tempfile
from argparse import Namespace
from pathlib import Path

from tvm_ext.backends import region_table, writing_regions
from tvm_ext.cli.compiled import compile_for_tvm
from tvm_ext.cli.standalone import compile_standalone
from tvm_ext.cli.terminal import Terminal
from tvm_ext.report import Report, Table
from tvm_ext.support.files import replacing
from tvm_ext.support.text import spell_bytes


def run(options: Namespace, terminal: Terminal) -> None:
    report = Report() if options.report else None
    compile_model = compile_standalone if options.standalone else compile_for_tvm
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as staged:
        compiled = compile_model(options, Path(folder), report, terminal)
        beside = staged.enter_context(writing_regions(compiled.npu_regions, options.output))
        for final, made in compiled.files.items():
            shutil.copy(made, staged.enter_context(replacing(final)))
        if report:
            report.save(options.report)

    size, seconds = spell_bytes(options.output.stat().st_size), compiled.seconds
    terminal.say(
        f"Wrote {options.output} ({size}) for {compiled.cpu}, compiled in {seconds:.1f} s."
    )
    terminal.say(f"{compiled.ports} Working memory: {spell_bytes(compiled.memory_bytes)}.")
    if used := compiled.footprint:
        terminal.say(
            f"Flash: {spell_bytes(used.flash_bytes)}. RAM: {spell_bytes(used.ram_bytes)}. "
            f"Stack: {spell_bytes(used.stack_bytes)}. These leave out libc and any driver."
        )
    terminal.say(compiled.verdict)
    if compiled.npu_regions:
        terminal.show(Table("Vela's estimates", *region_table(compiled.npu_regions)))
    for path in filter(None, (*list(compiled.files)[1:], *beside, options.report)):
        terminal.say(f"Wrote {path}.")
