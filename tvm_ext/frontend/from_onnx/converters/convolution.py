"""Convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import convolve, convolve_transposed, with_bias
from tvm_ext.frontend.errors import Unsupported
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.tensor import Tensor, emit
from tvm_ext.frontend.windows import Window

_AUTO_PAD = {name: name for name in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")} | {
    "": "NOTSET"
}


def _plain_window(node: Node, x: Tensor, kernel: Sequence[int]) -> Window:
    rank = x.rank - 2
    if not 1 <= rank <= 3:
        raise Unsupported(f"{rank} spatial axes are not supported")
    explicit = node.choice("auto_pad", _AUTO_PAD, "") == "NOTSET"
    pads = (explicit and node.get("pads")) or [0] * 2 * rank
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    return Window(x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:])


def window_of(node: Node, x: Tensor, kernel: Sequence[int]) -> Window:
    window = _plain_window(node, x, kernel)
    if node.get("auto_pad", "").startswith("SAME"):
        return window.same(odd_pad_first=node["auto_pad"] == "SAME_LOWER")
    return window


@converts("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return with_bias(convolve(x, weight, window_of(node, x, weight.shape[2:]), node["group"]), bias)


@converts("ConvTranspose")
def conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    window = _plain_window(node, x, weight.shape[2:])
    image, strides, reach = map(np.array, (window.image, window.strides, window.reach))
    extra = np.array(node.get("output_padding") or 0)
    before, after = np.array(window.before), np.array(window.after)
    if "output_shape" in node.attrs or node["auto_pad"].startswith("SAME"):
        wanted = node.get("output_shape", image * strides)[-len(image) :]
        total = strides * (image - 1) + extra + reach - wanted
        before = np.maximum(total + (node["auto_pad"] != "SAME_UPPER"), 0) // 2
        after = total - before
    window = replace(window, before=before.tolist(), after=(after - extra).tolist())
    return with_bias(convolve_transposed(x, weight, window, node["group"]), bias)


def _pool(kind: str, x: Tensor, window: Window, **attrs: bool) -> Tensor:
    if x.rank == 3:
        return arrays.squeeze(_pool(kind, arrays.unsqueeze(x, [2]), window.as_2d(), **attrs), [2])
    return emit(getattr(relay.nn, f"{kind}_pool{x.rank - 2}d"), x, **window.pool_attrs, **attrs)


def _pool_window(node: Node, x: Tensor) -> Window:
    window = window_of(node, x, node["kernel_shape"])
    return window.ceiled() if node.get("ceil_mode") else window


@converts("MaxPool")
def max_pool(node: Node, x: Tensor) -> Tensor:
    return _pool("max", x, _pool_window(node, x))


@converts("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    stated, window = window_of(node, x, node["kernel_shape"]), _pool_window(node, x)
    counted = bool(node.get("count_include_pad"))
    overhang = np.maximum(np.subtract(window.after, stated.after), 0).tolist()
    if counted and any(overhang):  # the stated pads count, but what ceil_mode adds does not
        if max(window.dilations) > 1:  # ONNX Runtime and the standard's own test disagree here
            raise Unsupported("ceil_mode with count_include_pad and dilations is not supported")
        after = np.minimum(window.after, stated.after).tolist()
        x = arrays.pad(x, [(0, 0), (0, 0), *zip(window.before, after, strict=True)])
        window = replace(window, image=x.shape[2:], before=[0] * len(after), after=overhang)
        counted = False
    return _pool("avg", x, window, count_include_pad=counted)


@converts("LpPool", "GlobalLpPool", since=2)
def lp_pool(node: Node, x: Tensor) -> Tensor:
    powers = emit(relay.power, emit(relay.abs, x), x.like(node["p"]))
    if node.op == "GlobalLpPool":
        sums = emit(relay.sum, powers, list(range(2, x.rank)), keepdims=True)
    else:
        window = _pool_window(node, x)
        sums = _pool("avg", powers, window, count_include_pad=True) * math.prod(window.kernel)
    return emit(relay.power, sums, x.like(1 / node["p"]))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: Node, x: Tensor) -> Tensor:
    average = node.op == "GlobalAveragePool"
    if x.rank == 4:
        return emit(relay.nn.global_avg_pool2d if average else relay.nn.global_max_pool2d, x)
    axes = list(range(x.axis(2), x.rank))
    return emit(relay.mean if average else relay.max, x, axes, keepdims=True)
