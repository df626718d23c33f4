"""What LowerQuantized does to a module, and which meaning it gives to which function."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.frontend.tflite_files import Writer, random
from tests.support import calls, module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.peers import run_peer
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import Graph, constant
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.quantized import LowerQuantized
from tvm_ext.support import fixed_point, stock


def grid(scale, zero_point):
    return constant(scale, "float32"), constant(zero_point, "int32")


def marked(mod):
    return tvm.IRModule({"main": with_arithmetic(mod["main"], Arithmetic.LITERT)})


def convolution(x, zero_point=3):
    weight = constant(random(np.random.default_rng(0), (4, 4, 3, 3), "int8"))
    (scale, zero), (weight_scale, weight_zero) = grid(0.1, zero_point), grid(0.02, -2)
    attrs = {"kernel_size": (3, 3), "channels": 4, "padding": (1, 0, 0, 1)}
    return relay.qnn.conv2d(x, weight, zero, weight_zero, scale, weight_scale, **attrs)


def image():
    return relay.var("x", shape=(1, 4, 9, 9), dtype="int8")


def small_model(folder):
    m = Writer()
    x, weights = (
        m.input((1, 6, 6, 4), "int8", (0.1, 2)),
        m.weights(4, 3, 3, 4, dtype="int8", grid=(0.01, 0)),
    )
    operands = [x, weights, m.weights(4, dtype="int32", grid=(0.001, 0))]
    y = m.op("CONV_2D", operands, "int8", (0.4, -7), "Conv2D", strideH=1, strideW=1)
    y = m.op("ADD", [x, y], "int8", (0.5, 1), "Add")
    y = m.op("MEAN", [y, m.const([1, 2])], "int8", (0.1, 0), "Reducer")
    m.op("SOFTMAX", [y], "int8", (1 / 256, -128), "Softmax", beta=1)
    return m.save(folder)


def test_unmarked_operators_keep_tvms_meaning():
    x = image()
    y = relay.qnn.requantize(convolution(x), *grid(0.002, 0), *grid(0.5, 4), axis=1)
    y = relay.qnn.add(y, y, *grid(0.5, 4), *grid(0.25, 0), *grid(1, -1))
    y = relay.qnn.tanh(y, *grid(0.05, 0), *grid(1 / 128, 0))
    before = module(relay.Tuple([y, relay.qnn.dequantize(y, *grid(0.3, 1))]))

    after = LowerQuantized()(before)

    assert not [node for node in calls(after) if node.op.startswith("qnn.")]
    by_tvm = relay.qnn.transform.CanonicalizeOps()(before)
    fold = relay.transform.FoldConstant()
    tvm_ext.assert_equivalent(fold(by_tvm), fold(after), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("widths", "value", "merged"),
    [
        (((0, 0), (0, 0), (1, 2), (0, 3)), 3, True),
        (((0, 0), (0, 0), (1, 2), (0, 3)), 0, False),
        (((0, 1), (0, 0), (1, 2), (0, 3)), 3, False),
        (((0, 0), (0, 0), (-1, 2), (0, 3)), 3, False),
    ],
)
def test_only_a_spatial_pad_with_the_zero_point_joins_the_convolution(widths, value, merged):
    before = module(convolution(relay.nn.pad(image(), widths, constant(value, "int8"))))
    after = LowerQuantized()(before)
    assert [node.op for node in calls(after)] == ["nn.pad", "cast", "subtract", "nn.conv2d"][
        merged:
    ]
    tvm_ext.assert_equivalent(before, after)


def test_requantize_rounds_twice_for_any_multiplier_and_sum():
    rng = np.random.default_rng(0)
    sums = (rng.choice([-1, 1], (2000, 1)) * 2 ** rng.uniform(0, 27, (2000, 1))).astype("int32")
    x, results, expected = relay.var("x", shape=(2000, 64), dtype="int32"), [], []
    for lowest, zero_point, dtype in [(-18, -128, "int8"), (-18, 9, "int8"), (-33, -500, "int32")]:
        scales = np.float32([*2 ** rng.uniform(lowest, 3, 60), 1, 0.5, 0.25, 0])
        results.append(
            relay.qnn.requantize(x, *grid(scales, 0), *grid(1, zero_point), out_dtype=dtype)
        )
        exact = np.hstack([fixed_point.scale(sums.astype("int64"), float(s)) for s in scales])
        expected.append(np.clip(exact + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max))

    lowered = LowerQuantized()(marked(module(relay.Tuple(results))))

    np.testing.assert_array_equal(evaluate(lowered, {"x": sums.repeat(64, 1)}), expected)


def test_composites_inherit_the_mark_and_external_functions_stay():
    def requantizing(**attrs):
        x = relay.var("x", shape=(1,), dtype="int32")
        body = relay.qnn.requantize(x, *grid(0.25, 0), *grid(1, 0))
        return relay.Function([x], body).with_attr(attrs)

    x = relay.var("x", shape=(1,), dtype="int32")
    composite = LowerQuantized()(marked(module(requantizing(Composite="c")(x))))
    # 1.25 is first rounded to 1.5, and that to 2.
    assert evaluate(composite, {"x": np.int32([5])}) == [2]

    external = LowerQuantized()(marked(module(requantizing(Compiler="npu")(x))))
    assert Graph(external["main"].body.op.body).calls("qnn.requantize")


def test_the_pass_keeps_names_and_its_input_and_changes_nothing_again(tmp_path):
    before, _ = tvm_ext.load(small_model(tmp_path))
    text = before.astext(True)
    after = LowerQuantized()(before)
    assert before.astext(True) == text
    assert {node.layer for node in calls(after)} == {n.layer for n in calls(before)}
    assert all("float" not in node.tensor.dtype for node in calls(after))
    tvm.ir.assert_structural_equal(LowerQuantized()(after), after)


@pytest.mark.parametrize(("level", "target"), [(0, "llvm"), (4, None)])
def test_no_level_or_target_changes_the_bits(level, target, tmp_path):
    path = small_model(tmp_path)
    inputs = {"t0": random(np.random.default_rng(1), (1, 6, 6, 4), "int8")}
    with tvm.transform.PassContext(opt_level=level):
        library = tvm_ext.build(tvm_ext.load(path)[0], target)
    assert_close(run_peer(path, inputs)[1], run(library, inputs), rtol=0, atol=0)


def test_stock_tvm_builds_what_load_returns(tmp_path):
    mod, params = tvm_ext.load(small_model(tmp_path))
    inputs = {"t0": random(np.random.default_rng(1), (1, 6, 6, 4), "int8")}
    with stock.quiet_and_offline(), tvm.transform.PassContext(3, config=stock.SAFE_CONFIG):
        library = relay.build(mod, "llvm", params=params)
    exact = evaluate(LowerQuantized()(mod), inputs)
    np.testing.assert_allclose(run(library, inputs)[0].astype(int), exact[0], atol=1)
