import errno
import json
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_ext
from tests.cli import models
from tests.support import shared, unavailable
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.cli.library import Library

OTHER = "x86_64" if platform.machine() in ("aarch64", "arm64") else "aarch64"
FOREIGN = f"llvm -mtriple={OTHER}-linux-gnu"


def test_checks_against_onnx_runtime_and_writes_a_report(cli):
    models.write_onnx(Path("free.onnx"), batch="N")
    shape = f"{models.IMAGE}=2x3x8x8"

    result = cli("compile", "free.onnx", "-o", "my lib", "--shape", shape, "--report", "r.json")

    assert (result.status, result.err) == (0, "")
    assert "Checked against ONNX Runtime" in result.out
    assert Library.load(Path("my lib")).inputs[models.IMAGE].shape == (2, 3, 8, 8)
    assert json.loads(Path("r.json").read_text())["memory"]["input_bytes"] >= 2 * 3 * 8 * 8 * 4
    assert sorted(path.name for path in Path().iterdir()) == ["free.onnx", "my lib", "r.json"]


def test_checks_an_int8_model_against_litert_and_writes_the_npu_files(cli):
    model = shared("models/tiny_ad_int8.tflite")

    result = cli("compile", model, "-o", "ad.so", "--backend", "ethos-u")

    assert "Checked against LiteRT: equal values" in result.out, result
    [region] = json.loads(Path("ad.ethos-u.json").read_text())["regions"]
    assert f"{region['cycles']:,}" in result.out
    assert Path(region["file"]).exists()


def test_without_a_peer_unoptimised_tvm_is_the_reference(cli, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "Checked against unoptimised TVM" in cli("compile", model, "-o", "m.tar").out
    assert Library.load(Path("m.tar")).run(models.arrays())[0].shape == (1, 16, 1, 1)


def test_sample_indices_span_their_table_and_stay_inside(cli):
    mod, _ = tvm_ext.load(models.write_lookup(Path("lookup.onnx")))

    assert set(random_inputs(mod, as_indices=True)["ids"]) == {0, 1, 2, 3, 4}
    assert "ONNX Runtime: equal values" in cli("compile", "lookup.onnx", "-o", "m.so").out


def test_wrong_values_fail_the_check(cli, model, monkeypatch):
    wrong, _ = tvm_ext.load(models.write_onnx(Path("other.onnx"), activation="Abs"))
    monkeypatch.setattr("tvm_ext.cli.building.load", lambda *_, **__: (wrong, {}))
    Path("m.so").write_text("earlier")

    cli("compile", model, "-o", "m.so").fails_with("against ONNX Runtime, output 0 differs")

    assert Path("m.so").read_text() == "earlier"


def test_a_reference_of_nan_is_not_called_a_check(cli):
    models.write_relay(Path("m.rly"))
    np.save("nan.npy", np.full((2, 4), np.nan, "float32"))
    Path("m.rly").write_text(Path("m.rly").read_text().replace("nn.relu", "exp"))
    assert "Not checked" in cli("compile", "m.rly", "-o", "m.so", "--input", "nan.npy").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.onnx"], "no such file"),
        (["empty.onnx"], "is empty"),
        (["cut.onnx"], "cut"),
        (["unknown.onnx"], "Frobnicate"),
        (["free.onnx"], "--shape"),
        (["free.onnx", "--shape", "nope=1"], 'no input "nope"'),
        (["free.onnx", "--shape", "1,3,8,8"], "no input shape"),
        (["free.onnx", "--shape", "a=1", "--shape", "a=2"], "two shapes"),
        (["good.onnx", "--target", "llvm -mcpu=haswel"], "unknown CPU"),
        (["good.onnx", "--target", "nonsense"], "nonsense"),
        (["good.onnx", "--target", "llvm -mtriple=arm-none-eabi"], "--cc"),
        (["good.onnx", "--backend", "nonsense"], "nonsense"),
        (["good.onnx", "--records", "missing.jsonl"], "missing.jsonl"),
        (["good.onnx", "--memory-limit", "1"], "Raise the limit"),
        (["good.onnx", "--memory-limit", "1,5 MB"], "no size"),
        (["good.onnx", "--report", "r.txt"], ".html or .json"),
        (["good.onnx", "--report", "nowhere/r.html"], "folder is missing"),
        (["good.onnx", "--cc", "no-such-compiler"], "no program"),
        (["good.onnx", "--cc", "false"], "cannot export"),
        (["good.onnx", "-o", "good.onnx"], "overwrite"),
        (["good.onnx", "-o", "."], "folder"),
        (["good.onnx", "--frobnicate"], "--help"),
    ],
)
def test_bad_input_gets_one_line_and_harms_nothing(cli, model, arguments, words):
    shutil.copy(model, "good.onnx")
    Path("empty.onnx").touch()
    Path("cut.onnx").write_bytes(model.read_bytes()[:900])
    models.write_onnx(Path("unknown.onnx"), activation="Frobnicate")
    models.write_onnx(Path("free.onnx"), batch="N")
    Path("m.so").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    cli("compile", "-o", "m.so", *arguments).fails_with(words)

    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_full_disk_leaves_the_earlier_library_and_report(cli, monkeypatch):
    def copy_half(_, destination):
        Path(destination).write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    models.write_relay(Path("m.rly"))
    Path("m.so").write_text("earlier")
    Path("r.html").write_text("earlier")
    monkeypatch.setattr(shutil, "copy", copy_half)

    cli("compile", "m.rly", "-o", "m.so", "--report", "r.html").fails_with("No space left")

    assert Path("m.so").read_text() == Path("r.html").read_text() == "earlier"
    assert len(list(Path().iterdir())) == 3


def test_cross_compiling_finds_the_compiler(cli, model):
    if not shutil.which(f"{OTHER}-linux-gnu-g++"):
        unavailable(f"there is no cross compiler for {OTHER}")

    result = cli("compile", model, "-o", "m.so", "--target", FOREIGN)

    assert f"Not checked: it is for {OTHER}" in result.out
    cli("bench", "m.so").fails_with(f"it is for {OTHER}")


def test_a_missing_cross_compiler_is_named_and_an_archive_needs_none(cli, model, monkeypatch):
    monkeypatch.setattr("tvm_ext.support.compilers.shutil.which", lambda _: None)

    cli("compile", model, "-o", "m.so", "--target", FOREIGN).fails_with("apt install g++-")

    assert cli("compile", model, "-o", "m.tar", "--target", FOREIGN).status == 0
    cli("run", "m.tar").fails_with(f"it is for {OTHER}")
