"""Convolutions and pools."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import (
    convolve,
    convolve_transposed,
    sliding_attrs,
    stated_window,
    with_bias,
)
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
)
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.support.errors import Unsupported

_HAS_PADS = {"": True, "NOTSET": True, "VALID": False, "SAME_UPPER": False, "SAME_LOWER": False}


def _plain_window(node: Node, x: Tensor, kernel: Sequence[int]) -> Window:
    rank = x.rank - 2
    if not 1 <= rank <= 3:
        raise Unsupported(f"{rank} spatial axes are not supported")
    pads = (node.choice("auto_pad", _HAS_PADS, "") and node.get("pads")) or [0] * 2 * rank
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    return stated_window(x.shape[2:], kernel, strides, dilations, pads)


def window_of(node: Node, x: Tensor, kernel: Sequence[int]) -> Window:
    window = _plain_window(node, x, kernel)
    if node.get("auto_pad", "").startswith("SAME"):
        return Window(axis.same(odd_pad_first=node["auto_pad"] == "SAME_LOWER") for axis in window)
    return window


@converts("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(convolve(x, weight, window_of(node, x, weight.shape[2:]), node["group"]), bias)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window, forward = _plain_window(node, x, weight.shape[2:]), []
    extras = node.get("output_padding") or [0] * len(window)
    wanted = node.get("output_shape", [a.size * a.stride for a in window])[-len(window) :]
    for axis, extra, size in zip(window, extras, wanted, strict=True):
        whole = axis.span(axis.size) + extra
        if "output_shape" in node.attrs or node["auto_pad"].startswith("SAME"):
            before = max(whole - size + (node["auto_pad"] != "SAME_UPPER"), 0) // 2
            forward.append(replace(axis, size=size, before=before))
        else:
            forward.append(replace(axis, size=whole - axis.before - axis.after))
    return with_bias(convolve_transposed(x, weight, Window(forward), node["group"]), bias)


def _pool(kind: str, x: Tensor, window: Window, **attrs: bool) -> Tensor:
    if x.rank == 3:
        return arrays.squeeze(_pool(kind, arrays.unsqueeze(x, [2]), window.as_2d(), **attrs), [2])
    build = getattr(relay.nn, f"{kind}_pool{x.rank - 2}d")
    return emit(build, x, **sliding_attrs(window, "pool_size"), **attrs)


def _pool_window(node: Node, x: Tensor) -> Window:
    window = window_of(node, x, node["kernel_shape"])
    return Window(map(_ceiled, window)) if node.get("ceil_mode") else window


def _ceiled(axis: Axis) -> Axis:
    """Padded further, for a last partial window unless that would start in the padding."""
    outputs = axis.padded(axis.before, axis.after + axis.stride - 1).outputs
    outputs -= axis.source(outputs - 1) >= axis.size
    return axis.padded(axis.before, max(replace(axis, outputs=outputs).overhang, 0))


@converts("MaxPool")
def max_pool(node: Node, x: Tensor) -> Tensor:
    return _pool("max", x, _pool_window(node, x))


@converts("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    stated, window = window_of(node, x, node["kernel_shape"]), _pool_window(node, x)
    counted = bool(node.get("count_include_pad"))
    pads = [(a.before, min(a.after, b.after)) for a, b in zip(window, stated, strict=True)]
    added = [a.after - after for a, (_, after) in zip(window, pads, strict=True)]
    if counted and any(added):  # the stated pads count, but what ceil_mode adds does not
        if any(a.dilation > 1 for a in window):  # ONNX Runtime and the standard's test disagree
            raise Unsupported("ceil_mode with count_include_pad and dilations is not supported")
        x = arrays.pad(x, [(0, 0), (0, 0), *pads])
        strides = [a.stride for a in window]
        window = Window.over(x.shape[2:], window.kernel, strides, padding=[0] * len(added) + added)
        counted = False
    return _pool("avg", x, window, count_include_pad=counted)


@converts("LpPool", "GlobalLpPool", since=2)
def lp_pool(node: Node, x: Tensor) -> Tensor:
    powers = elementwise("power", abs(x), node["p"])
    if node.op == "GlobalLpPool":
        sums = emit(relay.sum, powers, list(range(2, x.rank)), keepdims=True)
    else:
        window = _pool_window(node, x)
        sums = _pool("avg", powers, window, count_include_pad=True) * window.taps
    return elementwise("power", sums, 1 / node["p"])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    average = node.op == "GlobalAveragePool"
    if x.rank == 4:
        return emit(relay.nn.global_avg_pool2d if average else relay.nn.global_max_pool2d, x)
    axes = list(range(x.axis(2), x.rank))
    return emit(relay.mean if average else relay.max, x, axes, keepdims=True)
