"""Reading the resizing of images: which pixels each output takes, in TVM's own arithmetic."""

import math
from dataclasses import dataclass

import numpy as np

from tvm_ext.ir.graph import Expression
from tvm_ext.ir.sizes import is_free

_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_SLACK = np.float32(1e-5)
_ROUNDINGS = {
    "round": lambda at: np.sign(at) * np.floor(np.abs(at).astype("float64") + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - np.float32(0.5)),
    "round_prefer_ceil": lambda at: np.floor(at + np.float32(0.5)),
    "floor": lambda at: np.floor(at + _SLACK),
    "ceil": lambda at: np.ceil(at - _SLACK),
}


@dataclass(frozen=True)
class Sampling:
    """One axis."""

    size: int
    outputs: int
    mode: str
    rounding: str  # empty if it interpolates

    def _positions(self, dtype: str) -> np.ndarray:
        """With float64, as if the last multiplication and addition were fused."""
        at, aligned = np.arange(self.outputs, dtype=dtype), self.mode == "align_corners"
        step = float(np.float32(self.size - aligned) / np.float32(self.outputs - aligned))
        if self.mode == "pytorch_half_pixel" and self.outputs == 1:
            return at.astype("float32")
        start, end = 0.5 * ("half_pixel" in self.mode), 0.5 * self.mode.endswith("half_pixel")
        return ((at + start) * step - end).astype("float32")

    def pixels(self, dtype: str = "float32") -> np.ndarray:
        """The nearest pixel of each output, or the two around it, as (side, output)."""
        if self.rounding and self.mode == "asymmetric" and self._repeats_pixels:
            return np.arange(self.size, dtype="int32").repeat(self.outputs // self.size)[None]
        at = self._positions(dtype)
        sides = [_ROUNDINGS[self.rounding](at)] if self.rounding else np.floor(at) + np.c_[0:2]
        return np.clip(sides, 0, self.size - 1).astype("int32")

    def shares(self) -> np.ndarray:
        """Of the two pixels."""
        at = self._positions("float32")
        return np.stack([1 - (at - np.floor(at)), at - np.floor(at)])

    @property
    def _repeats_pixels(self) -> bool:
        factor, rest = divmod(self.outputs, self.size)
        return not rest and factor * (self.size + 1) * float(_SLACK) <= 1

    @property
    def is_certain(self) -> bool:
        """Whether TVM's result is defined, whichever instructions LLVM picks."""
        if self.mode == "align_corners" and self.outputs == 1:
            return False
        return not self.rounding or np.array_equal(self.pixels(), self.pixels("float64"))


@dataclass(frozen=True)
class Resize:
    """Of a tensor that is seen as (outer, rows, columns, inner)."""

    layout: str
    outer: int
    rows: Sampling
    columns: Sampling
    inner: int

    @property
    def is_linear(self) -> bool:
        return not self.rows.rounding


def read_resize(call: Expression) -> Resize | None:
    """A nearest or bilinear one in two dimensions; None for any other call."""
    if call.op not in ("image.resize2d", "nn.upsampling") or not call.is_static:
        return None
    attrs, old, new = call.attrs, call.inputs[0].shape, call.shape
    if call.op == "nn.upsampling":
        mode, rounding = "align_corners" if attrs["align_corners"] else "asymmetric", ""
    else:
        mode, rounding = attrs["coordinate_transformation_mode"], attrs["rounding_method"]
    is_nearest, axis = attrs["method"] == "nearest_neighbor", attrs["layout"].find("HW")
    rounding = (rounding or ("round" if mode == "align_corners" else "floor")) * is_nearest
    is_known = rounding in _ROUNDINGS or attrs["method"] in ("linear", "bilinear")
    if not is_known or mode not in _MODES or axis not in (1, 2) or is_free(*old[1:], *new[1:]):
        return None
    if 0 in (*old, *new) or call.tensor.dtype != call.inputs[0].tensor.dtype:
        return None
    rows, columns = (Sampling(old[a], new[a], mode, rounding) for a in (axis, axis + 1))
    return Resize(attrs["layout"], math.prod(old[:axis]), rows, columns, math.prod(old[axis + 2 :]))
