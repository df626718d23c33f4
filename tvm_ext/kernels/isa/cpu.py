"""What the kernels need to know about a CPU. Each instruction set has a subclass."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm.target import Target, codegen

from tvm_ext.kernels.emit.steps import Bounds, Step
from tvm_ext.kernels.emit.vectors import Value
from tvm_ext.kernels.isa.product import Product
from tvm_ext.support.target import architecture, triple

KIB = 1024


@dataclass(frozen=True)
class Cpu(abc.ABC):
    family: ClassVar[str]  # LLVM's name for the architecture
    known_features: ClassVar[tuple[str, ...]]  # those that change our code

    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    registers: int
    l2_bytes: int
    stack_bytes: int  # scratch that a kernel may put on each thread's stack

    @staticmethod
    def of(target: Target) -> "Cpu | None":
        """None for a target that has none of our kernels."""
        if target.kind.name != "llvm":
            return None
        machine = triple(target)
        kind = {kind.family: kind for kind in Cpu.__subclasses__()}.get(architecture(machine))
        if kind is None:
            return None
        features = tuple(f for f in kind.known_features if codegen.target_has_features(f, target))
        # glibc gives a thread 8 MiB of stack, macOS 512 KiB and musl 128 KiB.
        glibc = "linux" in machine and not any(libc in machine for libc in ("musl", "android"))
        return kind.having(features, KIB * (1024 if glibc else 64 if "musl" in machine else 256))

    @classmethod
    @abc.abstractmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> "Cpu":
        """The registers and caches that go with these features."""

    @abc.abstractmethod
    def float_product(self) -> Product:
        """The multiply-add step for float32."""

    @abc.abstractmethod
    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        """The fastest exact step. Both bounds are within int16, and the inputs' include zero."""

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        """A step as int32, if there is a faster way than to cast its value."""
        return None

    def runs(self, other: "Cpu") -> bool:
        """Whether this CPU has every instruction of our code for the other."""
        return type(self) is type(other) and {*other.features} <= {*self.features}
