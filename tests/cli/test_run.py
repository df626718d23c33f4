import json
import platform
from pathlib import Path

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.cli import models
from tests.cli.models import IMAGE, OFFSET
from tests.support import module
from tvm_ext.checking.peers import run_peer
from tvm_ext.cli.machine import own_features
from tvm_ext.codegen.stamp import Stamp


def one_operator():
    return module(relay.negative(relay.var("x", shape=(4,))))


def test_npz_and_named_npy_inputs_give_onnx_runtimes_outputs(cli, model, library):
    inputs = models.arrays()
    np.savez("in.npz", **inputs)
    np.save("a=b.npy", np.asfortranarray(inputs[IMAGE]).astype(">f4"))
    np.savez_compressed("offset.npz", inputs[OFFSET])

    assert cli("run", library, "in.npz", "-o", "one.npz").status == 0
    assert cli("run", library, f"{IMAGE}=a=b.npy", "-o", "two", f"{OFFSET}=offset.npz").status == 0

    for path in ("one.npz", "two"):
        with np.load(path) as outputs:
            for number, expected in enumerate(run_peer(model, inputs)[1]):
                np.testing.assert_allclose(outputs[f"output_{number}"], expected, atol=1e-5)


@pytest.mark.parametrize("builder", ["stock", "named"])
def test_libraries_from_python_run_on_a_bare_npy_file(cli, builder):
    if builder == "stock":
        relay.build(one_operator(), "llvm").export_library("m.so")
    else:
        tvm_ext.build(one_operator(), mod_name="mine").export_library("m.so")
    np.save("x.npy", np.arange(1, 5, dtype="float32"))

    result = cli("run", "m.so", "x.npy", "-o", "y.npy")

    assert "output_0 float32[4]: -1.0 -2.0 -3.0 -4.0" in result.out, result
    assert np.load("y.npy").tolist() == [-1, -2, -3, -4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no values for"),
        (["misnamed.npz"], 'no input "imgae"'),
        (["nope=offset.npy"], 'no input "nope"'),
        (["offset.npy"], "for which input"),
        ([f"{IMAGE}=offset.npy"], "takes float32[1, 3, 8, 8], not float32[1]"),
        ([f"{OFFSET}=double.npy"], 'astype("float32")'),
        (["in.npz", f"{OFFSET}=offset.npy"], "twice"),
        ([f"{OFFSET}=in.npz"], "holds 2 arrays"),
        (["missing.npy"], "No such file"),
        (["text.npy"], "no .npy or .npz"),
        (["cut.npz"], "cannot read"),
        (["objects.npy"], "cannot read"),
        (["in.npz", "-o", "out.npy"], "2 outputs"),
        (["in.npz", "-o", "in.npz"], "overwrite"),
    ],
)
def test_wrong_inputs_are_errors(cli, library, arguments, words):
    inputs = models.arrays()
    np.savez("in.npz", **inputs)
    np.savez("misnamed.npz", imgae=inputs[IMAGE])
    np.save("offset.npy", inputs[OFFSET])
    np.save("double.npy", np.ones(1))
    np.save("objects.npy", np.array([{}], object))
    Path("text.npy").write_text("1,2,3")
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:200])

    cli("run", library, *arguments).fails_with(words)


def test_files_that_are_no_whole_library_are_errors(cli, model, library):
    Path("cut.so").write_bytes(library.read_bytes()[:5000])
    cli("run", "cut.so").fails_with("cut short")
    cli("run", model).fails_with("no library", "tvm-ext compile")
    cli("run", "missing.so").fails_with("No such file")


def test_a_library_for_a_cpu_that_this_machine_lacks_is_refused(cli):
    if platform.machine() == "x86_64":
        target, feature = "llvm -mcpu=bdver2", "xop"
    else:
        target, feature = "llvm -mattr=+sme", "sme"
    if feature in own_features():
        pytest.skip(f"this machine has {feature}")
    tvm_ext.build(one_operator(), target).export_library("m.so")

    cli("run", "m.so").fails_with("this machine lacks", feature)
    cli("bench", "m.so").fails_with("this machine lacks", feature)
    models.write_relay(Path("m.rly"))
    cli("bench", "m.rly", "--target", target).fails_with("this machine lacks")
    assert "Not checked" in cli("compile", "m.rly", "-o", "m.so", "--target", target).out


def test_version_1_of_the_stamp_is_read_and_a_later_one_is_refused():
    graph = json.loads(Path(__file__).with_name("stamp_v1.json").read_text())
    assert Stamp.of_graph(graph) == Stamp(
        mod_name="default", triple="x86_64-linux-gnu", cpu="haswell", features=["avx2", "fma"]
    )
    graph["metadata"]["tvm_ext"]["version"] = 2
    with pytest.raises(tvm_ext.Error, match="newer tvm_ext"):
        Stamp.of_graph(graph)
