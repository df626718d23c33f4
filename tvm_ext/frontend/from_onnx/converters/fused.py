"""What ONNX Runtime's optimisers fuse, spelled in the operators that our kernels fuse again."""

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.activations import activated, activation
from tvm_ext.frontend.from_onnx.converters.normalization import layer_norm
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, emit

_BERT_EPSILON = 1e-12


@converts("com.microsoft.FusedConv")
def fused_conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    y = node.convert_as("Conv", x, weight, bias)
    y = y + addend if addend else y
    name, parameters = node.get("activation"), node.get("activation_params", [])
    return activation(name)(node, parameters, y) if name else y


@converts("com.microsoft.FusedGemm")
def fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    y, name = node.convert_as("Gemm", a, b, c), node.get("activation")
    alpha, beta, gamma = map(node.get, ("activation_alpha", "activation_beta", "activation_gamma"))
    return activated(node, name, [alpha, gamma if name == "Selu" else beta], y) if name else y


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def side(x: Tensor, has_rows_first: int, is_transposed: int) -> Tensor:
        x = x.moveaxis(0, -2) if has_rows_first else x
        return x.moveaxis(-1, -2) if is_transposed and x.rank > 1 else x

    product = arrays.matmul(
        side(a, node.get("transBatchA"), node.get("transA")),
        side(b, node.get("transBatchB"), node.get("transB")),
    )
    return product if (alpha := node.get("alpha", 1)) == 1 else product * alpha


@converts("com.microsoft.SkipLayerNormalization", statistics=(1, 2))
def skip_layer_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    total, epsilon = _skipped(x, skip, bias), node.get("epsilon", _BERT_EPSILON)
    y, mean, factor = layer_norm(total, gamma, beta, epsilon), None, None
    if node.wants(1) or node.wants(2):
        _, mean, factor = node.convert_as("LayerNormalization", total, gamma, beta, epsilon=epsilon)
    return y, mean, factor, total


@converts("com.microsoft.SkipSimplifiedLayerNormalization", statistics=(1, 2))
def skip_rms_normalization(
    node: Node, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    total, epsilon = _skipped(x, skip, bias), node.get("epsilon", _BERT_EPSILON)
    y, factor = node.convert_as("RMSNormalization", total, gamma, epsilon=epsilon)
    return y, arrays.broadcast(y.like(0), factor.shape) if node.wants(1) else factor, factor, total


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return (x + bias if bias else x) + skip


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The normalised embeddings, the number of tokens in each row, and the embeddings' sum."""
    batch, length = ids.shape
    total = arrays.take(words, ids, 0)
    if position_ids:
        total += arrays.take(positions, position_ids, 0)
    else:
        total += positions.sliced({0: slice(length)})
    if segment_ids and segments:
        total += arrays.take(segments, segment_ids, 0)
    if mask:
        counts = emit(relay.sum, mask.equals(1).astype("int32"), 1)
    else:
        counts = arrays.broadcast(Tensor.of(0, "int32"), [batch])
    return layer_norm(total, gamma, beta, node.get("epsilon", _BERT_EPSILON)), counts, total
