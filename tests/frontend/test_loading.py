"""Files and shapes as users give them."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.frontend.onnx_files import write_cases
from tests.frontend.tflite_files import Writer
from tests.support import calls, module
from tvm_ext.frontend import parse_shape
from tvm_ext.ir.graph import constant
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of

RELAY = """#[version = "0.0.5"]
def @main(%x: Tensor[(2, 3), float32]) {
  // an ordinary(comment)
  nn.relu(%x)
}
"""


def load_bytes(folder, content, name="model", **options):
    (path := folder / name).write_bytes(content)
    return tvm_ext.load(path, **options)[0]


def zipped(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, "content")
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["MODEL.ONNX", "mod\u00e8le final.tflite", "weights", "a.rly"])
def test_the_format_is_told_from_the_content(name, tmp_path):
    m = Writer()
    m.op("RELU", [m.input((2, 3), name="x")])
    onnx_content = write_cases(tmp_path, "float[2,3] x", ["Relu(x)"]).read_bytes()
    expected = module(relay.nn.relu(relay.var("x", shape=(2, 3))))
    for content in (onnx_content, m.content(), RELAY.encode()):
        main = load_bytes(tmp_path, content, name)["main"]
        tvm.ir.assert_structural_equal(main.body, expected["main"].body, map_free_vars=True)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_relay_text_as_editors_save_it(encoding, newline, tmp_path):
    original = module(relay.var("x", shape=(3,)) + constant(np.float32([1, 2, 3])))
    for text in (original.astext(True), original.astext(True).partition("\n")[2]):
        loaded = load_bytes(tmp_path, text.replace("\n", newline).encode(encoding))
        tvm.ir.assert_structural_equal(loaded, original)


def test_a_bare_relay_function(tmp_path):
    mod = load_bytes(tmp_path, b"fn (%x: Tensor[(2), int8]) { %x + %x }")
    assert [node.op for node in calls(mod)] == ["add"]


def test_shapes_fix_the_free_dimensions_of_relay_text(tmp_path):
    content = RELAY.replace("(2, 3)", "(?, 3)").encode()
    (relu,) = calls(load_bytes(tmp_path, content, shapes={"x": [7, 3]}))
    assert relu.tensor.shape == (7, 3)
    with pytest.raises(tvm_ext.Error, match=r"free dimensions \(\?, 3\)"):
        load_bytes(tmp_path, content)


def test_the_mark_survives_relay_text(tmp_path):
    m = Writer()
    m.op("QUANTIZE", [m.input((4,))], "int8", (0.5, 1))
    text = load_bytes(tmp_path, m.content()).astext(True)
    assert arithmetic_of(load_bytes(tmp_path, text.encode())["main"]) is Arithmetic.LITERT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>", "an HTML page"),
        (zipped("model.onnx"), "a zip archive"),
        (zipped("resnet/data.pkl"), "a PyTorch checkpoint"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "a PyTorch checkpoint"),
        (gzip.compress(b"model", mtime=0), "a compressed file"),
        (b"some notes", "not an ONNX model, a TFLite model or Relay text"),
        (b"\x08\x0a\x3a\x7f", "cut short or damaged"),
        (b"\x08\x0a", "cut short or damaged"),
        (b"\x1c\0\0\0TFL3", "cut short or damaged"),
        (RELAY[:-4].encode(), "no valid Relay: line"),
        (RELAY.replace("nn.relu(%x)", "my.op(nn.what(%x))").encode(), "operators: my.op, nn.what"),
        (RELAY.replace("(%x)", "(meta[relay.Constant][0])").encode(), "show_meta_data=True"),
        (RELAY.replace("@main", "@other").encode(), "no function @main"),
        (RELAY.replace("(%x)", "(" * 10**5 + "%x" + ")" * 10**5).encode(), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_is_named(content, message, tmp_path, capfd):
    with pytest.raises(tvm_ext.Error, match=rf"download\.onnx: .*{message}") as caught:
        load_bytes(tmp_path, content, "download.onnx")
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(tvm_ext.Error, match="no such file"):
        tvm_ext.load(tmp_path / "absent.onnx")
    with pytest.raises(tvm_ext.Error, match="is a folder"):
        tvm_ext.load(tmp_path)


def test_tvm_prints_its_own_diagnostics_again_after_a_failure(tmp_path, capfd):
    with pytest.raises(tvm_ext.Error):
        load_bytes(tmp_path, RELAY[:-4].encode())
    with pytest.raises(tvm.error.DiagnosticError):
        relay.parse(RELAY[:-4])
    assert "expected" in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, r'"x" has free dimensions \(n, 3, \?, \?\)\. Give its .* --shape x=1,3,224,224'),
        ({"input": (1, 3, 8, 8)}, 'no input "input". Its inputs are: "x"'),
        ({"x": (1, 8, 8, 3)}, r"has the shape \(n, 3, \?, \?\), which \(1, 8, 8, 3\) does not fit"),
        ({"x": (1, 3, 8)}, "does not fit"),
        ({"x": (-1, 3, 8, 8)}, "positive"),
        ({"x": "1,3,8,8"}, "tuple of positive integers"),
        ({"x": (1, 3, 10**6, 10**6)}, "exceeds the limit"),
        ((1, 3, 8, 8), "must map names to shapes"),
    ],
)
def test_wrong_shapes(shapes, message, tmp_path):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.load(
            write_cases(tmp_path, "float[n,3,?,?] x", ["Relu(x)"]), shapes=shapes, up_to={}
        )


@pytest.mark.parametrize("name", ["input", "serving_default_x:0", "a/b=c"])
@pytest.mark.parametrize(
    "dims", ["1,3,224", "1x3x224", "1X3X224", "[1, 3, 224]", "(1,3,224,)", "1 3 224"]
)
def test_shape_spellings(name, dims):
    assert parse_shape(f"{name}={dims}") == (name, (1, 3, 224))


def test_a_shape_may_name_its_dimensions_and_be_empty():
    assert parse_shape("x=1,0,max_x2, w") == ("x", (1, 0, "max_x2", "w"))


@pytest.mark.parametrize(
    "text", ["1,3", "=1,3", "x=", "x=1,,3", "x=-1,3", "x=3n", "x=1.5", "x=[1,3"]
)
def test_misspelled_shapes(text):
    with pytest.raises(tvm_ext.Error, match="--shape input=1,3,224,224"):
        parse_shape(text)
