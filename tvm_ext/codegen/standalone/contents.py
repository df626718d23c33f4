"""All that the header and the C source of a library are written from."""

from dataclasses import dataclass

from tvm_ext.codegen.standalone.cases import Case
from tvm_ext.codegen.standalone.features import Feature
from tvm_ext.codegen.standalone.names import Names
from tvm_ext.codegen.standalone.ports import MOST_AXES, Port
from tvm_ext.codegen.standalone.programs import Program
from tvm_ext.codegen.standalone.system import System

_TENSOR_BYTES = 8 * (3 + MOST_AXES)  # a `tvm_ext_tensor`, at most


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: list[Feature]
    unless: list[Feature]  # see `instruction_set` in c/program.h
    programs: list[Program]  # one for each case


@dataclass(frozen=True, kw_only=True)
class Contents:
    names: Names
    system: System
    triple: str
    inputs: list[Port]
    outputs: list[Port]
    cases: list[Case]
    instruction_sets: list[InstructionSet]  # the best first
    scratch_bytes: int  # for each thread
    is_parallel: bool
    sorts: bool

    @property
    def tensor_bytes(self) -> int:
        return max(p.tensor_bytes for code in self.instruction_sets for p in code.programs)

    @property
    def context_bytes(self) -> int:
        tensors = len(self.inputs) + len(self.outputs) + 2
        return self.system.context_bytes + _TENSOR_BYTES * tensors + 8 * self.most_dimensions

    @property
    def most_dimensions(self) -> int:
        return max(len(case.dimensions) for case in self.cases)

    @property
    def thread_bytes(self) -> int:
        return self.scratch_bytes + self.system.worker_bytes
