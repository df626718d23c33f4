"""The ONNX importer against ONNX Runtime, where the standard's own tests do not reach."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.frontend.onnx_files import (
    assert_matches_onnxruntime,
    floats,
    write,
    write_cases,
)
from tests.frontend.tflite_files import compiled
from tests.support import calls
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_onnx_runtime

EXPORTS = Path(__file__).with_name("exports")


@pytest.mark.parametrize("name", ["resnet", "efficientnet", "vit", "vit23"])
def test_pytorch_default_export(name):
    assert_matches_onnxruntime(EXPORTS / f"{name}.onnx", shapes={"input": (3, 3, 224, 224)})


def test_old_versions_keep_their_meaning(tmp_path):
    lines = [
        "Softmax(x)",  # over all the axes from 1 on
        "Hardmax<axis=2>(x)",
        "Clip<min=-0.5>(x)",
        "ReduceL2<axes=[1, -1], keepdims=0>(x)",
        'Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)',
        "Slice<starts=[1, -3], ends=[9, -1], axes=[1, 3]>(x)",
        "Unsqueeze<axes=[4, 0]>(x)",
        "Upsample(x, scales)",
        'Upsample<mode="linear">(x, scales)',
    ]
    scales = np.float32([1, 1, 2, 1.5])
    assert_matches_onnxruntime(write_cases(tmp_path, "float[2,3,4,6] x", lines, 9, scales=scales))


def test_resize(tmp_path):
    lines = [
        f'Resize<mode="{method}", coordinate_transformation_mode="{mode}">(x, "", {target})'
        for method, mode, target in [
            ("nearest", "half_pixel", "double"),
            ("nearest", "align_corners", '"", sizes'),
            ("nearest", "asymmetric", "uneven"),
            ("linear", "pytorch_half_pixel", '"", sizes'),
            ("linear", "align_corners", "double"),
            ("linear", "align_corners", "uneven"),
            ("linear", "half_pixel", "uneven"),
            ("cubic", "half_pixel", '"", sizes'),
        ]
    ]
    weights = {"double": np.float32([1, 1, 2, 2]), "uneven": np.float32([1, 1, 0.7, 1.3])}
    path = write_cases(tmp_path, "float[1,2,10,7] x", lines, sizes=[1, 2, 4, 13], **weights)
    assert_matches_onnxruntime(path)


def test_windows(tmp_path):
    lines = [
        "ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]>(x, w)",
        'ConvTranspose<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)',
        "ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 1]>(x, w)",
        'Conv<group=2, strides=[2, 2], auto_pad="SAME_LOWER">(x, w)',
        "Conv<dilations=[2], pads=[3, 0]>(row, w1)",
        "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1,"
        " count_include_pad=1>(x)",
        "MaxPool<kernel_shape=[2, 2], strides=[2, 3], pads=[1, 0, 1, 0], ceil_mode=1>(x)",
        "LRN<size=3, alpha=0.5>(x)",
    ]
    weights = {"w": floats(4, 2, 3, 3), "w1": floats(5, 4, 3)}
    path = write_cases(tmp_path, "float[2,4,6,7] x, float[2,4,9] row", lines, **weights)
    assert_matches_onnxruntime(path)


def test_products_and_the_vendor_domain(tmp_path):
    lines = [
        "MatMul(x, y)",
        "MatMul(v, y)",
        'Einsum<equation="...ij,hjk,j->...ki">(x, y, v)',
        'Einsum<equation="hjj,j">(square, v)',
        "com.microsoft.BiasGelu(x, v)",
        "com.microsoft.FastGelu(x)",
        "com.microsoft.QuickGelu(x)",
    ]
    signature = "float[2,1,3,4] x, float[5,4,6] y, float[4] v, float[3,4,4] square"
    assert_matches_onnxruntime(write_cases(tmp_path, signature, lines))


@pytest.mark.parametrize(
    ("op", "gates"), [("GRU<linear_before_reset=1,", 3), ("LSTM<clip=0.8,", 4)]
)
def test_recurrent_layers_respect_each_length(op, gates, tmp_path):
    text = f"""g (float[3,2,4] x, int32[2] lengths, float[2,2,5] h) => (y, last) {{
        y, last = {op} hidden_size=5, direction="bidirectional">(x, w, r, b, lengths, h) }}"""
    weights = {
        "w": floats(2, gates * 5, 4),
        "r": floats(2, gates * 5, 5),
        "b": floats(2, gates * 10),
    }
    assert_matches_onnxruntime(write(tmp_path, text, **weights), lengths=np.int32([3, 1]))


def test_local_functions_and_subgraphs(tmp_path):
    text = """
    g (float[2,3] x, bool flag) => (y, total, steps) {
        a = local.Outer<slope=0.25>(x)
        y = If(flag) <then_branch=t () => (p) { p = local.Outer(a) },
                      else_branch=e () => (q) { q = Neg(a) }>
        total, steps = Loop(trips, "", x) <body=b (int64 i, bool c, float[2,3] s) => (d, n, m) {
            d = Identity(c)
            n = Add(s, a)
            m = Mul(n, n) }>
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope: float = 0.5> (v) => (w) {
        u = local.Inner<gain: float = @slope>(v)  w = Add(u, v) }
    <domain: "local", opset_import: ["": 21]>
    Inner <gain> (v) => (w) { w = LeakyRelu<alpha: float = @gain>(v) }
    """
    assert_matches_onnxruntime(write(tmp_path, text, trips=np.int64(3)), flag=np.array(True))


def test_extremes_tell_infinity_from_the_last_finite_number(tmp_path):
    lines = [f"Reduce{kind}<axes=[1], keepdims=0>(x)" for kind in ("Max", "Min")]
    executor = compiled(write_cases(tmp_path, "float[4,3] x", lines, 17))
    values = np.float32([-np.inf, np.finfo("float32").min, np.finfo("float32").max, np.inf])
    executor.run(x=values[:, None].repeat(3, 1))
    for number in (0, 1):
        np.testing.assert_array_equal(executor.get_output(number).numpy(), values)


def test_half_precision_models_compute_in_float32(tmp_path):
    text = "g (float16[4,512] x) => (y) { a = MatMul(x, w)  b = Softmax(a)  y = Mul(b, a) }"
    path = write(tmp_path, text, w=floats(512, 8, dtype="float16"))
    assert_matches_onnxruntime(path, tolerance=2e-3)
    assert len(calls(tvm_ext.load(path)[0], "cast")) == 2


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_models_from_onnxruntimes_quantizer(form, tmp_path):
    from onnxruntime import quantization

    text = """g (float[2,4,8,8] x) => (float[2,5] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w, b)  c = Add(a, x)  d = Sigmoid(c)  e = Mul(d, c)
        f = Concat<axis=1>(e, a)  p = GlobalAveragePool(f)  q = Flatten(p)  y = Gemm(q, v, u) }"""
    plain = write(tmp_path, text, w=floats(4, 4, 3, 3), b=floats(4), v=floats(8, 5), u=floats(5))
    path, batches = tmp_path / "quantized.onnx", iter([random_inputs(tvm_ext.load(plain)[0])])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    unsigned = quantization.QuantType.QUInt8  # signed weights saturate in its x86 kernels
    if form == "dynamic":
        quantization.quantize_dynamic(plain, path, weight_type=unsigned)
    else:
        types = {"activation_type": unsigned, "weight_type": unsigned, "per_channel": form == "QDQ"}
        quantization.quantize_static(plain, path, Reader(), quantization.QuantFormat[form], **types)
    assert_matches_onnxruntime(path, tolerance=1 / 200)


def test_quantize_linear_rounds_halves_to_even(tmp_path):
    lines = ["QuantizeLinear(x, scale, zero)"]
    path = write_cases(tmp_path, "float[600] x", lines, scale=np.float32(2), zero=np.int8(3))
    assert_matches_onnxruntime(path, x=np.arange(-300, 300, dtype="float32"))
    assert calls(tvm_ext.load(path)[0], "qnn.quantize")


def test_shapes_that_depend_on_the_data_run_on_the_vm(tmp_path):
    text = """g (float[1,30,4] boxes, float[1,2,30] scores) => (picked, where) {
        kept = NonMaxSuppression(boxes, scores, count, overlap, least)
        column = Gather<axis=1>(kept, two)
        picked = Gather<axis=1>(boxes, column)
        positive = Relu(scores)
        where = NonZero(positive) }"""
    path = write(
        tmp_path, text, count=[25], overlap=np.float32([0.2]), two=2, least=np.float32([-0.7])
    )
    mod, _ = tvm_ext.load(path)
    inputs = random_inputs(mod)
    machine = tvm.runtime.vm.VirtualMachine(relay.vm.compile(mod, "llvm"), tvm.cpu())
    for got, want in zip(machine.run(**inputs), run_onnx_runtime(path, inputs), strict=True):
        np.testing.assert_array_equal(got.numpy(), want)


def test_a_transformer_takes_the_forms_of_the_fast_kernels():
    mod, _ = tvm_ext.load(EXPORTS / "vit.onnx", shapes={"input": (2, 3, 224, 224)})
    ops = [node.op for node in calls(mod)]
    counts = [
        ops.count(op) for op in ("nn.layer_norm", "nn.softmax", "nn.batch_matmul", "nn.dense")
    ]
    assert counts == [5, 2, 4, 9]
    assert all(node.inputs[1].value.ndim == 2 for node in calls(mod, "nn.dense"))
    assert not [op for op in ops if op.startswith("dyn.") or op == "shape_of"]
    names = {node.name for node in onnx.load(EXPORTS / "vit.onnx").graph.node}
    assert {node.layer for node in calls(mod)} <= names


def test_inputs_keep_their_names_and_order_and_share_named_dimensions(tmp_path):
    text = (
        'g (float[n,3] "z:0", float[2] unused, float[n,1] "a/b") => (y) { y = Add("a/b", "z:0") }'
    )
    mod, params = tvm_ext.load(write(tmp_path, text), shapes={"z:0": (5, 3)})
    inputs = [(var.name_hint, var.checked_type.concrete_shape) for var in mod["main"].params]
    assert (inputs, params) == ([("z:0", (5, 3)), ("unused", (2,)), ("a/b", (5, 1))], {})


def test_nodes_out_of_order(tmp_path):
    assert_matches_onnxruntime(
        write(tmp_path, "g (float[4] x) => (y) { y = Sub(a, x)  a = Exp(x) }")
    )


def test_the_work_for_a_layer_does_not_grow_with_the_graph(tmp_path, monkeypatch):
    sizes, infer = [], relay.transform.InferTypeLocal

    def counting(expr):
        sizes.append(len(tvm_ext.ir.graph.Graph(expr).nodes))
        return infer(expr)

    monkeypatch.setattr(relay.transform, "InferTypeLocal", counting)
    steps = (f"a{i} = Add(x{i}, x{i // 2})  x{i + 1} = LeakyRelu(a{i})" for i in range(300))
    chain = " ".join(steps)
    tvm_ext.load(write(tmp_path, f"g (float[4] x0) => (x300) {{ {chain} }}"))
    assert sizes in ([2] * 300, [3] + [2] * 300)  # TVM is asked about Add once in a process


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        (
            "a = StringSplit(x)  b = local.Mine(a)"
            " y = If(b) <then_branch=t () => (p) { p = RandomNormalLike(x) }>",
            21,
            r"unsupported operators: RandomNormalLike, StringSplit, local\.Mine\. ",
        ),
        ("y = Relu(x)", 99, "opset 99 is newer"),
        ("y = Gelu(x)", 17, r"Gelu \(not in opset 17\)"),
        ("y = ReduceMean<axes=[0]>(x)", 18, 'version 18 of the operator has no attribute "axes"'),
        ("y = Reshape(x, x)", 21, 'Reshape "y": a shape.* is not a constant'),
        ("a = Constant<value_floats=[1.0, 2.0]>()  y = Add(x, a)", 21, 'Add "y": Incompatible'),
        ("y = Add(x, y)", 21, 'nothing in the model computes "y"'),
    ],
)
def test_refusals(body, opset, message, tmp_path, capfd):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.load(write(tmp_path, f"g (float[3,3] x) => (y) {{ {body} }}", opset))
    assert capfd.readouterr() == ("", "")


def test_a_version_after_the_audit_is_not_guessed(tmp_path, monkeypatch):
    operators = tvm_ext.frontend.from_onnx.operators
    monkeypatch.setattr(operators, "AUDITED_OPSET", 17)
    monkeypatch.setattr(operators, "_find", operators._find.__wrapped__)
    with pytest.raises(tvm_ext.Error, match=r"ReduceMean \(version 18\)"):
        tvm_ext.load(write_cases(tmp_path, "float[3] x", ["ReduceMean(x)"], 18))


def test_a_recursive_function_is_refused(tmp_path):
    text = """g (float[3] x) => (y) { y = local.F(x) }
    <domain: "local", opset_import: ["local": 1]> F (v) => (w) { w = local.F(v) }"""
    with pytest.raises(tvm_ext.Error, match="nested over 32 deep"):
        tvm_ext.load(write(tmp_path, text))


def with_external_weight(folder, location):
    path = write_cases(folder, "float[4] x", ["Add(x, w)"], w=floats(4))
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], str(location))
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_stays_in_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (outside := tmp_path / "outside.bin").write_bytes(bytes(16))
    (folder / "link.bin").symlink_to(outside)
    for location in ("../outside.bin", outside, "link.bin"):
        with pytest.raises(tvm_ext.Error, match="outside the model's folder"):
            tvm_ext.load(with_external_weight(folder, location))

    path = with_external_weight(folder, "w.bin")
    with pytest.raises(tvm_ext.Error, match=r'"w\.bin" is missing'):
        tvm_ext.load(path)
    (folder / "w.bin").write_bytes(bytes(15))
    with pytest.raises(tvm_ext.Error, match=r'"w\.bin" is cut short'):
        tvm_ext.load(path)


def test_a_download_cache_may_link_the_model_and_its_data(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    (blobs / "1f").write_bytes(floats(4).tobytes())
    (snapshot / "w.bin").symlink_to(blobs / "1f")
    (snapshot / "m.onnx").symlink_to(with_external_weight(blobs, "w.bin"))
    (add,) = calls(tvm_ext.load(snapshot / "m.onnx")[0])
    np.testing.assert_array_equal(add.inputs[1].value, floats(4))
