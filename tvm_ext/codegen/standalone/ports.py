"""A library's inputs and outputs, over all its cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_ext.codegen.description import Tensor
from tvm_ext.ir.sizes import is_free, most
from tvm_ext.support.errors import Error

MOST_AXES = 8
VARIES = -1
_DTYPES = {
    *("bool", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Axis:
    extent: int
    bound: int
    name: str | None = None

    def spelled(self, quote: Callable[[str], str]) -> str:
        free = f"{quote(self.name)} up to " if self.name else "up to "
        return f"{free * (self.extent == VARIES)}{self.bound}"


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    axes: tuple[Axis, ...]
    largest_bytes: int

    @staticmethod
    def of(name: str, tensors: Sequence[Tensor]) -> "Port":
        """From the tensor that it is in each case."""
        kinds = {(tensor.type.dtype, len(tensor.type.shape)) for tensor in tensors}
        if len(kinds) > 1:
            found = " and ".join(f"{dtype} of rank {rank}" for dtype, rank in sorted(kinds))
            raise Error(f'"{name}" is {found}, and one library needs one. Compile them apart.')
        [(dtype, rank)] = kinds
        if dtype not in _DTYPES or rank > MOST_AXES or "\0" in name:
            raise Error(
                f"{name!r} is {dtype} of rank {rank}. The C interface takes NumPy's types, up to "
                f"{MOST_AXES} axes, and names without a zero byte. Cast, reshape or rename it."
            )
        extents = zip(*(tensor.type.shape for tensor in tensors), strict=True)
        largest_bytes = max(tensor.size_bytes for tensor in tensors)
        return Port(name, dtype, tuple(map(_axis, extents)), largest_bytes)

    def spelled(self, quote: Callable[[str], str] = str) -> str:
        return f"{self.dtype}[{', '.join(axis.spelled(quote) for axis in self.axes)}]"

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize


def _axis(extents: Sequence[int]) -> Axis:
    free = {extent for extent in extents if is_free(extent)}
    is_fixed = not free and len(set(extents)) == 1
    name = repr(free.pop()) if len(free) == 1 else None
    return Axis(extents[0] if is_fixed else VARIES, max(map(most, extents)), name)
