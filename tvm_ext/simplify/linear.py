"""Convolutions and dense layers with constant weights, seen channel by channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tvm_ext.ir.convolutions import read_convolution
from tvm_ext.simplify import terms
from tvm_ext.simplify.terms import Term

CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
OPS = (*CONVOLUTIONS, "nn.conv2d_transpose", "nn.dense")


@dataclass(frozen=True)
class Linear:
    """A call that is linear in its first argument, and whose weight is its own.

    The weight is viewed as (group, output in the group, input in the group, taps...).
    """

    term: Term
    input_axis: int
    output_axis: int
    groups: int
    weight_axes: tuple[int, ...]  # the axis that spans the groups, the other channels, the taps
    sees_only_data: bool = True  # every output sums all its taps over the input, none over padding

    @staticmethod
    def of(term: Term) -> Linear | None:
        if term.op not in OPS or not term.is_static:
            return None
        data, weight = term.inputs
        # Scaling a tied weight would store it twice.
        if not weight.is_array or weight.uses > 1 or not weight.value.size:
            return None
        if not data.tensor.dtype == weight.tensor.dtype == term.tensor.dtype:
            return None
        if term.op == "nn.dense":
            last = len(data.shape) - 1
            return Linear(term, last, last, 1, (0, 1)) if len(weight.shape) == 2 else None
        found = read_convolution(term)
        if found is None or not (found.is_regular or found.has_multiplier):
            return None
        if any(image.is_packed for image in (found.data, found.weight, found.result)):
            return None
        outputs, inputs, *taps = found.weight.axes
        axes = (inputs, outputs, *taps) if found.is_transposed else found.weight.axes
        is_inside = not found.is_transposed and not any(found.window.padding)
        channel_axes = found.data.channel_axis, found.result.channel_axis
        return Linear(term, *channel_axes, found.groups, axes, is_inside)

    @property
    def inputs(self) -> int:
        return self.term.inputs[0].shape[self.input_axis]

    @property
    def outputs(self) -> int:
        return self.term.shape[self.output_axis]

    def with_scaled_outputs(self, scale: np.ndarray) -> Term | None:
        factors = _per_channel(scale, self.term.shape, self.output_axis)
        if factors is None:
            return None
        return self._scaled(self.term.inputs[0], factors.reshape(self.groups, -1, 1, 1))

    def on_unscaled(self, data: Term, scale: np.ndarray) -> Term | None:
        """The call that makes of `data` what this one makes of `data * scale`."""
        factors = _per_channel(scale, data.shape, self.input_axis)
        if factors is None:
            return None
        return self._scaled(data, factors.reshape(self.groups, 1, -1, 1))

    def response_to(self, shift: np.ndarray) -> np.ndarray | None:
        """What adding `shift` to the input adds to the output, if `sees_only_data`."""
        offsets = _per_channel(shift, self.term.inputs[0].shape, self.input_axis)
        if offsets is None:
            return None
        offsets = offsets.reshape(self.groups, -1)
        bias = np.einsum("goit,gi->go", self._weight(), offsets, dtype=np.float64)
        trailing = len(self.term.shape) - 1 - self.output_axis
        return bias.astype(shift.dtype).reshape(-1, *[1] * trailing)

    def _weight(self) -> np.ndarray:
        weight = self.term.inputs[1].value.transpose(self.weight_axes)
        inputs, outputs = self.inputs // self.groups, self.outputs // self.groups
        if self.term.op == "nn.conv2d_transpose":
            return weight.reshape(self.groups, inputs, outputs, -1).swapaxes(1, 2)
        # This also reads a depthwise weight of shape (channels, multiplier, ...).
        return weight.reshape(self.groups, outputs, inputs, -1)

    def _scaled(self, data: Term, factors: np.ndarray) -> Term | None:
        weight = self._weight() * factors
        if not np.isfinite([weight.min(), weight.max()]).all():
            return None
        if self.term.op == "nn.conv2d_transpose":
            weight = weight.swapaxes(1, 2)
        shape = [self.term.inputs[1].shape[axis] for axis in self.weight_axes]
        scaled = terms.constant(weight.reshape(shape).transpose(np.argsort(self.weight_axes)))
        scaled.store()  # now, so that NumPy holds one weight at a time
        return self.term.on(data, scaled)


def _per_channel(value: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    """One number per channel, if broadcasting `value` to `shape` varies along `axis` alone."""
    aligned = (1,) * (len(shape) - value.ndim) + value.shape
    if aligned[axis] != value.size:
        return None
    return np.broadcast_to(value.reshape(-1), shape[axis])
