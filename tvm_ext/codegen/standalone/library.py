"""Gathering programs into one library, and writing it with its header."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import relay
from tvm.target import Target

from tvm_ext.codegen.description import Description
from tvm_ext.codegen.standalone.cases import Case
from tvm_ext.codegen.standalone.contents import Contents, InstructionSet
from tvm_ext.codegen.standalone.features import features_named, needed_features
from tvm_ext.codegen.standalone.footprint import Footprint, measure
from tvm_ext.codegen.standalone.header import write_header
from tvm_ext.codegen.standalone.kernels import Kernels, compile_kernels
from tvm_ext.codegen.standalone.names import Names
from tvm_ext.codegen.standalone.portable import passed_over_with
from tvm_ext.codegen.standalone.ports import Port
from tvm_ext.codegen.standalone.programs import require_standalone_regions, write_program
from tvm_ext.codegen.standalone.source import write_source
from tvm_ext.codegen.standalone.system import system_of
from tvm_ext.codegen.standalone.toolchain import compile_source, link
from tvm_ext.codegen.standalone.weights import Weights
from tvm_ext.ir.output_names import output_names
from tvm_ext.support.compilers import find_compiler
from tvm_ext.support.errors import Error
from tvm_ext.support.files import replacing
from tvm_ext.support.target import triple


@dataclass(frozen=True, kw_only=True)
class Standalone:
    """What `build_standalone` wrote."""

    library: Path
    header: Path
    name: str
    inputs: dict[str, str]  # such as "float32[1, 3, 224, 224]"
    outputs: dict[str, str]
    instruction_sets: tuple[str, ...]
    arena_bytes: int  # on one thread
    weight_bytes: int
    footprint: Footprint | None = None  # on a microcontroller


class Writer:
    """Add the same cases, in the same order, for each instruction set; then write.

    A program's weights and code go to files in `folder` as it is added, so that only one program
    at a time is in memory.
    """

    def __init__(
        self,
        path: Path,
        target: Target,
        folder: Path,
        main: relay.Function,
        names: Names,
        cc: str | None,
    ) -> None:
        self.names = names
        self._system, self._triple = system_of(target), triple(target)
        if self._system.is_bare and path.suffix != ".a":
            raise Error(
                f"firmware links static libraries, and {path.name} is none. Name a .a file."
            )
        self._compiler = find_compiler(target, cc, language="C")
        self._path, self._folder, self._main = path, folder, main
        self._weights = Weights(folder / "weights.bin")
        self._sets: dict[str, InstructionSet] = {}
        self._cases: list[Case] = []
        self._kernels: list[Kernels] = []

    def add(self, program: Description, target: Target, instruction_set: str) -> None:
        require_standalone_regions(program)
        unless = features_named(target, [passed_over_with(instruction_set)])
        fresh = InstructionSet(instruction_set, needed_features(target), unless, [])
        code = self._sets.setdefault(instruction_set, fresh)
        if len(self._sets) == 1:
            self._cases.append(Case.of(program))
        function = f"program_{len(self._kernels)}"
        prefix = self._folder / function
        kernels = compile_kernels(program, target, self._system, self.names, prefix)
        code.programs.append(write_program(function, program, kernels, self._weights, self.names))
        self._kernels.append(kernels)

    def write(self) -> Standalone:
        contents = self._contents()
        source = self._folder / f"{self.names.private('interface')}.c"
        source.write_text(write_source(contents), "utf-8")
        symbol = self.names.private("weights")
        data = self._folder / f"{symbol}.s"
        data.write_text(self._weights.assembly(symbol, self._system.weights_section), "utf-8")
        objects = [compile_source(self._compiler, self._system, file) for file in (source, data)]
        objects += [path for kernels in self._kernels for path in kernels.objects]
        linked = self._folder / f"library{self._path.suffix}"
        link(self._compiler, self._system, objects, linked)
        header = header_beside(self._path)
        with replacing(header) as new_header, replacing(self._path) as new_library:
            new_header.write_text(write_header(contents), "utf-8")
            shutil.move(linked, new_library)
        return Standalone(
            library=self._path,
            header=header,
            name=self.names.model,
            inputs={port.name: port.spelled() for port in contents.inputs},
            outputs={port.name: port.spelled() for port in contents.outputs},
            instruction_sets=tuple(self._sets),
            arena_bytes=contents.context_bytes + contents.tensor_bytes + contents.thread_bytes,
            weight_bytes=self._weights.size_bytes,
            footprint=measure(objects) if self._system.is_bare else None,
        )

    def _contents(self) -> Contents:
        cases, kernels = self._cases, self._kernels
        inputs = zip(*(case.inputs for case in cases), strict=True)
        outputs = zip(*(case.outputs for case in cases), strict=True)
        if len({len(case.outputs) for case in cases}) > 1:
            raise Error("the modules differ in their number of outputs. Compile them apart.")
        named = output_names(self._main, len(cases[0].outputs))
        return Contents(
            names=self.names,
            system=self._system,
            triple=self._triple,
            inputs=[Port.of(same[0][0], [tensor for _, tensor in same]) for same in inputs],
            outputs=[Port.of(*pair) for pair in zip(named, outputs, strict=True)],
            cases=cases,
            instruction_sets=list(self._sets.values()),
            scratch_bytes=max(some.scratch_bytes for some in kernels),
            is_parallel=any(some.is_parallel for some in kernels),
            sorts=any(some.sorts for some in kernels),
        )


@contextlib.contextmanager
def writing_standalone(
    path: str | os.PathLike[str],
    target: Target,
    cases: Sequence[tvm.IRModule],
    *,
    name: str | None,
    cc: str | None,
) -> Iterator[Writer]:
    """Refuse what can be seen to fail, before the long steps."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f'the path is {path!r}. Give a file second, as in (mod, "model.so").')
    header_beside(file := Path(path))
    if not file.parent.is_dir():
        raise Error(f"{file}: its folder is missing. Choose another.")
    inputs = {tuple(str(var.name_hint) for var in case["main"].params) for case in cases}
    if len(inputs) != 1:
        raise Error("give one module, or a list of modules with the same inputs in the same order.")
    names = Names.like(file.stem) if name is None else Names(name)
    with tempfile.TemporaryDirectory() as folder:
        yield Writer(file, target, Path(folder), cases[0]["main"], names, cc)


def header_beside(library: Path) -> Path:
    if library.suffix not in (".so", ".a"):
        raise Error(f"{library}: a standalone library is a .so or a .a file. Name one.")
    return library.with_suffix(".h")
