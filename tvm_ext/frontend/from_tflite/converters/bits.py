"""Operators on the bits of numbers."""

import numpy as np
import tflite
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import SELECTING, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit, supported
from tvm_ext.quantized.integers import raised
from tvm_ext.support.errors import Unsupported

_FARM_PRIMES = 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def bitcast(x: Tensor, dtype: str) -> Tensor:
    """A wider type takes the last axis away, and a narrower one adds one. Low parts come first."""
    old, new = (8 * np.dtype(name).itemsize for name in (x.dtype, dtype))
    if old == new and x.array is not None:
        return Tensor.of(x.array.view(dtype))
    if old == new:
        return x if x.dtype == dtype else emit(relay.reinterpret, x, dtype)
    x, wide = bitcast(x, f"uint{old}"), f"uint{max(old, new)}"
    places = Tensor.of(np.arange(0, max(old, new), min(old, new)), wide)
    if old > new:
        return bitcast((arrays.unsqueeze(x, [-1]) >> places).astype(f"uint{new}"), dtype)
    return bitcast(emit(relay.sum, raised(x.astype(wide), places), x.axis(-1)), dtype)


@converts(SELECTING, "BITCAST")
def reinterpret(op: Operator, x: Tensor) -> Tensor:
    return bitcast(x, supported(op.outputs[0].held_as))


@converts(SELECTING, "RIGHT_SHIFT", "STABLEHLO_SHIFT_LEFT")
def shift(op: Operator, x: Tensor, amount: Tensor) -> Tensor:
    within = amount.clip(0, (bits := np.iinfo(x.dtype).bits) - 1)
    if op.name == "RIGHT_SHIFT":
        return x >> within
    shifted = raised(x.astype(f"uint{bits}"), within.astype(f"uint{bits}")).astype(x.dtype)
    return shifted * within.equals(amount).astype(x.dtype)


@converts(SELECTING, "LSH_PROJECTION")
def project(op: Operator, seeds: Tensor, x: Tensor, weights: Tensor | None = None) -> Tensor:
    """Each seed gives a bit: the sign of the weighted sum of the fingerprints of the rows."""
    rows = x.reshape(x.shape[0], -1)
    if np.dtype(x.dtype).itemsize != 4 or rows.shape[1] > 7:
        raise Unsupported("only rows of up to seven 32-bit values are supported")
    words = [arrays.unsqueeze(seeds, [-1]), *arrays.unstack(rows, 1)]
    hashes = _fingerprint([bitcast(word, "uint32").astype("uint64") for word in words])
    terms = hashes.astype("int64").astype("float64")
    terms = terms * weights.astype("float64") if weights else terms
    bits = (emit(relay.sum, terms, 2) > 0).astype("int32")
    if op.option("Type") == tflite.LSHProjectionType.DENSE:
        return bits.reshape(-1)
    functions, width = seeds.shape
    numbers = emit(relay.sum, raised(bits, bits.like(np.arange(width)[::-1])), 1)
    return numbers + (arrays.arange(functions) << width)


def _fingerprint(words: list[Tensor]) -> Tensor:
    """FarmHash's 64-bit fingerprint of two to eight 32-bit words, each held as uint64."""
    k1, k2 = _FARM_PRIMES
    factor = k2 + 8 * len(words)

    def at(word: int) -> Tensor:
        return words[word] + words[word + 1] * 2**32

    if len(words) <= 4:
        a, b = at(0) + k2, at(-2)
        u, v = _rotated(b, 37) * factor + a, (_rotated(a, 25) + b) * factor
    else:
        a, b, c = at(0) * k1, at(2), at(-2) * factor
        u = _rotated(a + b, 43) + _rotated(c, 30) + at(-4) * k2
        v = a + _rotated(b + k2, 18) + c
    for _ in range(2):
        u = elementwise("bitwise_xor", u, v) * factor
        u = elementwise("bitwise_xor", u, u >> 47)
    return u * factor


def _rotated(x: Tensor, amount: int) -> Tensor:
    return (x >> amount) + x * 2 ** (64 - amount)
