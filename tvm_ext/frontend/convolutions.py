"""Windows that a model states, and convolutions in ONNX's axis order on up to three axes."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import relay

from tvm_ext.frontend import arrays, limits, unfolding
from tvm_ext.ir.builder import (
    Tensor,
    emit,
    emit_typed,
)
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.quantized_arrays import as_stored
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.windows import Window
from tvm_ext.support.errors import Error

Ints = Sequence[int]


def stated_window(sizes: Ints, taps: Ints, strides: Ints, dilations: Ints, pads: Ints) -> Window:
    """`Window.over` for numbers that come from a file. It has a pad for each side."""
    if {len(taps), len(strides), len(dilations), len(pads) / 2} != {len(sizes)}:
        raise Error("its kernel, strides, dilations and pads differ in their number of axes")
    if min(*taps, *strides, *dilations) < 1:
        raise Error("its kernel, strides and dilations must be positive")
    window = Window.over(sizes, taps, strides, dilations, pads)
    for field in (*_reach_and_room(window), strides):
        limits.check_shape(field)
    return window


def sliding_attrs(window: Window, kernel_key: str) -> dict[str, tuple[int, ...]]:
    if min(window.padding) < 0:
        raise Error("its pads must not be negative")
    if any(axis.outputs < 1 for axis in window):
        reach, room = _reach_and_room(window)
        raise Error(f"its window {reach} is larger than its padded input {room}")
    return window.attrs(kernel_key)


def _reach_and_room(window: Window) -> tuple[list[int], list[int]]:
    return [a.span() for a in window], [a.before + a.size + a.after for a in window]


def convolve(x: Tensor, weight: Tensor, window: Window, groups: int, out_dtype: str = "") -> Tensor:
    if groups < 1 or weight.shape[1] * groups != x.shape[1] or weight.shape[0] % groups:
        raise Error(f"weights {weight.shape} in {groups} groups do not fit the input {x.shape}")
    if unfolding.is_unfolded(window):
        y = unfolding.convolve(x.moveaxis(1, -1), weight, window, groups, out_dtype)
        return y.moveaxis(-1, 1)
    if x.rank == 3:
        x, weight = arrays.unsqueeze(x, [2]), arrays.unsqueeze(weight, [2])
        return arrays.squeeze(convolve(x, weight, window.as_2d(), groups, out_dtype), [2])
    attrs = {**sliding_attrs(window, "kernel_size"), "groups": groups, "channels": weight.shape[0]}
    build = relay.nn.conv2d if x.rank == 4 else relay.nn.conv3d
    operands, attrs = (x, as_stored(weight, x)), {**attrs, "out_dtype": out_dtype}
    if out_dtype or x.rank > 5 or weight.shape[2:] != window.kernel:
        return emit(build, *operands, **attrs)
    shape = (x.shape[0], weight.shape[0], *(axis.outputs for axis in window))
    return emit_typed(TensorType(shape, x.dtype), build, *operands, **attrs)


def convolve_transposed(x: Tensor, weight: Tensor, forward: Window, groups: int = 1) -> Tensor:
    """The transpose of the convolution whose window is `forward`: its sizes are the result's."""
    if groups < 1 or weight.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise Error(f"weights {weight.shape} in {groups} groups do not fit the input {x.shape}")
    axes = [replace(a, outputs=count) for a, count in zip(forward, x.shape[2:], strict=True)]
    is_plain = x.rank == 4 and groups == 1 and all(a.dilation == 1 for a in axes)
    is_plain &= not is_free(*x.shape[2:])
    if is_plain and all(0 <= a.before < a.taps and -a.stride < a.overhang < a.taps for a in axes):
        attrs = Window(replace(a, after=max(a.overhang, 0)) for a in axes).attrs("kernel_size")
        attrs["output_padding"] = tuple(max(-a.overhang, 0) for a in axes)
        stored = as_stored(weight, x)
        return emit(relay.nn.conv2d_transpose, x, stored, channels=weight.shape[1], **attrs)
    # TVM's own operator covers only that case; the rest is a convolution of a spread input.
    strides = [a.stride for a in axes]
    spread = emit(relay.nn.dilate, x, [1, 1, *strides]) if max(strides) > 1 else x
    pads = [(a.span() - 1 - a.before, a.span() - 1 - a.overhang) for a in axes]
    spread = arrays.pad(spread, [(0, 0), (0, 0), *pads])
    weight = weight.flip(*range(2, x.rank)).reshape(groups, -1, *weight.shape[1:]).moveaxis(1, 2)
    window = Window.over(spread.shape[2:], forward.kernel, dilations=[a.dilation for a in axes])
    return convolve(spread, weight.reshape(-1, *weight.shape[2:]), window, groups)


def with_bias(x: Tensor, bias: Tensor | None, axis: int = 1) -> Tensor:
    if bias is None:
        return x
    if bias.dims != x.dims[axis:][:1]:
        return emit(relay.nn.bias_add, x, bias, axis)
    return emit_typed(TensorType(x.dims, x.dtype), relay.nn.bias_add, x, bias, axis=axis)
