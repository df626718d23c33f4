"""The layers of ONNX Runtime's state-space models, which carry a state of a fixed size."""

import math

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.convolutions import convolve, stated_window, with_bias
from tvm_ext.frontend.from_onnx.converters.attention import split_heads
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.support.errors import Error


def _sigmoid(x: Tensor) -> Tensor:
    return elementwise("sigmoid", x)


def _silu(x: Tensor) -> Tensor:
    return x * _sigmoid(x)


@converts("com.microsoft.LinearAttention")
def linear_attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Token by token. The state is (batch, head, depth of a key, depth of a value)."""
    node.require(state_window=0)
    rules = {"linear": (0, 0), "gated": (1, 0), "delta": (0, 1), "gated_delta": (1, 1)}
    decays, corrects = node.choice("update_rule", rules, "gated_delta")
    if (decays and not decay) or (corrects and not beta):
        raise Error("its update rule lacks an input")
    batch, heads = query.shape[0], node["kv_num_heads"]
    query, value = split_heads(query, node["q_num_heads"]), split_heads(value, heads)
    depth = query.shape[3]
    key = _for_each(heads, split_heads(key, key.shape[2] // depth))
    query = _for_each(heads, query) if query.shape[1] < heads else query
    state = state or arrays.broadcast(key.like(0), (batch, heads, depth, value.shape[3]))
    outputs = []
    for token, (q, k, v) in enumerate(
        zip(*(arrays.unstack(x, 2) for x in (query, key, value)), strict=True)
    ):
        now = {1: slice(token, token + 1)}
        k, v = arrays.unsqueeze(k, [3]), arrays.unsqueeze(v, [2])
        if decays and decay:
            state *= elementwise("exp", decay.sliced(now)).reshape(batch, heads, -1, 1)
        if corrects and beta:
            known = emit(relay.sum, state * k, 2, keepdims=True)
            v = (v - known) * beta.sliced(now).reshape(batch, -1, 1, 1)
        state += k * v
        outputs.append(arrays.matmul(q.reshape(batch, heads, -1, depth), state).reshape(batch, -1))
    return arrays.stack(outputs, 1) * (node.get("scale") or 1 / math.sqrt(depth)), state


def _for_each(heads: int, x: Tensor) -> Tensor:
    """With each head repeated for the neighbours that share it."""
    return x if x.shape[1] == heads else emit(relay.repeat, x, heads // x.shape[1], 1)


@converts("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    node: Node, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, ...]:
    decay = node.convert_as("Softplus", a + bias) * scale
    return (decay, _sigmoid(b)) if b else (decay,)


@converts("com.microsoft.CausalConvWithState")
def causal_conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, past: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    node.require(ndim=1, state_window=0, state_length=0, state_update_capacity=0)
    node.require(state_channels_last=-1, input_channels=0, input_channel_offset=0)
    finish = {"none": lambda y: y, "silu": _silu, "swish": _silu}
    dilation, channels = node.get("dilation", 1), weight.shape[0]
    kept, stated = (weight.shape[2] - 1) * dilation, x.shape
    if channels_last := node.get("channels_last"):
        x = x.reshape(*x.shape[:2], channels).moveaxis(1, 2)
        past = past and past.reshape(stated[0], kept, channels).moveaxis(1, 2)
    past = past or arrays.broadcast(x.like(0), (*x.shape[:2], kept))
    whole = arrays.concatenate([past, x], 2)
    window = stated_window(whole.shape[2:], weight.shape[2:], [1], [dilation], [0, 0])
    y = with_bias(convolve(whole, weight, window, channels), bias)
    y, present = (
        node.choice("activation", finish, "none")(y),
        whole.sliced({2: slice(x.shape[2], None)}),
    )
    if channels_last:
        y, present = (
            z.moveaxis(1, 2).reshape(stated[0], z.shape[2], *stated[2:]) for z in (y, present)
        )
    return y, present


@converts("com.microsoft.GatedRMSNorm")
def gated_rms_norm(node: Node, x: Tensor, scale: Tensor, gate: Tensor) -> Tensor:
    heads = x.reshape(*x.shape[:-1], -1, scale.size)
    y, _ = node.convert_as("RMSNormalization", heads, scale)
    opening = node.choice(
        "activation", {"silu": _silu, "swish": _silu, "sigmoid": _sigmoid}, "silu"
    )
    return y.reshape(*x.shape) * opening(gate)


@converts("com.microsoft.GatedAdd")
def gated_add(node: Node, x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + y * gate


@converts("com.microsoft.ScaledSiLU")
def scaled_silu(node: Node, x: Tensor, scale: Tensor | None = None) -> Tensor:
    alpha = node.get("alpha", 1)
    return _silu(x * (scale.reshape() if scale else alpha))
