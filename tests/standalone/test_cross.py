"""Libraries for AArch64 Linux, run under qemu."""

import re

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from testbed import arm
from tests.arm.layers import Layers
from tests.standalone.support import (
    assert_prints_the_scores,
    build_for_contract,
    link_contract,
    link_on_files,
    output_of,
    require,
)
from tests.support import module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.runtime import Session

GCC, GLIBC = "aarch64-linux-gnu-gcc", "llvm -mtriple=aarch64-linux-gnu"
MUSL_GCC, MUSL = "aarch64-linux-musl-gcc", "llvm -mtriple=aarch64-linux-musl"


@pytest.fixture(autouse=True)
def tools():
    require(GCC, "qemu-aarch64")


def test_the_headers_promises_with_glibc(built, tmp_path):
    build_for_contract(tmp_path, arm.target_of("cortex-a53"))
    command = (*arm.qemu("cortex-a53"), link_contract(tmp_path, GCC), "--no-fork")
    assert assert_prints_the_scores(built, *command) == "cortex-a53"


def test_the_headers_promises_with_musl(built, tmp_path):
    require(MUSL_GCC)
    build_for_contract(tmp_path, MUSL)
    command = (*arm.qemu("cortex-a53"), link_contract(tmp_path, MUSL_GCC, "-static"), "--no-fork")
    assert assert_prints_the_scores(built, *command) == "generic"


def test_musl_loads_a_shared_library(tmp_path):
    require(MUSL_GCC)
    x = np.float32([[3, -1, 0.5]])
    mod = module(relay.sort(relay.cos(relay.var("x", shape=x.shape))))
    shared = tvm_ext.build_standalone(mod, tmp_path / "model.so", MUSL).library
    arm.write_inputs(tmp_path, {"x": x})

    output_of(*arm.qemu("cortex-a53"), link_on_files(MUSL_GCC, shared), cwd=tmp_path)

    assert_close([np.sort(np.cos(x))], arm.read_outputs(tmp_path, [x]), rtol=1e-6, atol=0)
    assert re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", shared)) == ["libc.so"]


@pytest.fixture(scope="module")
def integers(tmp_path_factory):
    """A portable library of quantized layers, and a program that runs it on files."""
    require(GCC)
    make, folder = Layers(0), tmp_path_factory.mktemp("integers")
    make.keep(
        make.requantize(make.convolve(make.image(1, 32, 3, 5), 44, (1, 3), padding=(0, 1, 0, 1))),
        make.dense(make.image(5, 130), 52),
    )
    built = tvm_ext.build_standalone(make.mod, folder / "model.so", GLIBC, portable=True)
    link_on_files(GCC, built.library)
    return make, built


@pytest.mark.parametrize(
    ("core", "chosen"), [("cortex-a53", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")]
)
def test_a_portable_library_chooses_and_is_exact(integers, tmp_path, core, chosen):
    make, built = integers
    arm.write_inputs(tmp_path, make.inputs)

    said = output_of(*arm.qemu(core), built.library.with_name("on_files"), cwd=tmp_path)

    assert said.strip() == chosen
    assert_close(make.expected, arm.read_outputs(tmp_path, make.expected), rtol=0, atol=0)


def test_it_has_one_copy_of_the_weights_and_is_not_loaded_here(integers):
    _, built = integers
    assert built.weight_bytes < 1.3 * (44 * 32 * 3 + 52 * 130)
    with pytest.raises(tvm_ext.Error, match="it is for aarch64"):
        Session(built.library)


def test_a_library_for_one_core_gives_an_error_on_another(tmp_path):
    mod = module(relay.var("x", shape=(2,)))
    built = tvm_ext.build_standalone(mod, tmp_path / "model.so", arm.target_of("cortex-a76"))
    said = output_of(*arm.qemu("cortex-a53"), link_on_files(GCC, built.library), status=1)
    assert "this CPU lacks dotprod" in said
