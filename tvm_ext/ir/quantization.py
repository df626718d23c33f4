"""The mark that says whose arithmetic a function's qnn operators have."""

import enum

from tvm import relay

BYTE_DTYPES = ("int8", "uint8")
_ATTRIBUTE = "qnn_arithmetic"


class Arithmetic(enum.Enum):
    TVM = "tvm"  # that of a function without the mark
    LITERT = "litert"  # the bits of LiteRT's reference kernels
    ONNX = "onnx"  # scales are applied in float32, and halves round to even


def with_arithmetic(function: relay.Function, arithmetic: Arithmetic) -> relay.Function:
    return function.with_attr(_ATTRIBUTE, arithmetic.value)


def arithmetic_of(function: relay.Function) -> Arithmetic:
    marked = function.attrs is not None and _ATTRIBUTE in function.attrs
    return Arithmetic(str(function.attrs[_ATTRIBUTE])) if marked else Arithmetic.TVM
