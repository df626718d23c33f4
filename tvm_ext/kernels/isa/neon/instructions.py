"""The NEON instructions that LLVM does not find by itself."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from tvm_ext.kernels.emit.vectors import Value, intrinsic

VECTOR_BYTES = 16
LANES = 4


@dataclass(frozen=True)
class Instructions(abc.ABC):
    """They go by their AArch64 names. A negative amount shifts to the right.

    smull: widening product              sdot, smmla: sums of products of bytes
    sqrdmulh: rounded, doubled product's high half
    sqshl: saturating shift              srshl: rounding shift
    sqxtn, sqxtun: saturating narrow     sqrshrn, sqrshrun: the same after a rounding shift
    """

    prefix: ClassVar[str]  # of LLVM's intrinsics
    spellings: ClassVar[Mapping[str, str]] = {}

    def __call__(self, name: str, dtype: str, *arguments: Value) -> Value:
        return intrinsic(self.prefix + self.spellings.get(name, name), dtype, *arguments)

    @abc.abstractmethod
    def narrowing_shift(self, bits: int) -> Value:
        """The operand that makes sqrshrn shift eight int16 right by this much."""

    @abc.abstractmethod
    def fcvtns(self, x: Value) -> Value:
        """The nearest int32; halves go to the even one."""
