"""Pools, and the inverse of the maximum's."""

import math
from dataclasses import replace

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays, unfolding
from tvm_ext.frontend.convolutions import sliding_attrs
from tvm_ext.frontend.from_onnx.converters.convolution import tap_positions, window_of
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, where
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.support.errors import Unsupported


def _pool(kind: str, x: Tensor, window: Window, **attrs: bool) -> Tensor:
    if unfolding.is_unfolded(window):
        return unfolding.pool(kind, x.moveaxis(1, -1), window, **attrs).moveaxis(-1, 1)
    if x.rank == 3:
        return arrays.squeeze(_pool(kind, arrays.unsqueeze(x, [2]), window.as_2d(), **attrs), [2])
    if x.rank > 5:  # both kinds of pool can take one axis at a time
        planes = _pool(kind, x.reshape(x.shape[0], -1, *x.shape[3:]), Window(window[1:]), **attrs)
        lines = planes.reshape(*x.shape[:3], -1)
        y = _pool(kind, lines, Window((window[0], Axis(lines.shape[3], lines.shape[3]))), **attrs)
        return y.reshape(*y.shape[:3], *planes.shape[2:])
    build = getattr(relay.nn, f"{kind}_pool{x.rank - 2}d")
    return emit(build, x, **sliding_attrs(window, "pool_size"), **attrs)


def _pooled_part(node: Node, x: Tensor) -> tuple[Tensor, Window]:
    """The input with its stated window. Where SAME asks for negative pads, a pool skips pixels."""
    window = window_of(node, x, node["kernel_shape"])
    if not node["auto_pad"].startswith("SAME") or all(a.span() >= a.stride for a in window):
        return x, window
    spare = [max(-axis.overhang - (node["auto_pad"] == "SAME_LOWER"), 0) for axis in window]
    x = x.sliced({axis: slice(count // 2, None) for axis, count in enumerate(spare, 2)})
    return x, Window(replace(a, size=size) for a, size in zip(window, x.shape[2:], strict=True))


def _completed(node: Node, stated: Window) -> Window:
    """Padded for a last partial window: with `ceil_mode`, or where no whole one fits."""
    return Window(
        _ceiled(axis) if node.get("ceil_mode") or _is_cramped(axis) else axis for axis in stated
    )


def _is_cramped(axis: Axis) -> bool:
    return not is_free(axis.outputs) and axis.outputs < 1


def _ceiled(axis: Axis) -> Axis:
    """Padded further, for a last partial window unless that would start in the padding."""
    outputs = axis.padded(axis.before, axis.after + axis.stride - 1).outputs
    outputs -= axis.source(outputs - 1) >= axis.size
    return axis.padded(axis.before, max(replace(axis, outputs=outputs).overhang, 0))


@converts("MaxPool")
def max_pool(node: Node, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    (part, stated), by_columns = _pooled_part(node, x), node.get("storage_order")
    y = _pool("max", part, window := _completed(node, stated))
    if not node.wants(1):
        return y
    planes, pixels = math.prod(x.shape[:2]), math.prod(x.shape[2:])
    numbers = _pooled_part(node, Tensor.of(arrays.arange(pixels)).reshape(1, 1, *x.shape[2:]))[0]
    positions = np.append(numbers.value, pixels)[tap_positions(window)]
    taps = arrays.take(x.reshape(planes, pixels), positions.clip(max=pixels - 1), 1)
    candidates = where(taps < y.reshape(planes, 1, -1), Tensor.of(pixels, "int32"), positions)
    first = emit(relay.min, candidates, 1)
    if by_columns:
        order = arrays.arange(pixels).reshape(x.shape[:1:-1]).T
        first = arrays.take(Tensor.of(order.reshape(-1)), first, 0)
    return y, (first.astype("int64") + arrays.arange(planes)[:, None] * pixels).reshape(*y.shape)


@converts("MaxUnpool")
def max_unpool(node: Node, x: Tensor, indices: Tensor, stated: Tensor | None = None) -> Tensor:
    window = window_of(node, x, node["kernel_shape"])
    natural = (*x.shape[:2], *(a.span(a.size) - a.before - a.after for a in window))
    shape = tuple(stated.ints()) if stated else natural
    zeros = arrays.broadcast(x.like(0), [math.prod(shape)])
    flat = node.convert_as("ScatterElements", zeros, indices.reshape(-1), x.reshape(-1))
    return flat.reshape(*shape)


@converts("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    x, stated = _pooled_part(node, x)
    window = _completed(node, stated)
    counted = bool(node.get("count_include_pad"))
    pads = [(a.before, min(a.after, b.after)) for a, b in zip(window, stated, strict=True)]
    added = [a.after - after for a, (_, after) in zip(window, pads, strict=True)]
    pairs = zip(window, added, strict=True)
    if counted and node.get("ceil_mode") and any(more and a.dilation > 1 for a, more in pairs):
        # ONNX Runtime and the standard's own test divide by different counts.
        raise Unsupported("a dilated partial window with count_include_pad is not supported")
    # The stated pads count. The added ones do only in early versions, and without ceil_mode.
    if counted and any(added) and (node.get("ceil_mode") or node.version >= 19):
        x = arrays.pad(x, [(0, 0), (0, 0), *pads])
        steps = [a.stride for a in window], [a.dilation for a in window]
        window = Window.over(x.shape[2:], window.kernel, *steps, [0] * len(added) + added)
        counted = False
    return _pool("avg", x, window, count_include_pad=counted)


@converts("LpPool", "GlobalLpPool")
def lp_pool(node: Node, x: Tensor) -> Tensor:
    powers = elementwise("power", abs(x), node["p"])
    if node.op == "GlobalLpPool":
        sums = emit(relay.sum, powers, list(range(2, x.rank)), keepdims=True)
    else:
        powers, stated = _pooled_part(node, powers)
        window = _completed(node, stated)
        sums = _pool("avg", powers, window, count_include_pad=True) * window.taps
    return elementwise("power", sums, 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    average = node.op == "GlobalAveragePool"
    if x.rank == 4 and not is_free(*x.dims[2:]):
        return emit(relay.nn.global_avg_pool2d if average else relay.nn.global_max_pool2d, x)
    axes = list(range(x.axis(2), x.rank))
    return emit(relay.mean if average else relay.max, x, axes, keepdims=True)
