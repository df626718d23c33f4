"""The real Fourier transform. A complex number is held as the 64 bits of its two floats."""

import numpy as np

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_tflite.converters.bits import bitcast
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import COMPLEX, converts
from tvm_ext.ir.builder import Tensor, elementwise, supported


def _parts(x: Tensor) -> list[Tensor]:
    return [bitcast(half.astype("uint32"), "float32") for half in (x, x >> 32)]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    low, high = (bitcast(part, "uint32").astype("uint64") for part in (real, imaginary))
    return low + high * 2**32


@converts(COMPLEX, "RFFT2D")
def transform(op: Operator, x: Tensor, lengths: Tensor) -> Tensor:
    """As products with its matrices: along the rows, and then along the columns."""
    height, width = lengths.ints()
    x = x.sliced({x.axis(-2): slice(height), x.axis(-1): slice(width)})
    real, imaginary = (arrays.dense(x, m) for m in _waves(width // 2 + 1, x.shape[-1], width))
    if height == 1:
        return _joined(real, imaginary)
    cosines, sines = _waves(height, x.shape[-2], height)
    a, b = real.moveaxis(-2, -1), imaginary.moveaxis(-2, -1)
    real = arrays.dense(a, cosines) - arrays.dense(b, sines)
    return _joined(real, arrays.dense(a, sines) + arrays.dense(b, cosines)).moveaxis(-1, -2)


def _waves(bins: int, samples: int, period: int) -> tuple[Tensor, Tensor]:
    limits.check_shape([bins, samples, 2], elements=limits.MADE_ELEMENTS)
    waves = np.exp(-2j * np.pi * (np.outer(np.arange(bins), np.arange(samples)) % period) / period)
    return Tensor.of(waves.real, "float32"), Tensor.of(waves.imag, "float32")


@converts(COMPLEX, "REAL", "IMAG")
def part(op: Operator, x: Tensor) -> Tensor:
    return _parts(x)[op.name == "IMAG"]


@converts(COMPLEX, "COMPLEX_ABS")
def magnitude(op: Operator, x: Tensor) -> Tensor:
    a, b = (half.astype("float64") for half in _parts(x))  # where the squares cannot overflow
    return elementwise("sqrt", a * a + b * b).astype("float32")


@converts(COMPLEX, "MUL")
def multiply(op: Operator, x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return _joined(a * c - b * d, a * d + b * c)


@converts(COMPLEX, "CAST")
def cast(op: Operator, x: Tensor) -> Tensor:
    source, result = op.operand(0).dtype, op.outputs[0].dtype
    if source != "complex64":
        return _joined(real := x.astype("float32"), real.like(0))
    return x if result == source else _parts(x)[0].astype(supported(result))
