"""Cross-compiled libraries on TVM's aarch64 runtime under qemu. Values only, never timings."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tvm_ext
from tests.kernels import test_convolution, test_matmul
from tests.support import shared, unavailable
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_peer

COMPILER = "aarch64-linux-gnu-g++"
RUNTIME = Path(sys.prefix, "aarch64", "tvm")
NEON = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a53"
DOT_PRODUCT = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which("qemu-aarch64") and RUNTIME.exists()):
        unavailable("needs ci/system-packages.sh and ci/arm-runtime.sh")
    folder = tmp_path_factory.mktemp("arm")
    includes = ("include", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include")
    subprocess.check_call(
        [
            COMPILER,
            "-std=c++17",
            "-w",
            Path(__file__).with_name("arm_driver.cc"),
            "-o",
            folder / "driver",
            *(f"-I{RUNTIME / include}" for include in includes),
            f"-L{RUNTIME}",
            "-ltvm_runtime",
            f"-Wl,-rpath,{RUNTIME}",
        ]
    )

    def run(library, target, inputs, like):
        for number, array in enumerate(inputs.values()):
            array.tofile(folder / f"input{number}")
        cpu = target.rpartition("=")[2]
        qemu = ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"]
        subprocess.check_call([*qemu, folder / "driver", library, folder, *inputs])
        return [
            np.fromfile(folder / f"output{i}", a.dtype).reshape(a.shape) for i, a in enumerate(like)
        ]

    return run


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
    subprocess.check_call(
        [sys.executable, "-m", "tvm_ext", "compile", model, "-o", library, "--target", target]
    )
    mod, _ = tvm_ext.load(model)
    assert instruction in disassembly(library)
    for seed in range(10 if "int8" in name else 1):
        inputs = random_inputs(mod, seed=seed)
        _, expected = run_peer(model, inputs)
        scale = max(float(np.abs(array).max()) for array in expected)
        assert_close(
            expected, emulate(library, target, inputs, expected), rtol=0, atol=1e-4 * scale
        )


@pytest.mark.parametrize(
    ("graph", "target"),
    [
        (test_convolution.integer_convolutions, DOT_PRODUCT),
        (test_convolution.three_by_threes, NEON),
        (test_matmul.attentions, NEON),
    ],
)
def test_kernels_match_stock_on_the_host(emulate, tmp_path, graph, target):
    checked, library = graph(), tmp_path / "model.so"
    tvm_ext.build(checked.mod, target).export_library(library, cc=COMPILER)
    actual = emulate(library, target, checked.inputs, checked.expected)
    assert_close(checked.expected, actual, rtol=1e-4, atol=1e-4)
