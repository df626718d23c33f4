"""What ONNX Runtime's optimisers and model builders write, against that runtime."""

import json
from collections import Counter

import numpy as np
import pytest

import tvm_ext
from testbed.interpreter import interpret
from tests.frontend.onnx_files import assert_lines_match, write, write_lines
from tvm_ext.checking.peers import run_onnx_runtime

RANDOM = np.random.default_rng(0)


def noise(**shapes):
    return {name: RANDOM.uniform(-1, 1, shape).astype("float32") for name, shape in shapes.items()}


def test_convolutions_and_products(tmp_path):
    activations = [
        '"Relu"',
        '"Tanh"',
        '"LeakyRelu", activation_params=[0.3]',
        '"Clip", activation_params=[-0.2, 0.4]',
        '"HardSigmoid", activation_params=[0.4, 0.3]',
    ]
    lines = [
        *(f"ms.FusedConv<activation={name}>(x, w, b)" for name in activations),
        'ms.FusedConv<activation="Sigmoid", group=2, pads=[1, 1, 1, 1]>(x, w2, b, x)',
        'ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.2, transB=1, beta=0.5>(a, m, b)',
        'ms.FusedGemm<activation="Selu", activation_alpha=1.5, activation_gamma=2.0>(a, m)',
        'ms.FusedGemm<activation="Elu", activation_alpha=0.5, alpha=2.0>(a, m)',
        'ms.FusedGemm<activation="ScaledTanh", activation_alpha=0.5, activation_beta=3.0>(a, m)',
        "ms.FusedMatMul<alpha=0.5, transB=1>(x, x)",
        "ms.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)",
    ]
    weights = noise(w=(4, 4, 1, 1), w2=(4, 2, 3, 3), b=4, m=(4, 4))
    assert_lines_match(tmp_path, lines, noise(x=(2, 4, 3, 5), a=(3, 4)), **weights)


def test_normalizations(tmp_path):
    lines = [
        "LayerNormalization<epsilon=0.1>(x, g, b)",
        "3:LayerNormalization<axis=1>(x, plane)",
        "SimplifiedLayerNormalization<epsilon=0.1, axis=-1, stash_type=1>(x, g)",
        "4:ms.SkipLayerNormalization<epsilon=0.1>(x, plane, g, b, g)",
        "4:ms.SkipSimplifiedLayerNormalization(x, x, g, b)",
        "3:ms.EmbedLayerNormalization(ids, mask, table, table, table, g, b, mask)",
        '2:ms.EmbedLayerNormalization<mask_index_type=1>(ids, "", table, table, "", g, b, "", ids)',
        'ms.GatedRMSNorm<activation="sigmoid", epsilon=0.1>(x, half, x)',
    ]
    inputs = noise(x=(2, 3, 8))
    inputs |= {"ids": np.int32([[4, 0, 2], [1, 1, 3]]), "mask": np.int32([[1, 1, 0], [1, 0, 0]])}
    weights = noise(g=8, b=8, half=4, plane=(3, 8), table=(5, 8))
    assert_lines_match(tmp_path, lines, inputs, 14, **weights)


def test_a_norms_result_has_the_type_of_its_scale(tmp_path):
    lines = ["3:LayerNormalization(half, narrow)", "SimplifiedLayerNormalization(x, narrow)"]
    lines += ["LayerNormalization(half, wide)"]
    inputs = noise(x=(2, 4), wide=4)
    inputs |= {"half": np.float16(inputs["x"]), "narrow": np.float16(inputs["wide"])}
    path, _ = write_lines(tmp_path, lines, inputs, 14)
    results = interpret(tvm_ext.load(path)[0], inputs)
    for got, want in zip(results, run_onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3, strict=True)


def test_attention(tmp_path):
    lines = [
        "ms.Attention<num_heads=2>(x, w, b, flags)",
        "ms.Attention<num_heads=2, scale=0.7, mask_filter_value=-1.0>(x, w, b, ends)",
        'ms.Attention<num_heads=2>(x, w, b, spans, "", bias)',
        "ms.Attention<num_heads=2, qkv_hidden_sizes=[4, 4, 16]>(x, w, b, pairs)",
        "ms.Attention<num_heads=2, unidirectional=1>(x, w, b, flags)",
        '2:ms.Attention<num_heads=2, unidirectional=1>(x, w, b, "", past)',
        "ms.MultiHeadAttention<num_heads=2>(x, x, x, b, flags, bias)",
        "ms.MultiHeadAttention<num_heads=2, scale=0.7>(x, x, x, b, ends)",
        "ms.MultiHeadAttention<num_heads=2>(x, heads, heads, b)",
        '3:ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", "", "", heads, heads)',
    ]
    inputs = noise(x=(2, 3, 8), bias=(1, 2, 3, 3), past=(2, 2, 2, 2, 4), heads=(2, 2, 2, 4)) | {
        "flags": np.int32([[1, 1, 0], [0, 1, 1]]),
        "ends": np.int32([2, 3]),
        "spans": np.int32([2, 3, 0, 1]),
        "pairs": RANDOM.integers(0, 2, (2, 3, 3), "int32") | np.eye(3, dtype="int32"),
    }
    assert_lines_match(tmp_path, lines, inputs, **noise(w=(8, 24), b=24))


@pytest.mark.parametrize(
    ("tokens", "room", "total", "last"),
    [(3, 0, 3, [2, 2]), (1, 4, 5, [4, 2]), (2, 7, 5, [4])],
    ids=["prompt", "growing cache", "later chunk in a cache with room"],
)
def test_grouped_attention(tokens, room, total, last, tmp_path):
    op, cache = "3:ms.GroupQueryAttention<num_heads=2, kv_num_heads=1", "pk, pv, last, total"
    lines = [
        f"{op}, do_rotary=1, local_window_size=2>(q, k, v, {cache}, cos, sin)",
        f'{op}, softcap=0.5, scale=0.9>(packed, "", "", {cache}, "", "", "", "", sinks)',
    ]
    batch = len(last)
    inputs = noise(q=(batch, tokens, 32), k=(batch, tokens, 16), v=(batch, tokens, 16))
    inputs |= noise(packed=(batch, tokens, 64), pk=(batch, 1, room, 16), pv=(batch, 1, room, 16))
    for row, end in enumerate(last):
        inputs["pk"][row, :, end + 1 - tokens :] = inputs["pv"][row, :, end + 1 - tokens :] = 0
    weights = noise(cos=(8, 8), sin=(8, 8), sinks=2) | {"total": np.int32(total)}
    assert_lines_match(tmp_path, lines, inputs | {"last": np.int32(last)}, **weights)


def test_rotary_embeddings(tmp_path):
    lines = [
        "ms.RotaryEmbedding(x, each, cos, sin)",
        "ms.RotaryEmbedding<interleaved=1>(heads, first, cos, sin)",
        "ms.RotaryEmbedding<num_heads=1, rotary_embedding_dim=12>(x, each, cos, sin)",
        "ms.MRotaryEmbedding<mrope_section=[3, 2, 1]>(heads, streams, cos, sin)",
        "ms.MRotaryEmbedding<mrope_section=[3, 2, 1], mrope_layout=1>(heads, streams, cos, sin)",
    ]
    positions = {"each": (2, 3), "first": 1, "streams": (3, 2, 3)}
    inputs = {name: RANDOM.integers(1, 5, shape) for name, shape in positions.items()}
    inputs |= noise(x=(2, 3, 24), heads=(2, 2, 3, 12))
    assert_lines_match(tmp_path, lines, inputs, **noise(cos=(8, 6), sin=(8, 6)))


def test_state_space_layers(tmp_path):
    op = "2:ms.LinearAttention<kv_num_heads=2"
    lines = [
        f"{op}, q_num_heads=4>(q, k, k, state, gate, gate)",
        f'{op}, q_num_heads=2, update_rule="gated", scale=0.3>(k, k, k, "", k)',
        "2:ms.LinearAttentionGate(gate, two, two, gate)",
        '2:ms.CausalConvWithState<activation="silu">(k, w, two, k)',
        "2:ms.CausalConvWithState<channels_last=1, dilation=2>(gate, w)",
        "ms.GatedAdd(k, k, column)",
        "ms.ScaledSiLU<alpha=0.5>(k)",
    ]
    inputs = noise(q=(1, 2, 8), k=(1, 2, 4), state=(1, 2, 2, 2), gate=(1, 2, 2), column=(1, 2, 1))
    assert_lines_match(tmp_path, lines, inputs, **noise(two=2, w=(2, 1, 5)))


def test_experts(tmp_path):
    lines = [
        'ms.MoE<k=2, activation_type="gelu">(x, logits, up, up_bias, down, down_bias)',
        'ms.MoE<k=2, activation_type="swiglu", swiglu_fusion=1, normalize_routing_weights=1,'
        ' swiglu_limit=0.8, activation_alpha=1.7, activation_beta=1.0>(x, logits, up, "", narrow)',
    ]
    weights = noise(
        up=(3, 4, 8), up_bias=(3, 4), down=(3, 8, 4), down_bias=(3, 8), narrow=(3, 8, 2)
    )
    inputs = noise(x=(1, 5, 8), logits=(5, 3))
    inputs["logits"][0] = 0.5
    assert_lines_match(tmp_path, lines, inputs, **weights)


def test_an_optimised_block_takes_the_fused_kernels(tmp_path):
    text = """g (float[1,16,32] x, int32[1,16] mask) => (y) {
        a = com.microsoft.Attention<num_heads=2>(x, qkv, qkv_bias, mask)
        c = MatMul(a, w)
        d = com.microsoft.SkipLayerNormalization(c, x, b, b, b)
        e = MatMul(d, w)
        y = com.microsoft.BiasGelu(e, b) }"""
    mod, _ = tvm_ext.load(
        write(tmp_path, text, **noise(qkv=(32, 96), qkv_bias=96, w=(32, 32), b=32))
    )
    nodes = json.loads(tvm_ext.build(mod).get_graph_json())["nodes"]
    kinds = Counter(node["name"].split("_")[0] for node in nodes if node["op"] != "null")
    assert [kinds[kind] for kind in ("dense", "attention", "reduce")] == [5, 1, 1]
    assert kinds.total() == 8  # one more prepares the mask


def test_a_file_packed_for_one_cpu_is_refused_with_the_remedy(tmp_path):
    path, _ = write_lines(tmp_path, ["ms.nchwc.ReorderInput(x)"], noise(x=(1, 16, 2, 2)))
    with pytest.raises(tvm_ext.Error, match="ORT_ENABLE_EXTENDED"):
        tvm_ext.load(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ms.Gelu<newer=1>(x)", 'its attribute "newer" is not supported'),
        ("ms.Attention<num_heads=1, do_rotary=1>(x, w)", "do_rotary=1 is not supported"),
        ('ms.FusedGemm<activation="Newer">(w, w)', "the activation Newer is not supported"),
    ],
)
def test_what_is_not_read_is_refused(line, message, tmp_path):
    path, _ = write_lines(tmp_path, [line], noise(x=(1, 2, 6)), **noise(w=(6, 6)))
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.load(path)
