"""What `FuseQdq` knows of a graph while it walks it: which real values are integers underneath."""

from dataclasses import dataclass, field

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.graph import Node
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.quantized.calls import scalars


@dataclass(frozen=True, eq=False)
class Grid:
    """The real numbers `(level - zero) * scale`, for the levels of a dtype."""

    scale: np.ndarray  # a scalar; for a layer's int32 sums, it may be a vector along `axis`
    zero: int
    dtype: str
    axis: int = -1

    @staticmethod
    def read(scale: Node, zero: Node, dtype: str) -> "Grid | None":
        """An 8-bit grid of constants, on which a greater level is a greater number."""
        values = scalars(scale, zero)
        if values is None or dtype not in BYTE_DTYPES or not 0 < values[0] < np.inf:
            return None
        limits = np.iinfo(dtype)
        fits = limits.min <= values[1] <= limits.max
        return Grid(values[0], int(values[1]), dtype) if fits else None

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return Tensor.of(self.scale, "float32"), Tensor.of(self.zero, "int32")

    def same_as(self, other: "Grid") -> bool:
        same_levels = (self.zero, self.dtype) == (other.zero, other.dtype)
        return same_levels and np.array_equal(self.scale, other.scale)

    def level(self, real: float) -> int:
        limits = np.iinfo(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.rint(np.float32(real) / self.scale)
        return int(np.clip(steps + self.zero, limits.min, limits.max))


@dataclass(frozen=True)
class OnGrid:
    levels: Tensor
    grid: Grid
    reach: np.ndarray | int = 2**30  # bounds a layer's sums, for each output

    def real(self) -> Tensor:
        return emit(relay.qnn.dequantize, self.levels, *self.grid.operands, axis=self.grid.axis)

    def moved_to(self, grid: Grid) -> Tensor:
        if self.grid.same_as(grid):
            return self.levels
        operands = (self.levels, *self.grid.operands, *grid.operands)
        return emit(relay.qnn.requantize, *operands, self.grid.axis, out_dtype=grid.dtype)


@dataclass
class Walk:
    new: dict[Node, relay.Expr] = field(default_factory=dict)
    bytes: dict[Node, OnGrid] = field(default_factory=dict)
    sums: dict[Node, OnGrid] = field(default_factory=dict)

    def tensor(self, node: Node) -> Tensor:
        return Tensor.typed(self.new[node], node.expr.checked_type)
