"""Free batches in trained models, dimensions in TFLite, and what is refused."""

import numpy as np
import pytest

import tvm_ext
from tests.frontend.onnx_files import floats, write, write_cases
from tests.frontend.tflite_files import Writer
from tests.lengths.support import assert_matches_at_all, compiled, on_the_vm
from tvm_ext.checking.comparison import difference
from tvm_ext.checking.peers import run_litert
from tvm_ext.runtime import Session


def test_convolutions_take_a_free_batch(tmp_path):
    text = """net (float[n, 3, 9, 9] x) => (y) {
        a = Conv<pads=[1,1,1,1]>(x, w1)  b = Relu(a)  c = Conv<group=20>(b, w2)
        d = Conv<strides=[2,2]>(c, w3)  e = GlobalAveragePool(d)  f = Mul(d, e)  y = Flatten(f) }"""
    weights = {"w1": floats(20, 3, 3, 3), "w2": floats(20, 1, 3, 3), "w3": floats(12, 20, 1, 1)}
    model = write(tmp_path, text, **weights)
    library, report = compiled(model, {"n": 5})
    assert not [
        step for step in report["kernels"] if "conv" in step["name"] and step["by"] == "tvm"
    ]
    assert_matches_at_all(model, library, [{"x": floats(n, 3, 9, 9)} for n in (5, 1, 0, 3)])


def test_tflite_shape_arithmetic_and_int8_rows(tmp_path):
    m = Writer()
    x = m.input((1, 1, 6), name="x", shapeSignature=[-1, -1, 6])
    shape = m.op("SHAPE", [x], "int32", options="Shape", outType=2)
    one = [m.const([number]) for number in (0, 1, 1)]
    batch = m.op("STRIDED_SLICE", [shape, *one], "int32", options="StridedSlice", shrinkAxisMask=1)
    wanted = m.op("PACK", [batch, m.const(-1), m.const(3)], "int32", options="Pack", valuesCount=3)
    ends = [m.const(numbers) for numbers in ([0, -1, 0, 1], [0, 0, 0, 4], [1, 1, 1, 2])]
    masks = {"beginMask": 1, "endMask": 1, "shrinkAxisMask": 2, "newAxisMask": 4}
    m.op("STRIDED_SLICE", [x, *ends], options="StridedSlice", **masks)
    m.op("SLICE", [x, m.const([0, 0, 2]), m.const([-1, 1, 3])])
    rows = m.op("QUANTIZE", [m.op("RESHAPE", [x, wanted])], "int8", (0.02, 3))
    last = m.op("TRANSPOSE", [rows, m.const([0, 2, 1])], "int8", (0.02, 3))
    m.op("SOFTMAX", [last], "int8", (1 / 256, -128), options="Softmax", beta=1.0)
    weight = m.const(m.rng.integers(-127, 128, (5, 3)), "int8", (0.01, 0))
    m.op("FULLY_CONNECTED", [rows, weight, -1], "int8", (0.03, -2), options="FullyConnected")
    model = m.save(tmp_path)
    library, _ = compiled(model, {"b": 3, "t": 20}, shapes={"x": ("b", "t", 6)})
    session = Session(library)
    for shape in [(3, 20, 6), (1, 1, 6), (2, 7, 6)]:
        inputs = {"x": floats(*shape)}
        for want, got in zip(
            run_litert(model.read_bytes(), inputs), session.run(inputs).values(), strict=True
        ):
            np.testing.assert_array_equal(got, want)


def test_tflite_windows_along_a_free_width(tmp_path):
    m = Writer()
    x = m.input((1, 5, 1, 3), name="x", shapeSignature=[1, 5, -1, 3])
    steps = {"strideH": 1, "strideW": 2}
    weights = m.const(floats(4, 3, 3, 3), "float32"), m.const(floats(4), "float32")
    x = m.op("CONV_2D", [x, *weights], options="Conv2D", **steps)
    weights = m.const(floats(1, 2, 3, 8), "float32"), m.const(floats(8), "float32")
    x = m.op(
        "DEPTHWISE_CONV_2D", [x, *weights], options="DepthwiseConv2D", depthMultiplier=2, **steps
    )
    m.op("AVERAGE_POOL_2D", [x], options="Pool2D", filterHeight=2, filterWidth=3, **steps)
    model = m.save(tmp_path)
    session = Session(compiled(model, {"w": 30}, shapes={"x": (1, 5, "w", 3)})[0])
    for width in (30, 1, 2, 13, 19, 24):
        inputs = {"x": floats(1, 5, width, 3)}
        expected = run_litert(model.read_bytes(), inputs)
        assert not difference(expected, list(session.run(inputs).values()))


def test_onnx_runtimes_grouped_attention_takes_a_growing_cache(tmp_path):
    text = """layer (float[b, t, 64] x, float[b, 1, p, 16] pk, float[b, 1, p, 16] pv,
                     int32[b, n] mask) => (y, k, v) {
        counts = ReduceSum(mask, axis)  last = Sub(counts, one)
        length = Shape<start=1>(mask)  total = Cast<to=6>(length)
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
            x, "", "", pk, pv, last, total, cos, sin) }"""
    tables = {"cos": floats(16, 8), "sin": floats(16, 8)[::-1]}
    model = write(tmp_path, text, axis=np.array([1]), one=np.int32(1), **tables)
    feeds = [
        {"x": floats(b, t, 64), "pk": floats(b, 1, p, 16), "pv": floats(b, 1, p, 16) ** 2}
        | {"mask": np.ones((b, p + t), "int32")}
        for b, t, p in [(2, 5, 0), (2, 1, 5), (1, 8, 8), (1, 1, 0)]
    ]
    assert_matches_at_all(model, compiled(model, {"b": 2, "t": 8, "p": 8, "n": 16})[0], feeds)


def test_deep_products_take_free_rows_and_weights_in_two_bytes(tmp_path):
    """On a CPU with spare adders, these are multiplied in pairs."""
    halves = (floats(192, 96).view("uint32") & 0xFFFF0000).view("float32")
    lines = ["MatMul(x, whole)", "MatMul(x, halves)"]
    model = write_cases(tmp_path, "float[n, 192] x", lines, whole=floats(192, 80), halves=halves)
    library, report = compiled(model, {"n": 300})
    assert report["memory"]["weight_bytes"] < 1.1 * 192 * (80 * 4 + 96 * 2)
    feeds = [{"x": floats(rows, 192)} for rows in (300, 1, 7, 0, 33, 128, 12)]
    feeds[4]["x"][5] = 0  # such a row cannot be scaled
    assert_matches_at_all(model, library, feeds)


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("Relu(x)", {"up_to": {"w": 9}}, 'no bound is given for "n".*--up-to n=512'),
        ("Relu(x)", {"up_to": {"m": 9}}, 'no free dimension "m".* "n", "w"'),
        ("Relu(x)", {"up_to": {"n": 0}}, "positive integer"),
        ("Relu(x)", {"up_to": {"n": 2**20, "w": 2**20}}, "Give lower bounds"),
        ("Conv(image, k)", {"up_to": {"n": 9, "w": 9}}, 'Conv .*leave "n" and "w" free.*--shape'),
        ("DFT<axis=1>(c)", {"up_to": {"n": 2, "w": 9}}, 'DFT .*cannot leave "w" free.*--shape'),
    ],
)
def test_refusals_name_the_dimension_and_the_remedy(line, options, message, tmp_path):
    signature = "float[n, 3, 4, w] x, float[n, w, 1] c, float[1, 3, n, w] image"
    model = write_cases(tmp_path, signature, [line], opset=17, k=floats(2, 3, 3, 3))
    with pytest.raises(tvm_ext.Error, match=message):
        compiled(model, options["up_to"])


def test_a_dimension_that_a_layer_fixes_is_told(tmp_path):
    lines = ["Reshape(x, traced)"]
    model = write_cases(tmp_path, "float[n, 4] x", lines, traced=np.array([13, 2, 2]))
    with pytest.warns(UserWarning, match='"n" does not stay free, but is always 13: layer "y0"'):
        tvm_ext.load(model, up_to={"n": 64})


def test_the_vm_stops_at_lengths_that_the_import_ruled_out(tmp_path):
    model = write_cases(tmp_path, "float[a, 2] x, float[b, 2] z", ["Concat<axis=1>(x, z)"])
    machine = on_the_vm(model)
    assert machine({"x": floats(3, 2), "z": floats(3, 2)})["y0"].shape == (3, 4)
    with pytest.raises(RuntimeError):
        machine({"x": floats(3, 2), "z": floats(4, 2)})
