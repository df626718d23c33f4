"""Standalone libraries for 32- and 64-bit Arm, linked into a small program and run under qemu."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import tvm_ext
from testbed import arm
from tests.standalone.support import require


@dataclass(frozen=True)
class Machine:
    target: str
    system: str  # Debian's name
    qemu: tuple[str, ...]
    unreported: int = 0  # bits of AT_HWCAP

    def build(self, mod, folder):
        """A function from inputs, and arrays like the outputs, to the outputs."""
        compiler = f"{self.system}-gcc"
        require(compiler, self.qemu[0])
        library, program = folder / "model.a", folder / "run_model"
        tvm_ext.build_standalone(mod, library, self.target)
        source = Path(__file__).with_name("run_model.c")
        flags = [f"-I{folder}", "-static", "-lm", "-lpthread"]
        flags += [f"-DUNREPORTED={self.unreported}", "-Wl,--wrap=getauxval"]
        subprocess.check_call([compiler, source, library, *flags, "-o", program])

        def run(inputs, like):
            arm.write_inputs(folder, inputs)
            shapes = ["".join(f"{n}," for n in array.shape) for array in inputs.values()]
            subprocess.check_call([*self.qemu, program, *shapes], cwd=folder)
            return arm.read_outputs(folder, like)

        return run


def armv7(core, *, dot_product=False):
    target = f"llvm -mtriple=armv7l-linux-gnueabihf -mcpu={core}"
    qemu = ("qemu-arm", "-cpu", "max" if dot_product else core)
    return Machine(target, "arm-linux-gnueabihf", qemu, dot_product << 24)


def aarch64(core):
    return Machine(arm.target_of(core), "aarch64-linux-gnu", tuple(arm.qemu(core)))
