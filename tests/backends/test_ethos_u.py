"""Regions go through real Vela, and their values are checked against LiteRT's reference kernels."""

import sys

import numpy as np
import pytest
import tflite
import tvm
from tvm import relay

import tvm_ext
from tests.backends.networks import build, litert, needs_dnnl, needs_vela, weight
from tests.support import calls, module, run, shared
from tvm_ext import backends
from tvm_ext.backends.ethos_u import compile_region, vela
from tvm_ext.backends.ethos_u.flatbuffer import results_on_cpu, serialize
from tvm_ext.backends.ethos_u.launch import read_launch
from tvm_ext.backends.ethos_u.regions import to_model
from tvm_ext.backends.ethos_u.system import System
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.partition import Partition
from tvm_ext.support import findings

pytestmark = needs_vela
qnn = relay.qnn
rng = np.random.default_rng(0)


def q(scale=0.05, zero_point=-3):
    return relay.const(scale, "float32"), relay.const(zero_point, "int32")


def int8(name, *shape):
    return relay.var(name, shape=shape, dtype="int8")


def integers(*shape, dtype="int8"):
    return relay.const(rng.integers(-127, 128, shape).astype(dtype))


def requantized(sums, scales, result):
    channels = len(scales)
    biased = relay.nn.bias_add(sums, integers(channels, dtype="int32"), axis=-1)
    product = relay.const(np.float32(0.05) * scales)
    return qnn.requantize(biased, product, relay.const(0), *result, axis=-1, out_dtype="int8")


def conv(x, shape=(3, 3, 4, 4), *, layout="HWIO", result=None, **attrs):
    channels = shape[3] * (shape[2] if layout == "HWOI" else 1)
    scales = rng.uniform(0.001, 0.002, channels).astype("float32")
    scale, zero_point = q()
    sums = qnn.conv2d(
        *(x, integers(*shape), zero_point, relay.const(0), scale, relay.const(scales)),
        kernel_size=shape[:2],
        channels=channels,
        data_layout="NHWC",
        kernel_layout=layout,
        **attrs,
    )
    return requantized(sums, scales, result or q())


def dense(x, depth, units):
    scales, (scale, zero_point) = np.full(units, 0.001, "float32"), q()
    operands = x, integers(units, depth), zero_point, relay.const(0), scale, relay.const(0.001)
    return requantized(qnn.dense(*operands, units), scales, q())


def marked(*results):
    function = module(relay.Tuple(list(results)))["main"]
    return relay.transform.InferType()(
        tvm.IRModule.from_expr(with_arithmetic(function, Arithmetic.LITERT))
    )


def partitioned(mod, name="ethos-u"):
    found = {}
    with findings.listening(found.__setitem__):
        return Partition(name)(mod), found


def assert_exact(expected, actual):
    assert_close(expected, actual, rtol=0, atol=0)


def operator_count(content):
    return tflite.Model.GetRootAs(content).Subgraphs(0).OperatorsLength()


@pytest.mark.parametrize(
    ("name", "accelerator"),
    [
        ("kws", "ethos-u55-32"),
        ("vww", "ethos-u55-128"),
        ("resnet", "ethos-u65-256"),
        ("ad", "ethos-u85-256"),
    ],
)
def test_mlperf_tiny_lands_whole_on_the_npu_and_keeps_its_bits(name, accelerator):
    path = shared(f"models/tiny_{name}_int8.tflite")
    original = path.read_bytes()
    mod = tvm_ext.optimize(tvm_ext.load(path)[0], backends=[accelerator])
    (call,) = calls(mod)
    exported = serialize(to_model(mod[call.expr.op]))

    assert operator_count(exported) == operator_count(original)
    assert not results_on_cpu(vela.compile_model(exported, System.parse(accelerator)).tflite)
    for seed in range(5):
        inputs = random_inputs(mod, seed=seed).values()
        expected, actual = layer_results(original, inputs), layer_results(exported, inputs)
        assert_exact(list(expected.values()), [actual[name] for name in expected])


def layer_results(content, inputs):
    interpreter, graph = litert(content, inputs), tflite.Model.GetRootAs(content).Subgraphs(0)
    results = (graph.Operators(i).Outputs(0) for i in range(graph.OperatorsLength()))
    return {graph.Tensors(index).Name(): interpreter.get_tensor(index) for index in results}


def test_each_kind_of_layer_has_the_same_bits_in_relay_on_the_host_and_in_litert():
    x = int8("x", 1, 9, 8, 4)
    window = {"pool_size": (3, 2), "strides": (2, 2), "layout": "NHWC"}
    average = {**window, "dilation": (1, 1), "count_include_pad": False}
    rows = relay.reshape(relay.nn.max_pool2d(x, **window), (1, 64))
    logits = qnn.dequantize(dense(rows, 64, 10), *q()) * relay.const(0.5)
    mean = relay.mean(relay.cast(x, "int32"), axis=(1, 2))
    before = marked(
        relay.clip(conv(x, padding=(1, 1)), -3, 117),  # RELU6
        relay.clip(conv(x, strides=(2, 1), padding=(2, 0, 0, 1)), -20, 30),
        conv(x, (2, 3, 4, 5), dilation=(2, 1)),
        conv(x, (3, 3, 4, 1), layout="HWOI", groups=4, strides=(2, 2), padding=(1, 0, 1, 1)),
        relay.clip(relay.nn.max_pool2d(x, padding=(1, 0, 1, 0), **window), -3, 127),
        qnn.avg_pool2d(x, *q(), *q(), padding=(1, 0, 1, 0), **average),
        qnn.add(x, conv(x, (1, 1, 4, 4), result=q(0.02, 9)), *q(), *q(0.02, 9), *q(0.08, 1)),
        qnn.subtract(integers(4), x, *q(0.01, 0), *q(), *q(0.07, 5)),
        qnn.mul(x, x, *q(), *q(), *q(0.2, -100)),
        qnn.quantize(relay.nn.softmax(logits), *q(1 / 256, -128), out_dtype="int8"),
        qnn.requantize(mean, *q(), *q(0.01, 2), out_dtype="int8"),
        qnn.requantize(x, *q(), *q(0.03, 7), out_dtype="int8"),
        conv(relay.nn.pad(x, ((0, 0), (1, 2), (0, 3), (0, 0)), -3)),
        conv(relay.nn.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), 5)),
    )
    after, found = partitioned(before)
    assert found["host_operators"] == []
    with backends.collecting_regions() as regions:
        library = build(after)

    inputs = random_inputs(before)
    expected = evaluate(before, inputs)
    assert_exact(expected, run(library, inputs))
    fields = [field.index for field in after["main"].body.fields]
    from_litert = run_litert(regions[0].source, inputs)
    assert_exact(expected, [from_litert[field] for field in fields])


@pytest.mark.parametrize("weight_zero", [0, 100])
def test_nchw_layers_are_turned_once_at_each_border(weight_zero):
    dtype, zero = "uint8", 120
    grid = q(0.05, zero)

    def layer(x, depth, **attrs):
        weights = rng.integers(0, 200, (4, depth, 3, 3)) - (0 if weight_zero else 100)
        weights = relay.const(weights.astype("uint8" if weight_zero else "int8"))
        operands = x, weights, grid[1], relay.const(weight_zero), grid[0], relay.const(0.002)
        sums = qnn.conv2d(*operands, kernel_size=(3, 3), channels=4, padding=1, **attrs)
        sums = relay.nn.bias_add(sums, integers(4, dtype="int32"))
        product = relay.const(np.float32(0.05) * np.float32(0.002))
        return qnn.requantize(sums, product, relay.const(0), *grid, axis=1, out_dtype=dtype)

    first = layer(relay.var("x", shape=(1, 3, 12, 10), dtype=dtype), 3, strides=(2, 2))
    pooled = relay.nn.max_pool2d(first, (3, 3), (2, 2), padding=1)
    offsets = relay.const((zero + np.arange(4).reshape(4, 1, 1)).astype(dtype))
    joined = relay.concatenate([qnn.add(pooled, offsets, *grid, *grid, *grid), pooled], 1)
    larger = relay.image.resize2d(
        joined, (6, 6), method="nearest_neighbor", coordinate_transformation_mode="asymmetric"
    )
    before = marked(relay.clip(layer(larger, 8), zero - 20, zero + 30))

    after, found = partitioned(before)

    assert found["host_operators"] == []
    (call,) = calls(after)
    region = compile_region(after[call.expr.op])
    conversions = [region.operators.count(name) for name in ("TRANSPOSE", "QUANTIZE")]
    assert conversions == [2, 0 if weight_zero else 2]
    inputs = random_inputs(before)
    assert_exact(run(tvm_ext.build(before), inputs), run_litert(region.source, inputs))


def test_velas_table_for_a_sigmoid_has_the_scale_of_its_result():
    """LiteRT takes only 1/256 there, and ONNX models have any."""
    after, _ = partitioned(marked(qnn.sigmoid(int8("x", 1, 4, 4, 4), *q(), *q(0.005, -120))))
    weights = read_launch(compile_region(after[calls(after)[0].expr.op])).weights
    expected = np.rint(1 / (1 + np.exp(-0.05 * (np.arange(-128, 128) + 3))) / 0.005) - 120
    assert np.abs(np.frombuffer(weights[:256], "int8") - expected).max() <= 1


def test_what_vela_leaves_on_the_cpu_returns_to_the_host():
    strided = conv(
        conv(int8("x", 1, 16, 16, 4)), (3, 3, 4, 1), layout="HWOI", groups=4, strides=(4, 4)
    )
    before = marked(conv(strided))

    after, found = partitioned(before)

    assert len(found["regions"]) == 2
    assert {host["reason"] for host in found["host_operators"]} == {
        "ethos-u: Vela would leave it on the CPU"
    }
    assert len(calls(after, "qnn.conv2d")) == 1
    tvm_ext.assert_equivalent(before, after)
    assert partitioned(before, "ethos-u85-256")[1]["host_operators"] == []


def test_a_refusal_hits_its_own_operator_whatever_the_order():
    x = int8("x", 1, 4, 4, 4)
    first = conv(int8("y", 1, 6, 6, 4))  # first in the module, but not in the region's function
    rescaled = qnn.mul(x, x, *q(), *q(0.5), *q())
    total = qnn.add(first, rescaled, *q(), *q(), *q())
    _, found = partitioned(marked(total, rescaled))
    assert [host["op"] for host in found["host_operators"]] == ["qnn.mul"]


def test_what_tflite_cannot_say_stays_on_the_host_with_a_reason():
    x = int8("x", 1, 8, 8, 4)
    declined = {
        "batch": conv(int8("pair", 2, 8, 8, 4)),
        "grouped": conv(x, (1, 1, 2, 4), groups=2),
        "not int8": relay.nn.max_pool2d(relay.var("f", shape=(1, 4, 4, 4)), layout="NHWC"),
        "not NHWC or NCHW": relay.nn.max_pool2d(x, (2, 2), layout="NCWH"),
        "neither SAME nor VALID": qnn.avg_pool2d(
            x, *q(), *q(), (2, 2), (1, 1), (1, 1), (1, 1), layout="NHWC"
        ),
        "another scale": qnn.mul(conv(x), integers(4), *q(0.5), *q(), *q()),
    }
    before = marked(*declined.values())
    after, found = partitioned(before)
    reasons = " ".join(host["reason"] for host in found["host_operators"])
    assert [expected for expected in declined if expected not in reasons] == []
    tvm_ext.assert_equivalent(before, after)


@needs_dnnl
def test_one_model_on_the_npu_onednn_and_the_host(tmp_path):
    features = qnn.dequantize(conv(int8("x", 1, 10, 10, 4)), *q())
    nhwc = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    before = marked(relay.erf(relay.nn.conv2d(features, weight(3, 3, 4, 8), **nhwc)))
    found = {}
    with findings.listening(found.__setitem__), backends.collecting_regions() as regions:
        library = tvm_ext.build(before, backends=["ethos-u", "dnnl"])
    with backends.writing_regions(regions, tmp_path / "m.so"):
        library.export_library(tmp_path / "m.so")

    assert [region["target"] for region in found["regions"]] == ["ethos-u", "dnnl"]
    assert [host["op"] for host in found["host_operators"]] == ["qnn.dequantize", "erf"]
    assert not results_on_cpu((tmp_path / "m.ethos-u.0.tflite").read_bytes())
    assert min(regions[0].cycles, regions[0].sram_bytes, regions[0].flash_bytes) > 0
    inputs = random_inputs(before)
    results = run(tvm.runtime.load_module(str(tmp_path / "m.so")), inputs)
    assert_close(evaluate(before, inputs), results, rtol=1e-4, atol=1e-4)


def test_the_host_code_is_for_the_cpu_of_the_build():
    mod = marked(dense(int8("x", 1, 8), 8, 4))
    library = tvm_ext.build(mod, "llvm -mtriple=aarch64-linux-gnu", backends=["ethos-u"])
    modules = library.lib._collect_dso_modules()
    assert all(
        "aarch64" in part["_get_target_string"]() for part in modules if part.type_key == "llvm"
    )


def test_a_failed_vela_run_is_named():
    with pytest.raises(tvm_ext.Error, match="Vela failed for ethos-u55-128 with status"):
        vela.compile_model(b"no flatbuffer", System.parse("ethos-u"))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.vela", None)
    with pytest.raises(tvm_ext.Error, match=r"ethosu\.vela.*\[ethos-u\]"):
        Partition("ethos-u")(marked(conv(int8("x", 1, 4, 4, 4))))


def test_two_npus_at_once_are_refused():
    with pytest.raises(tvm_ext.Error, match="the same back end"):
        Partition(["ethos-u55-64", "ethos-u85-128"])(marked(conv(int8("x", 1, 4, 4, 4))))
