"""Running AArch64 libraries on TVM's own runtime, under qemu."""

import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

COMPILER = "aarch64-linux-gnu-g++"
RUNTIME = Path(sys.prefix, "aarch64", "tvm")
SYSTEM = Path("/usr/aarch64-linux-gnu")
NEEDS = "ci/system-packages.sh and ci/arm-runtime.sh"
# qemu has no model of some cores, but one with the same instructions.
_STAND_INS = {
    "cortex-a55": "cortex-a76",
    "neoverse-v1": "max,sme=off,pauth=off,sve-default-vector-length=32",
}


def is_installed() -> bool:
    return bool(shutil.which(COMPILER) and shutil.which("qemu-aarch64") and RUNTIME.exists())


def target_of(core: str) -> str:
    return f"llvm -mtriple=aarch64-linux-gnu -mcpu={core}"


def qemu(core: str, root: Path = SYSTEM) -> list[str]:
    """The command that emulates a core. Absolute paths are looked up under `root` first."""
    program = shutil.which("qemu-aarch64") or "qemu-aarch64"
    return [program, "-cpu", _STAND_INS.get(core, core), "-L", str(root)]


def build_driver(path: Path) -> Path:
    includes = ("include", "3rdparty/dlpack/include", "3rdparty/dmlc-core/include")
    source = Path(__file__).with_name("arm_driver.cc")
    flags = [*(f"-I{RUNTIME / folder}" for folder in includes), f"-L{RUNTIME}", "-ltvm_runtime"]
    subprocess.check_call(
        [COMPILER, "-std=c++17", "-w", source, "-o", path, *flags, f"-Wl,-rpath,{RUNTIME}"]
    )
    return path


def write_inputs(folder: Path, inputs: Mapping[str, np.ndarray]) -> None:
    for number, array in enumerate(inputs.values()):
        array.tofile(folder / f"input{number}")


def read_outputs(folder: Path, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [
        np.fromfile(folder / f"output{number}", array.dtype).reshape(array.shape)
        for number, array in enumerate(like)
    ]
