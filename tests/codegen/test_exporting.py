"""`export_library` of ours, against TVM's own on the same module."""

import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.contrib import cc

from tests.codegen.building import build
from tests.support import run, unavailable
from tvm_ext.codegen.data_object import write_data_object

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)
WEIGHTS = [
    np.float32(3),
    np.array([True, False, True]),
    np.array([[-3], [7]], "int8"),
    np.arange(6, dtype="float64").reshape(2, 3),
]


def weighted():
    value = relay.var("x", shape=X.shape)
    for weight in WEIGHTS:
        value = relay.sin(value) * relay.cast(relay.Constant(tvm.nd.array(weight)), "float32")
    return value


@pytest.fixture(scope="module")
def library():
    return build(weighted()).library


def check(path):
    expected = X
    for weight in WEIGHTS:
        expected = np.sin(expected) * weight.astype("float32")
    (result,) = run(tvm.runtime.load_module(str(path)), {"x": X})
    np.testing.assert_allclose(result, expected, atol=1e-5)


def data_of(folder):
    command = ["objcopy", "-O", "binary", "-j", ".rodata", "devc.o", "data"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "data").read_bytes()


@pytest.mark.parametrize("name", ["model.so", "model.tar"])
def test_the_file_runs(library, name, tmp_path):
    library.export_library(tmp_path / name)
    check(tmp_path / name)


@pytest.mark.parametrize("weight", [*WEIGHTS[1:], np.ones(3, "float16")], ids=lambda w: w.dtype)
def test_a_weight_is_stored_in_the_bytes_that_tvm_writes(weight, tmp_path):
    x = relay.var("x", shape=weight.shape, dtype=str(weight.dtype))
    library = build(relay.equal(x, relay.Constant(tvm.nd.array(weight)))).library
    stored = []
    for number, exporter in enumerate([library, library.module]):
        (folder := tmp_path / str(number)).mkdir()
        exporter.export_library(str(folder / "m.tar"), workspace_dir=str(folder))
        stored.append(data_of(folder))
    assert stored[0] == stored[1] and weight.tobytes() in stored[0]


def test_the_linker_gets_the_addons_and_the_options_and_its_result_is_returned(library, tmp_path):
    (tmp_path / "mine.c").write_text("int mine(void) { return ANSWER; }")
    addons = [str(tmp_path / "mine.c")]

    def link(output, files, **options):
        cc.create_shared(output, files, **options)
        return files

    files = library.export_library(tmp_path / "m.so", link, addons, options=["-DANSWER=42"])
    assert addons == files[:1] and b"mine" in (tmp_path / "m.so").read_bytes()
    check(tmp_path / "m.so")


def test_a_linker_that_wants_bitcode_gets_it(library):
    def link(_, files):
        return {Path(file).read_bytes()[:2] for file in files}

    link.object_format = "bc"
    assert library.export_library("unused", link) == {b"BC"}


def test_the_users_packer_writes_the_weights(library, tmp_path):
    def pack(module, is_system_lib, prefix, folder):
        source = tvm.runtime._ffi_api.ModulePackImportsToC(module, is_system_lib, prefix)
        Path(folder, "packed.c").write_text(source)
        return f"{folder}/packed.c"

    library.export_library(tmp_path / "m.tar", fpack_imports=pack)
    with tarfile.open(tmp_path / "m.tar") as archive:
        assert "packed.c" in archive.getnames() and "devc.o" not in archive.getnames()
    check(tmp_path / "m.tar")


def test_a_library_for_macos_has_no_elf_in_it(tmp_path):
    library = build(weighted(), "llvm -mtriple=arm64-apple-darwin").library
    library.export_library(tmp_path / "m.tar", workspace_dir=tmp_path)
    assert {file.read_bytes()[:4] for file in tmp_path.glob("*.o")} == {b"\xcf\xfa\xed\xfe"}


def test_the_stack_of_a_library_is_not_executable(library, tmp_path):
    library.export_library(tmp_path / "m.so")
    segments = subprocess.check_output(["readelf", "-lW", tmp_path / "m.so"], text=True)
    (stack,) = (line for line in segments.splitlines() if "GNU_STACK" in line)
    assert stack.split()[-2] == "RW"


@pytest.mark.parametrize("system", ["aarch64-linux-gnu", "arm-linux-gnueabihf"])
def test_a_data_object_links_for_other_machines(system, tmp_path):
    if not shutil.which(f"{system}-gcc"):
        unavailable(f"{system}-gcc is not installed")
    (tmp_path / "user.c").write_text("extern char data[]; char *get(void) { return data; }")
    subprocess.run([f"{system}-gcc", "-fPIC", "-c", "user.c"], cwd=tmp_path, check=True)
    model = (tmp_path / "user.o").read_bytes()
    write_data_object(tmp_path / "data.o", model, "data", [b"first, ", memoryview(b"second")])
    strict = "-Wl,--fatal-warnings,--no-undefined"
    subprocess.run(
        [f"{system}-gcc", "-shared", strict, "user.o", "data.o"], cwd=tmp_path, check=True
    )
    assert b"first, second" in (tmp_path / "a.out").read_bytes()
