"""What the kernels need to know about a CPU. Each instruction set has a subclass."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tvm import tir
from tvm.target import Target, codegen

from tvm_ext.kernels.emit.code import Code, Tables
from tvm_ext.kernels.emit.indices import INDEX
from tvm_ext.kernels.emit.steps import Bounds, Step
from tvm_ext.kernels.emit.sums import UNROLLED_EPILOGUE_COST
from tvm_ext.kernels.emit.vectors import Value, lanes_of, literal, reinterpret, vector_type
from tvm_ext.kernels.isa.cores import GENERIC, Core, core_of
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.isa.product import Product
from tvm_ext.support.host import l2_bytes
from tvm_ext.support.target import architecture, triple

KIB = 1024
_FAMILIES: dict[str, type["Cpu"]] = {}


@dataclass(frozen=True)
class Cpu(abc.ABC):
    family: ClassVar[str]  # LLVM's name for the architecture
    known_features: ClassVar[tuple[str, ...]]  # those that change our code
    byte_pixels: ClassVar[int] = 1  # whose vectors are narrowed to 8 bits and moved as one
    starts_from_bias: ClassVar[tuple[str, ...]] = ()  # these sums do; others add it at the end
    saturates_midway: ClassVar[bool] = False  # whether that pays for bytes that are widened again
    llvm_tuning: ClassVar[tuple[str, ...]] = ()  # features that only steer LLVM's heuristics
    has_fmax: ClassVar[bool] = False  # whether one instruction gives an extreme that keeps NaN
    counter: ClassVar[str] = INDEX  # the dtype that loops count in
    unrolled_cost: ClassVar[int] = UNROLLED_EPILOGUE_COST  # of the longest epilogue to unroll
    unrolled_byte_cost: ClassVar[int] = 0  # the same for one that handles bytes, if that is more

    features: tuple[str, ...]
    lanes: int  # float32 values in a vector
    registers: int
    l2_bytes: int
    stack_bytes: int  # scratch that a kernel may put on each thread's stack
    portable: bool = False  # pack weights as every CPU of the family can read them
    core: Core = GENERIC
    fusion: int = 0  # of convolutions with windows: -1 never, 1 wherever it fits, 0 as modelled

    def __init_subclass__(cls) -> None:
        if "family" in vars(cls):
            _FAMILIES[cls.family] = cls

    @staticmethod
    def of(target: Target) -> "Cpu | None":
        """None for a target that has none of our kernels."""
        if target.kind.name != "llvm":
            return None
        machine = triple(target)
        kind = _FAMILIES.get(architecture(machine))
        if kind is None:
            return None
        features = tuple(f for f in kind.known_features if codegen.target_has_features(f, target))
        # glibc gives a thread 8 MiB of stack, macOS 512 KiB and musl 128 KiB.
        glibc = "linux" in machine and not any(libc in machine for libc in ("musl", "android"))
        cpu = kind.having(features, KIB * (1024 if glibc else 64 if "musl" in machine else 256))
        if cpu is None:
            return None
        model = str(target.attrs.get("mcpu") or "")
        here = codegen.llvm_get_system_cpu(), codegen.llvm_get_system_triple()
        measured = l2_bytes() if (model, machine) == here else None
        return replace(cpu, core=core_of(model, cpu.lanes), l2_bytes=measured or cpu.l2_bytes)

    @classmethod
    @abc.abstractmethod
    def having(cls, features: tuple[str, ...], stack_bytes: int) -> "Cpu | None":
        """The registers and caches that go with these features; None if it has no vectors."""

    @abc.abstractmethod
    def float_product(self) -> Product:
        """The multiply-add step for float32."""

    def folding_product(self) -> Product | None:
        """A float step that `folds`, for inputs whose channels lie side by side."""
        return None

    @abc.abstractmethod
    def integer_product(self, inputs: Bounds, weights: Bounds) -> Product:
        """The fastest exact step. Both bounds are within int16, and the inputs' include zero."""

    def block_product(self, top: int) -> Product:
        """An exact step without a shift, for int8 inputs and weights from 0 to `top`."""
        return self.integer_product((-128, 127), (0, top))

    @property
    def tables(self) -> Tables | None:
        return None

    @property
    def dialect(self) -> dict[str, Any]:
        """What `Code` takes from the CPU."""
        return {"counter": self.counter, "has_fmax": self.has_fmax, "tables": self.tables}

    @property
    def widens_float16(self) -> bool:
        """Whether one instruction does."""
        return True

    def integer_depthwise(self, inputs: Bounds, weights: Bounds) -> Depthwise:
        """The fastest step. The caller checks that one in float32 is exact."""
        return Depthwise()

    @property
    def shortcuts(self) -> tuple[str, ...]:
        """The steps of `emit.rescaling` that it has instructions for."""
        return ()

    def shortcut(self, code: Code, step: Step, arguments: Sequence[Value]) -> Value:
        """One of those steps."""
        raise NotImplementedError(f"{self.family} takes no shortcuts")

    def narrowed(
        self, steps: Sequence[Step], values: Mapping[int, Value], number: int
    ) -> Value | None:
        """A step as int32, if there is a faster way than to cast its value."""
        return None

    def extreme(self, code: Code, op: str, a: Value, b: Value) -> Value:
        """The "maximum" or "minimum" of float32 values, which is NaN if either is.

        TIR's own are NaN only if the second is, so against a number their order is enough.
        """
        if self.has_fmax:
            return code.bounded(op, a, b)
        choose = tir.Max if op == "maximum" else tir.Min
        for bound, value in ((a, b), (b, a)):
            number = bound.value if isinstance(bound, tir.Broadcast) else bound
            if isinstance(number, tir.FloatImm) and not math.isnan(number.value):
                return choose(bound, value)
        a, lanes = code.hold(a), lanes_of(a)
        bits = reinterpret(choose(a, b), vector_type("int32", lanes))
        # All ones is a NaN, and makes the select an `or`.
        return reinterpret(tir.Select(tir.isnan(a), literal(-1, "int32", lanes), bits), a.dtype)

    @property
    def strip(self) -> int:
        """The vectors of weights that must lie together for all the family to share them, or 0."""
        return 0

    def is_far(self, image_bytes: int) -> bool:
        """Whether an image of this size is worth prefetching."""
        return image_bytes > self.l2_bytes

    def runs(self, other: "Cpu") -> bool:
        """Whether this CPU has every instruction of our code for the other."""
        return type(self) is type(other) and {*other.features} <= {*self.features}
