"""The check of a build allows what the references differ by, and no fault."""

import numpy as np
import pytest

import tvm_ext
from tests.frontend.onnx_files import floats, write
from tests.frontend.tflite_files import Writer, random
from tests.support import run
from tvm_ext.checking.comparison import Mismatch, difference, is_among, reordering
from tvm_ext.checking.peers import Peer
from tvm_ext.checking.reference import Reference, Subject


def reference_and_build(path, **inputs):
    mod, params = tvm_ext.load(path)
    return Reference(Subject.of(mod), Peer(path), inputs), run(
        tvm_ext.build(mod, params=params), inputs
    )


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Each layer rounds to 8 bits, and magnifies the steps that the layers before it took."""
    layers = " ".join(
        f"q{i} = QuantizeLinear(x{i}, s, z) d{i} = DequantizeLinear(q{i}, s, z) "
        f"m{i} = MatMul(d{i}, w) x{i + 1} = Erf(m{i})"
        for i in range(8)
    )
    path = write(
        tmp_path_factory.mktemp("noisy"),
        f"g (float[2048, 64] x0) => (x8) {{ {layers} }}",
        **{"s": np.float32(1 / 127), "z": np.int8(0), "w": floats(64, 64) * 0.6},
    )
    return reference_and_build(path, x0=floats(2048, 64))


def test_a_build_may_differ_as_much_as_the_runtime_does_from_itself(noisy):
    reference, outputs = noisy

    assert difference(reference.outputs, outputs, lambda want: reordering(want, at_least=5e-2))
    assert 0 < reference.judge(outputs) < 3 * reference.spread


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * np.float32(0.94),
        lambda y: y + np.float32(0.06),
        lambda y: np.where(np.arange(64) == 63, np.float32(0), y),
        lambda y: np.roll(y, 1, axis=0),
        lambda y: np.where(y == y.max(), np.float32("nan"), y),
        lambda y: y[1:],
    ],
)
def test_a_fault_does_not_hide_in_that_noise(noisy, fault):
    reference, (output,) = noisy

    with pytest.raises(Mismatch, match=r"against ONNX Runtime.*differs from itself"):
        reference.judge([fault(output)])


def test_litert_s_default_kernel_may_be_followed_but_widens_nothing(tmp_path):
    writer, shape = Writer(), (1, 4, 4, 16)
    fields = {"radius": 2, "bias": 1.0, "alpha": 0.1, "beta": 0.75}
    x = writer.input(shape, name="x")
    writer.op("LOCAL_RESPONSE_NORMALIZATION", [x], options="LocalResponseNormalization", **fields)

    reference, (output,) = reference_and_build(writer.save(tmp_path), x=floats(*shape))

    assert reference.judge([output]) < 1e-5
    with pytest.raises(Mismatch):
        reference.judge([output * np.float32(1.005)])


def test_an_integer_model_must_still_be_exact(tmp_path):
    writer, shape = Writer(), (1, 64)
    x = writer.input(shape, "int8", (0.05, 3), name="x")
    writer.op("MUL", [x, x], "int8", (0.3, -9), "Mul")
    inputs = {"x": random(writer.rng, shape, "int8")}

    reference, (output,) = reference_and_build(writer.save(tmp_path), **inputs)

    assert reference.judge([output]) == 0
    with pytest.raises(Mismatch):
        reference.judge([output ^ (np.arange(64) == 5).astype("int8")])


def test_a_near_tie_may_tip_but_no_other_decision(tmp_path):
    path = write(tmp_path, "g (float[20000, 8] x) => (y) { y = ArgMax<axis=1, keepdims=0>(x) }")
    x = floats(20000, 8)
    x[:20, 1], x[:20, 2] = 2, 2 - 1e-6
    reference = Reference(Subject.of(tvm_ext.load(path)[0]), Peer(path), {"x": x})

    reference.judge([np.r_[2, 2, x[2:].argmax(1)]])
    with pytest.raises(Mismatch):
        reference.judge([x[:, :7].argmax(1)])


def test_litert_s_default_kernels_serve_where_its_reference_has_none(tmp_path):
    writer = Writer()
    writer.op("STABLEHLO_ADD", [writer.input((4,), name="x")] * 2)
    path, x = writer.save(tmp_path), floats(4)

    reference = Reference(Subject.of(tvm_ext.load(path)[0]), Peer(path), {"x": x})

    assert (reference.name, reference.judge([x + x])) == ("LiteRT", 0)


def test_one_value_on_which_references_disagree_excuses_no_others():
    plain = np.zeros(10_000, "float32")
    plain[0] = 1
    flipped = np.roll(plain, 1)

    assert is_among([plain, flipped], np.roll(plain, 2), reordering)
    assert not is_among([plain, flipped], plain + np.float32(0.05), reordering)
