"""Widening float16 on a CPU that has no instruction for it, and would make a call for each lane."""

from tvm import tir

from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    element_type,
    lanes_of,
    literal,
    reinterpret,
    vector_type,
)

_EXPONENT, _WIDE_EXPONENT = 0x1F << 23, 0xFF << 23
_SIGN_AND_FIELDS = -(1 << 31) | (1 << 28) - 1


def widening_by_bits(function: tir.PrimFunc) -> tir.PrimFunc:
    """cast(half, "float32") -> a shift, a mask and a product. Bit-exact."""

    def rewrite(cast: tir.Cast) -> Value | None:
        is_widening = (element_type(cast.value), element_type(cast)) == ("float16", "float32")
        return _widened(cast.value) if is_widening else None

    body = tir.stmt_functor.ir_transform(function.body, None, rewrite, ["tir.Cast"])
    return function.with_body(body)


def _widened(half: Value) -> Value:
    lanes = lanes_of(half)

    def whole(number: int) -> Value:
        return literal(number, "int32", lanes)

    bits = convert(reinterpret(half, vector_type("int16", lanes)), "int32") << whole(13)
    is_special = (bits & whole(_EXPONENT)).equal(whole(_EXPONENT))  # infinite, or NaN
    bits = bits & whole(_SIGN_AND_FIELDS) | tir.Select(is_special, whole(_WIDE_EXPONENT), whole(0))
    # The exponents' biases differ by 112. The product also normalises the smallest halves.
    return reinterpret(bits, vector_type("float32", lanes)) * literal(2.0**112, "float32", lanes)
