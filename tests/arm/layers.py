"""Random quantized layers, each with the values that NumPy gives for LiteRT's arithmetic."""

import functools
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relay

from tests.kernels.graphs import Maker
from tvm_ext.ir.graph import constant
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.support.fixed_point import high_product, split_multiplier


@dataclass
class Quantized:
    expr: relay.Expr
    values: np.ndarray
    zero: int = 0


class Layers(Maker):
    def __init__(self, seed):
        super().__init__(seed)
        self.inputs, self.results = {}, []

    def image(self, *shape, dtype="int8"):
        x, limits = self.input(*shape, dtype=dtype), np.iinfo(dtype)
        values = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        self.inputs[x.name_hint] = values
        return Quantized(x, values, self.zero_point(dtype))

    def zero_point(self, dtype):
        return int(np.iinfo(dtype).min + self.choose(0, 0, 128, 255, 37, 201))

    def convolve(
        self, x, outputs=None, size=(1, 1), *, strides=(1, 1), dilation=(1, 1),
        padding=(0, 0, 0, 0), weights=(-128, 127),
    ):  # fmt: skip
        """Without `outputs`, depthwise."""
        channels = x.values.shape[1]
        shape = (outputs, channels, *size) if outputs else (channels, 1, *size)
        weight = self.rng.integers(*weights, shape, endpoint=True)
        wide = relay.cast(x.expr, "int16") - constant(x.zero, "int16")
        expr = relay.nn.conv2d(
            wide, constant(weight, "int16"), strides, padding, dilation,
            groups=1 if outputs else channels, channels=shape[0], kernel_size=size,
            out_dtype="int32",
        )  # fmt: skip
        sides = [(0, 0), (0, 0), padding[::2], padding[1::2]]
        padded = np.pad(x.values.astype("int64") - x.zero, sides)
        spans = [(taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True)]
        windows = np.lib.stride_tricks.sliding_window_view(padded, spans, axis=(2, 3))
        windows = windows[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]
        formula = "nchwij,ocij->nohw" if outputs else "nchwij,coij->nchw"
        return Quantized(expr, np.einsum(formula, windows, weight))

    def dense(self, x, units):
        weight = self.rng.integers(-128, 128, (units, x.values.shape[1]))
        wide = relay.cast(x.expr, "int16") - constant(x.zero, "int16")
        expr = relay.nn.dense(wide, constant(weight, "int16"), out_dtype="int32")
        return Quantized(expr, (x.values.astype("int64") - x.zero) @ weight.T)

    def requantize(self, sums, dtype="int8", *, scales=None, relu=False):
        """By default the scales spread each channel's results over the range, and a bit beyond."""
        axes = tuple(axis for axis in range(sums.values.ndim) if axis != 1)
        reach = np.abs(sums.values).max(axis=axes) + 1
        bias = self.rng.integers(-reach, reach) // 4
        scales = self.rng.uniform(60, 200, len(bias)) / reach if scales is None else scales
        scales, zero = np.float32(scales), self.zero_point(dtype)
        expr = relay.qnn.op.requantize(
            relay.nn.bias_add(sums.expr, constant(bias, "int32")),
            constant(scales, "float32"), constant(0, "int32"),
            constant(1, "float32"), constant(zero, "int32"), axis=1, out_dtype=dtype,
        )  # fmt: skip
        by_channel = (-1, *[1] * (len(axes) - 1))
        biased = sums.values + bias.reshape(by_channel)
        values = litert_product(biased, scales.reshape(by_channel)) + zero
        limits = np.iinfo(dtype)
        low, high = (zero, min(zero + 99, limits.max)) if relu else (limits.min, limits.max)
        expr = relay.clip(expr, low, high) if relu else expr
        return Quantized(expr, values.clip(low, high).astype(dtype), zero)

    def keep(self, *results):
        self.results += results

    @functools.cached_property
    def mod(self):
        body = relay.Tuple([result.expr for result in self.results])
        function = relay.Function(relay.analysis.free_vars(body), body)
        return tvm.IRModule.from_expr(with_arithmetic(function, Arithmetic.LITERT))

    @property
    def expected(self):
        narrow = [result.values for result in self.results]
        return [values.astype("int32") if values.itemsize == 8 else values for values in narrow]


def litert_product(x, scales):
    mantissa, exponent = split_multiplier(scales)
    high, amount = high_product(x << np.maximum(exponent, 0), mantissa), np.maximum(-exponent, 0)
    return np.sign(high) * (np.abs(high) + (1 << amount >> 1) >> amount)


@functools.cache
def products(seed=0):
    """Odd counts of pixels, steps and channels; strides; and weights of nine bits."""
    make = Layers(seed)
    first = make.convolve(make.image(1, 3, 9, 15), 20, (3, 3), strides=(2, 2), padding=(0, 0, 1, 1))
    y = make.requantize(first, relu=True)
    z = make.requantize(make.convolve(y, 44), "uint8")
    make.keep(
        make.requantize(make.convolve(z, 10, (2, 3), strides=(1, 2), padding=(1, 2, 0, 1))),
        make.convolve(z, 96, weights=(-100, 155)),
        make.requantize(make.dense(make.image(5, 37), 21)),
        make.requantize(make.dense(make.image(1, 48), 12), relu=True),
    )
    return make


@functools.cache
def windows(seed=0, count=4):
    """Depthwise layers alone, down to images narrower than a register, and in a fused block."""
    make = Layers(seed)
    for _ in range(count):
        size = (make.choose(1, 2, 3), make.choose(2, 3, 3, 4, 5, 7))
        dilation = (make.choose(1, 2), make.choose(1, 1, 2, 5))
        span = (size[1] - 1) * dilation[1] + 1
        left, right = (int(make.rng.integers(0, span + 1)) for _ in range(2))
        width = max(span - left - right, 1) + make.choose(0, 1, 2, 6, 19)
        x = make.image(1, 8, 5, width, dtype=make.choose("int8", "uint8"))
        window = {"strides": (make.choose(1, 2), make.choose(1, 1, 2, 3)), "dilation": dilation}
        sums = make.convolve(
            x, None, size, padding=(make.choose(0, 1, 6), left, 1, right), **window
        )
        make.keep(make.requantize(sums, relu=make.choose(False, True)))
    y = make.requantize(make.convolve(make.image(1, 8, 5, 11), 12), relu=True)
    make.keep(make.requantize(make.convolve(y, None, (3, 3), padding=(1, 1, 1, 1)), relu=True))
    return make


@functools.cache
def roundings(seed=0):
    """Scales whose products fall on halves, exceed one, or need a shift of more than 20."""
    make = Layers(seed)
    for scales in (
        2.0 ** -np.arange(1, 9) * 1.5,
        [0.5, 0.75, 1, 1.5, 3, 0.25, 0.125, 40],
        2.0 ** -np.array([1, 2, 3, 22, 25, 30, 31, 40]),
        [0.375, 0.25, 0.125, 0.5, 0.75, 0.0625],
    ):
        x = make.image(1, 1, 3, 43)
        sums = make.convolve(x, len(scales), weights=(-3, 3))
        make.keep(make.requantize(sums, make.choose("int8", "uint8"), scales=scales))
        make.keep(make.requantize(sums, "int16", scales=scales))
    return make
