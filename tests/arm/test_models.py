"""Cross-compiled libraries on TVM's aarch64 runtime under qemu. Values only, never timings."""

import subprocess

import numpy as np
import pytest

import tvm_ext
from testbed import arm
from tests.kernels import test_convolution, test_matmul
from tests.support import shared
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_peer
from tvm_ext.cli.arguments import parse
from tvm_ext.cli.main import run_command

NEON, DOT_PRODUCT = arm.target_of("cortex-a53"), arm.target_of("cortex-a76")


def disassembly(library):
    return subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", library], text=True)


@pytest.mark.parametrize(
    ("name", "target", "instruction"),
    [
        ("tiny_resnet_f32", NEON, "fmla"),
        ("mp_face_detection_short_range", DOT_PRODUCT, "fmla"),
        ("tiny_vww_int8", DOT_PRODUCT, "sdot"),
        ("tiny_kws_int8", NEON, "smlal"),
    ],
)
def test_real_models_match_litert(emulate, tmp_path, name, target, instruction):
    model, library = shared(f"models/{name}.tflite"), tmp_path / "model.so"
    assert run_command(parse(["compile", str(model), "-o", str(library), "--target", target])) == 0
    mod, _ = tvm_ext.load(model)
    assert instruction in disassembly(library)
    for seed in range(4 if "int8" in name else 1):
        inputs = random_inputs(mod, seed=seed)
        _, expected = run_peer(model, inputs)
        scale = max(float(np.abs(array).max()) for array in expected)
        assert_close(
            expected, emulate(library, target, inputs, expected), rtol=0, atol=1e-4 * scale
        )


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        (test_convolution.three_by_threes, NEON),
        (test_matmul.attentions, NEON),
    ],
)
def test_kernels_match_stock_on_the_host(emulate, tmp_path, graph, target):
    checked, library = graph(), tmp_path / "model.so"
    tvm_ext.build(checked.mod, target).export_library(library, cc=arm.COMPILER)
    actual = emulate(library, target, checked.inputs, checked.expected)
    assert_close(checked.expected, actual, rtol=1e-4, atol=1e-4)
