"""The operators of ONNX Runtime's own domain that its optimiser and quantizer commonly write."""

from dataclasses import replace

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.quantization import dequantize, quantize
from tvm_ext.frontend.from_onnx.node import CONVERTERS, Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
)
from tvm_ext.support.errors import Unsupported

_ON_ONE_OPERAND: dict[str, dict[str, float]] = {  # with the defaults of their attributes
    "AveragePool": {},
    "GlobalAveragePool": {},
    "LeakyRelu": {"alpha": 0.01},
    "Sigmoid": {},
    "Softmax": {"axis": -1},
}


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return arrays.gelu(x + bias if bias else x, approximate=node.op == "FastGelu")


@converts("com.microsoft.QuickGelu")
def quick_gelu(node: Node, x: Tensor) -> Tensor:
    return x * elementwise("sigmoid", x * node.get("alpha", 1.702))


@converts(*(f"com.microsoft.QLinear{op}" for op in _ON_ONE_OPERAND))
def qlinear_unary(node: Node, x: Tensor, *parameters: Tensor) -> Tensor:
    if node.get("channels_last"):
        raise Unsupported("channels_last=1 is not supported")
    x_scale, x_zero, scale, *zero = parameters
    op = node.op.removeprefix("QLinear")
    plain = replace(
        node, op=op, version=node.get("opset", 13), attrs=_ON_ONE_OPERAND[op] | node.attrs
    )
    real = CONVERTERS[op].convert(plain, dequantize(x, x_scale, x_zero))
    return quantize(real, scale, zero[0] if zero else None, x.dtype)


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(node: Node, *operands: Tensor) -> Tensor:
    a, b = _reals(operands[:6])
    scale, *zero = operands[6:]
    real = a + b if node.op == "QLinearAdd" else a * b
    return quantize(real, scale, zero[0] if zero else None, operands[0].dtype)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, scale: Tensor, zero: Tensor, *operands: Tensor) -> Tensor:
    parts = _reals(operands)
    return quantize(arrays.concatenate(parts, node["axis"]), scale, zero, zero.dtype)


@converts("com.microsoft.QGemm")
def quantized_gemm(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *rest = operands
    bias, scale, zero = (*rest, None, None, None)[:3]
    a, b = (x.transpose(1, 0) if node.get(f"trans{n}") else x for x, n in ((a, "A"), (b, "B")))
    sums = CONVERTERS["MatMulInteger"].convert(node, a, b, a_zero, b_zero)
    real = (sums + bias if bias else sums).astype("float32") * (a_scale * b_scale)
    real *= node.get("alpha", 1.0)
    return quantize(real, scale, zero, zero.dtype) if scale and zero else real


def _reals(operands: tuple[Tensor, ...]) -> list[Tensor]:
    """Each operand is followed by its scale and its zero point."""
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return [dequantize(x, scale, zero) for x, scale, zero in triples]
