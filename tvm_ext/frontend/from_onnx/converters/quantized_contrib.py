"""ONNX Runtime's own operators on 8-bit data, whose grids are fixed or found at run time."""

from collections.abc import Callable

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.attention import attend_packed
from tvm_ext.frontend.from_onnx.converters.fused import embed_layer_normalization
from tvm_ext.frontend.from_onnx.converters.quantization import (
    dequantize,
    integer_matmul,
    is_exact_in_float,
    is_qdq_layer,
    qlinear_conv,
    quantize,
    quantize_dynamically,
)
from tvm_ext.frontend.from_onnx.converters.recurrent import unrolled
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, emit, where

_ON_ONE_OPERAND = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")


def _channels_first(is_last: bool, x: Tensor, layer: Callable[[Tensor], Tensor]) -> Tensor:
    return layer(x.moveaxis(-1, 1)).moveaxis(1, -1) if is_last else layer(x)


def _between_grids(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    return quantize(function(dequantize(x, x_scale, x_zero)), scale, zero, x.dtype)


@converts(*(f"com.microsoft.QLinear{op}" for op in _ON_ONE_OPERAND))
def qlinear_unary(node: Node, x: Tensor, *grids: Tensor) -> Tensor:
    def function(real: Tensor) -> Tensor:
        return node.convert_as(node.op.removeprefix("QLinear"), real)

    return _channels_first(
        node.get("channels_last"), x, lambda x: _between_grids(function, x, *grids)
    )


@converts("com.microsoft.QLinearSoftmax")
def qlinear_softmax(node: Node, x: Tensor, *grids: Tensor) -> Tensor:
    axis = x.axis(node.get("axis", -1))
    rows = x if node.get("opset", 13) >= 13 else x.reshape(*x.shape[:axis], -1)
    levels = _between_grids(lambda real: emit(relay.nn.softmax, real, axis), rows, *grids)
    return levels.reshape(*x.shape)


@converts("com.microsoft.QLinearReduceMean")
def qlinear_mean(node: Node, x: Tensor, *grids: Tensor) -> Tensor:
    axes, keeps = sorted(map(x.axis, node["axes"])), bool(node["keepdims"])
    return _between_grids(lambda real: emit(relay.mean, real, axes, keeps), x, *grids)


@converts("com.microsoft.QLinearConv")
def qlinear_conv_in_any_order(node: Node, x: Tensor, *operands: Tensor) -> Tensor:
    return _channels_first(node.get("channels_last"), x, lambda x: qlinear_conv(node, x, *operands))


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(node: Node, x: Tensor) -> Tensor:
    return _channels_first(True, x, lambda x: node.convert_as("MaxPool", x))


@converts("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def qlinear_binary(node: Node, *operands: Tensor) -> Tensor:
    a, b = _reals(operands[:6])
    scale, *zero = operands[6:]
    real = a + b if node.op == "QLinearAdd" else a * b
    return quantize(real, scale, zero[0] if zero else None, operands[0].dtype)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, scale: Tensor, zero: Tensor, *operands: Tensor) -> Tensor:
    return quantize(arrays.concatenate(_reals(operands), node["axis"]), scale, zero, zero.dtype)


@converts("com.microsoft.QLinearWhere")
def qlinear_where(node: Node, condition: Tensor, *operands: Tensor) -> Tensor:
    scale, zero = operands[6:]
    return quantize(where(condition, *_reals(operands[:6])), scale, zero, zero.dtype)


def _reals(operands: tuple[Tensor, ...]) -> list[Tensor]:
    """Each operand is followed by its scale and its zero point."""
    triples = zip(operands[::3], operands[1::3], operands[2::3], strict=True)
    return [dequantize(x, scale, zero) for x, scale, zero in triples]


@converts("com.microsoft.QGemm")
def quantized_gemm(node: Node, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, *rest = operands
    bias, scale, zero = (*rest, None, None, None)[:3]
    a, b = (x.transpose(1, 0) if node.get(f"trans{n}") else x for x, n in ((a, "A"), (b, "B")))
    gain, alpha, weight = a_scale * b_scale, node.get("alpha", 1.0), b.transpose(1, 0)
    is_layer = alpha == 1 and scale and is_qdq_layer(a, a_scale, weight, a_zero, *operands[4:])
    if is_layer and is_exact_in_float(bias):
        reals = dequantize(a, a_scale, a_zero), dequantize(weight, b_scale, b_zero, 0)
        real = arrays.dense(*reals, bias and bias.astype("float32") * gain)
    else:
        sums = integer_matmul(a, b, a_zero, b_zero)
        real = (sums + bias if bias else sums).astype("float32") * (gain * alpha)
    return quantize(real, scale, zero, zero.dtype) if scale and zero else real


@converts("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a_scale, b_scale = (
        scale.reshape() if scale.size == 1 else scale for scale in (a_scale, b_scale)
    )
    real = integer_matmul(a, b, a_zero, b_zero).astype("float32") * (a_scale * b_scale)
    return real + bias if bias else real


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: Node,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = quantize_dynamically(x)
    return matmul_integer_to_float(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converts("com.microsoft.QAttention")
def quantized_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, ...]:
    packed = matmul_integer_to_float(node, x, weights, x_scale, scale, x_zero, zero, bias)
    return attend_packed(node, packed, mask, past)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(node: Node, x: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    """Its weights are (direction, input, gate), with a scale for each direction or each gate."""
    matrices, others, grids = operands[:2], operands[2:7], operands[7:]

    def real(levels: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        directions, depth, gates = levels.shape
        scale, zero = (
            arrays.broadcast(p.reshape(directions, 1, -1), (directions, 1, gates))
            for p in (scale, zero)
        )
        return dequantize(levels, scale, zero, 1, depth).transpose(0, 2, 1)

    weights = map(real, matrices, grids[::2], grids[1::2])
    return unrolled(node, "LSTM", x, [*weights, *others], _on_its_grid)


def _on_its_grid(x: Tensor) -> Tensor:
    return dequantize(*quantize_dynamically(x))


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embedding(node: Node, ids: Tensor, *operands: Tensor) -> tuple[Tensor, ...]:
    segment_ids, levels, mask, grids = operands[0], operands[1:6], operands[6], operands[7:]
    triples = zip(levels, grids[:5], grids[5:], strict=True)
    reals = (x and dequantize(x, scale, zero) for x, scale, zero in triples)
    words, positions, segments, gamma, beta = reals
    return embed_layer_normalization(
        node, ids, segment_ids, words, positions, segments, gamma, beta, mask
    )
