"""The operators that the layout sweep puts between two convolutions, one family a function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from tvm import relay
from tvm.relay import nn, qnn

from tvm_ext.ir.graph import constant

Build = Callable[[relay.Expr], relay.Expr]


@dataclass
class Image:
    """The tensor that the operators work on, in the layout that the model is written in."""

    layout: str
    channels: int
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def ordered(self, default: Any = None, **by_letter: Any) -> list[Any]:
        return [by_letter.get(letter, default) for letter in self.layout]

    @property
    def shape(self) -> list[int]:
        return self.ordered(N=1, C=self.channels, H=4, W=6)

    def axes(self, letters: str) -> list[int]:
        return [self.layout.index(letter) for letter in letters]

    def random(self, *shape: int, low: float = -1) -> relay.Constant:
        return constant(self.rng.uniform(low, 1, shape), "float32")

    def convolve(self, x: relay.Expr) -> relay.Expr:
        inputs = int(relay.transform.InferTypeLocal(x).shape[self.layout.index("C")])
        kernel = "OIHW" if self.layout == "NCHW" else "HWIO"
        shape = [{"O": self.channels, "I": inputs}.get(letter, 1) for letter in kernel]
        # Multiples of 1/8 add up exactly in any order, so rounding and ranking cannot flip.
        weight = constant(self.rng.integers(-4, 5, shape) / 8, "float32")
        return nn.conv2d(x, weight, data_layout=self.layout, kernel_layout=kernel)


def as_float(x: relay.Expr) -> relay.Expr:
    return relay.cast(x, "float32")


def reductions(image: Image) -> Iterator[tuple[str, Build]]:
    def around(function: Callable[..., relay.Expr], **attrs: Any) -> Build:
        return lambda x: x + as_float(function(x, **attrs))

    def truth(function: Callable[..., relay.Expr], level: float) -> Callable[..., relay.Expr]:
        return lambda x, **attrs: function(relay.greater(x, relay.const(level)), **attrs)

    functions = {
        **{name: getattr(relay, name) for name in ("sum", "mean", "min", "variance")},
        "max": lambda x, **attrs: relay.max(x - relay.const(9.0), **attrs),
        "prod": lambda x, **attrs: relay.prod(relay.cos(x * relay.const(0.1)), **attrs),
        "any": truth(relay.any, 1.0),
        "all": truth(lambda x, **attrs: relay.all(relay.logical_not(x), **attrs), 1.0),
    }
    for name, function in functions.items():
        for letters in ("C", "HW", "CH"):
            yield f"{name} {letters}", around(function, axis=image.axes(letters), keepdims=True)
    for letters in ("H", "C"):
        axis = image.axes(letters)
        yield f"sum but {letters}", around(relay.sum, axis=axis, keepdims=True, exclude=True)
        yield f"mean negative {letters}", around(relay.mean, axis=axis[0] - 4, keepdims=True)
    yield "sum all", around(relay.sum)
    yield "std unbiased C", around(relay.std, axis=image.axes("C"), keepdims=True, unbiased=True)
    for letters in ("C", "W", "HW"):
        shape = [1 if x in letters else n for x, n in zip(image.layout, image.shape, strict=True)]

        def dropped(x: relay.Expr, letters: str = letters, shape: list[int] = shape) -> relay.Expr:
            return x * relay.reshape(relay.mean(x, image.axes(letters)), shape)

        yield f"mean {letters} dropped", dropped
    for name, letters in [("argmax", "C"), ("argmin", "H"), ("argmax", "HW"), ("argmin", "CW")]:
        function = getattr(relay, name)
        yield f"{name} {letters}", around(function, axis=image.axes(letters), keepdims=True)


def elementwise(image: Image) -> Iterator[tuple[str, Build]]:
    channels, (c,), one = image.channels, image.axes("C"), relay.const(1.0)
    for name in ("sigmoid", "tanh", "exp", "erf", "negative", "round", "sign"):
        yield name, getattr(relay, name)
    yield "clip", partial(relay.clip, a_min=0.25, a_max=1)
    yield "leaky_relu", nn.leaky_relu
    yield "log", lambda x: relay.log(relay.abs(x) + image.random(*image.shape, low=0.5))
    yield "0 / 0", lambda x: x / (x * x + image.random(*image.shape, low=0.5))
    yield "scalar", lambda x: x * relay.const(3.0) + one
    for letters in ("C", "H", "HW", "CW", "CHW"):
        shape = [n if x in letters else 1 for x, n in zip(image.layout, image.shape, strict=True)]
        yield f"add {letters}", partial(relay.add, rhs=image.random(*shape))
    for rank in (1, 2, 3):
        yield f"multiply rank {rank}", partial(relay.multiply, image.random(*image.shape[-rank:]))
    yield "bias_add", partial(nn.bias_add, bias=image.random(channels), axis=c)
    yield "bias_add H", partial(nn.bias_add, bias=image.random(4), axis=image.axes("H")[0])
    yield "prelu", partial(nn.prelu, alpha=image.random(channels), axis=c)
    yield "where", lambda x: relay.where(relay.less(x, one), x, image.random(*image.shape[1:]))
    yield "cast", lambda x: as_float(relay.cast(x * relay.const(4.0), "int32"))

    def integer_division(x: relay.Expr) -> relay.Expr:
        divisor = relay.cast(relay.abs(x) + image.random(*image.shape, low=0.5) + one, "int32")
        step = relay.cast(relay.greater(image.random(*image.shape, low=0.5), one - one), "int32")
        return as_float(relay.const(100) / (divisor * step))

    yield "integer divide", integer_division
    yield "zeros_like", lambda x: x + relay.zeros_like(x) + relay.ones_like(x)
    yield "full_like", lambda x: x * relay.full_like(x, relay.const(2.0))
    yield "cast_like", lambda x: relay.cast_like(relay.greater(x, one), x)
    yield "broadcast_to_like", lambda x: relay.broadcast_to_like(relay.max(x, c, True), x)
    yield (
        "broadcast_to",
        lambda x: relay.broadcast_to(relay.max(x, image.axes("H"), True), image.shape),
    )
    yield "dropout", lambda x: nn.dropout(x, 0.5)


def norms(image: Image) -> Iterator[tuple[str, Build]]:
    for letter in "CW":
        (axis,) = image.axes(letter)
        gamma, beta, mean, variance = (image.random(image.shape[axis], low=0.1) for _ in range(4))
        both = {"gamma": gamma, "beta": beta, "axis": axis}
        batch_norm = partial(nn.batch_norm, moving_mean=mean, moving_var=variance, **both)
        yield f"softmax {letter}", partial(nn.softmax, axis=axis)
        yield f"log_softmax {letter}", partial(nn.log_softmax, axis=axis - 4)
        yield f"batch_norm {letter}", first_result(batch_norm)
        yield f"layer_norm {letter}", partial(nn.layer_norm, **both)
        yield f"instance_norm {letter}", partial(nn.instance_norm, **both)
        yield f"group_norm {letter}", partial(nn.group_norm, num_groups=2, **both)
        yield f"l2_normalize {letter}", partial(nn.l2_normalize, eps=1e-3, axis=[axis])
    yield "lrn", partial(nn.lrn, axis=image.axes("C")[0], alpha=0.5)


def first_result(build: Build) -> Build:
    return lambda x: build(x)[0]


def indexing(image: Image) -> Iterator[tuple[str, Build]]:
    def swap(x: relay.Expr, cuts: Any, axis: int) -> relay.Expr:
        return relay.concatenate(list(relay.split(x, cuts, axis))[::-1], axis)

    def cut(letter: str, begin: int, end: int, step: int = 1) -> Build:
        axes = image.axes(letter)
        return partial(relay.strided_slice, begin=[begin], end=[end], strides=[step], axes=axes)

    def pad(value: float = 0, mode: str = "constant", **widths: tuple[int, int]) -> Build:
        width = image.ordered((0, 0), **widths)
        return lambda x: nn.pad(relay.sigmoid(x), width, value, mode)

    for letter in "CH":
        (axis,) = image.axes(letter)
        yield f"split {letter}", partial(swap, cuts=2, axis=axis)
        yield f"split {letter} at 3", partial(swap, cuts=[3], axis=axis)
        yield (
            f"concatenate {letter}",
            partial(lambda x, a: relay.concatenate([x, x * x], a), a=axis),
        )
        yield f"tile {letter}", partial(relay.tile, reps=image.ordered(1, **{letter: 2}))
        yield f"repeat {letter}", partial(relay.repeat, repeats=2, axis=axis)
        yield f"take {letter}", partial(relay.take, indices=constant([2, 0, 1], "int32"), axis=axis)
        yield f"reverse {letter}", partial(relay.reverse, axis=axis)
        yield f"cumsum {letter}", partial(relay.cumsum, axis=axis)
        yield f"sort {letter}", partial(relay.sort, axis=axis)
        yield f"topk {letter}", first_result(partial(relay.topk, k=2, axis=axis))
    (c,), (w,) = image.axes("C"), image.axes("W")
    yield "argsort W", lambda x: as_float(relay.argsort(x, w))
    yield (
        "concatenate constant",
        lambda x: relay.concatenate([image.random(*image.ordered(N=1, C=16, H=4, W=6)), x], c),
    )
    yield "take one", lambda x: relay.expand_dims(relay.take(x, relay.const(1), w), w)
    yield "slice C 16:", cut("C", 16, 99)
    yield "slice C :13", cut("C", 0, 13)
    yield "slice C 3:", cut("C", 3, -1)
    yield "slice C ::2", cut("C", 0, 99, 2)
    yield "slice H", cut("H", 1, 3)
    yield "slice W backwards", cut("W", -1, -99, -2)
    yield (
        "slice sizes",
        partial(
            relay.strided_slice,
            begin=image.ordered(0, H=1),
            end=image.ordered(-1, H=2),
            slice_mode="size",
        ),
    )
    yield "slice_like", lambda x: relay.slice_like(x, cut("W", 1, 4)(x))
    yield "pad HW", pad(H=(1, 2), W=(0, 1))
    yield "pad HW with 2", pad(2, H=(1, 1))
    yield "pad C after", pad(1.5, C=(0, 5))
    yield "pad C around", pad(C=(16, 16))
    yield "pad C before", pad(C=(3, 0))
    yield "pad reflect", pad(mode="reflect", W=(2, 1))
    yield "pad edge", pad(mode="edge", H=(1, 1))
    yield "mirror_pad", partial(nn.mirror_pad, pad_width=image.ordered((0, 0), H=(1, 2)))


def views(image: Image) -> Iterator[tuple[str, Build]]:
    (c,), (h,), (w,) = (image.axes(letter) for letter in "CHW")
    half = image.channels // 2

    def shuffle(x: relay.Expr) -> relay.Expr:
        order = list(range(5))
        order[c : c + 2] = c + 1, c
        groups = relay.reshape(x, [*image.shape[:c], 2, half, *image.shape[c + 1 :]])
        return relay.reshape(relay.transpose(groups, order), image.shape)

    yield "reshape HW", partial(relay.reshape, newshape=image.ordered(N=1, C=-1, H=8, W=3))
    yield "reshape C", partial(relay.reshape, newshape=image.ordered(N=1, C=half, H=8, W=6))
    yield "flatten and back", lambda x: relay.reshape_like(nn.relu(nn.batch_flatten(x)), x)
    yield "squeeze", lambda x: relay.expand_dims(relay.tanh(relay.squeeze(x, [0])), 0)
    yield "expand_dims", lambda x: relay.squeeze(relay.tanh(relay.expand_dims(x, 2)), [2])
    yield "transpose HW", partial(relay.transpose, axes=image.ordered(N=0, C=c, H=w, W=h))
    yield "transpose and back", lambda x: relay.transpose(relay.tanh(relay.transpose(x)))
    yield "shuffle", shuffle
    for mode in ("DCR", "CRD"):
        yield (
            f"depth_to_space {mode}",
            partial(nn.depth_to_space, block_size=2, layout=image.layout, mode=mode),
        )
    yield "space_to_depth", partial(nn.space_to_depth, block_size=2, layout=image.layout)


def spatial(image: Image) -> Iterator[tuple[str, Build]]:
    layout = image.layout
    for pool in (nn.max_pool2d, nn.avg_pool2d):
        yield pool.__name__, partial(pool, pool_size=2, strides=2, layout=layout)
        yield (
            f"{pool.__name__} padded",
            partial(pool, pool_size=3, strides=2, padding=1, ceil_mode=True, layout=layout),
        )
    for pool in (nn.global_max_pool2d, nn.global_avg_pool2d):
        yield pool.__name__, partial(pool, layout=layout)
    for pool in (nn.adaptive_max_pool2d, nn.adaptive_avg_pool2d):
        yield pool.__name__, partial(pool, output_size=(2, 4), layout=layout)
    for method in ("nearest_neighbor", "linear", "cubic"):
        yield (
            f"resize {method}",
            partial(relay.image.resize2d, size=(7, 9), layout=layout, method=method),
        )
    for method in ("nearest_neighbor", "bilinear"):
        yield (
            f"upsampling {method}",
            partial(nn.upsampling, scale_h=2, scale_w=2, layout=layout, method=method),
        )


def quantized(image: Image) -> Iterator[tuple[str, Build]]:
    (c,), (h,) = image.axes("C"), image.axes("H")
    fine, coarse = (relay.const(0.0625), relay.const(3)), (relay.const(0.1), relay.const(-5))
    scales = constant(image.rng.uniform(0.03, 0.1, image.channels), "float32")
    zeros = constant(image.rng.integers(-9, 9, image.channels), "int32")

    def between(function: Build) -> Build:
        return lambda x: qnn.dequantize(function(qnn.quantize(x, *fine)), *coarse)

    def join(q: relay.Expr, axis: int) -> relay.Expr:
        return qnn.concatenate([q, q], *zip(fine, coarse, strict=True), *coarse, axis)

    yield "quantize", between(lambda q: q)
    yield (
        "quantize per channel",
        lambda x: qnn.dequantize(qnn.quantize(x, scales, zeros, c), scales, zeros, c),
    )
    yield "requantize", between(lambda q: qnn.requantize(q, *fine, *coarse))
    yield "requantize per channel", between(lambda q: qnn.requantize(q, scales, zeros, *coarse, c))
    for function in (qnn.add, qnn.subtract, qnn.mul):
        yield (
            f"qnn.{function.__name__}",
            between(
                partial(lambda q, f: f(q, relay.max(q, h, True), *fine, *fine, *coarse), f=function)
            ),
        )
    yield "qnn.concatenate C", between(partial(join, axis=c))
    yield "qnn.concatenate H", between(partial(join, axis=h))
    yield "qnn.sigmoid", between(lambda q: qnn.sigmoid(q, *fine, *coarse))
    yield (
        "qnn.avg_pool2d",
        between(
            lambda q: qnn.avg_pool2d(
                q, *fine, *coarse, (2, 2), (2, 2), (0, 0), (1, 1), layout=image.layout
            )
        ),
    )


FAMILIES = (reductions, elementwise, norms, indexing, views, spatial, quantized)
