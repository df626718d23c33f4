"""Linking a library into firmware with the example's start-up code, and running it under qemu."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from testbed.firmware.npu import Npu
from testbed.shared_files import ROOT

HERE, EXAMPLE = Path(__file__).parent, ROOT / "examples" / "firmware"
PROGRAMS = "arm-none-eabi-gcc", "qemu-system-arm"
DRIVER_DOUBLE = HERE / "driver_double.c"
_MOST_SECONDS = 240
_ON_MPS2 = "-Wl,--defsym=flash_origin=0x100000,--defsym=sram_origin=0x20100000"


@dataclass(frozen=True)
class Board:
    cpu: str
    triple: str
    machine: str  # qemu's

    @property
    def target(self) -> str:
        return f"llvm -mtriple={self.triple} -mcpu={self.cpu}"

    @property
    def flags(self) -> list[str]:
        abi = "hard" if self.triple.endswith("hf") else "soft"
        return [f"-mcpu={self.cpu}", f"-mfloat-abi={abi}", *[_ON_MPS2] * ("mps2" in self.machine)]


M3 = Board("cortex-m3", "thumbv7m-none-eabi", "mps2-an385")
M4 = Board("cortex-m4", "thumbv7em-none-eabihf", "mps2-an386")
M7 = Board("cortex-m7", "thumbv7em-none-eabihf", "mps2-an500")
M55 = Board("cortex-m55", "thumbv8.1m.main-none-eabihf", "mps3-an547")


@dataclass(frozen=True)
class Run:
    outputs: bytes  # one after the other
    stack_bytes: int
    instructions: int
    errors: list[str]  # of the runs that failed before one succeeded

    def arrays(self, like: Sequence[np.ndarray]) -> list[np.ndarray]:
        ends = np.cumsum([array.nbytes for array in like])
        pieces = np.split(np.frombuffer(self.outputs, "uint8"), ends[:-1])
        return [x.view(y.dtype).reshape(y.shape) for x, y in zip(pieces, like, strict=True)]


def link(board: Board, folder: Path, *sources: str | Path) -> None:
    """Make the folder's firmware.elf of these sources, archives and flags."""
    command: list[str | Path] = ["arm-none-eabi-gcc", *board.flags, "-O2", "-I.", "-nostartfiles"]
    command += ["--specs=rdimon.specs", "-Wl,--gc-sections,--fatal-warnings"]
    command += ["-T", EXAMPLE / "link.ld", EXAMPLE / "startup.c", *sources, "-lm"]
    subprocess.run([*command, "-o", "firmware.elf"], cwd=folder, check=True)


def emulate(board: Board, folder: Path, npu: Npu | None = None) -> str:
    """What the folder's firmware.elf prints. The driver's double finds `npu` behind two pipes."""
    command = ["timeout", str(_MOST_SECONDS), "qemu-system-arm", "-M", board.machine, "-nographic"]
    command += ["-nic", "none", "-semihosting", "-icount", "shift=0", "-kernel", "firmware.elf"]
    (from_board, to_host), (from_host, to_board) = os.pipe(), os.pipe()
    for name, descriptor in (("calls", to_host), ("answers", from_host)):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(f"/dev/fd/{descriptor}")
    with (
        (folder / "printed.txt").open("w") as printed,
        (folder / "qemu.txt").open("w") as complaints,
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=complaints,
            pass_fds=(to_host, from_host),
        ) as qemu,
        open(from_board, "rb") as calls,
        open(to_board, "wb") as answers,
    ):
        os.close(to_host)
        os.close(from_host)
        (npu or Npu([])).serve(calls, answers)
    text = (folder / "printed.txt").read_text()
    if qemu.returncode:
        raise RuntimeError(f"status {qemu.returncode}: {text}{(folder / 'qemu.txt').read_text()}")
    return text


def run(
    board: Board, folder: Path, inputs: Iterable[np.ndarray], npu: Npu | None = None, *flags: str
) -> Run:
    """Of the folder's model.a."""
    (folder / "inputs.bin").write_bytes(b"".join(array.tobytes() for array in inputs))
    link(board, folder, *flags, HERE / "harness.c", *[DRIVER_DOUBLE] * bool(npu), "model.a")
    *errors, figures = emulate(board, folder, npu).splitlines()
    stack_bytes, instructions = map(int, figures.split())
    return Run((folder / "outputs.bin").read_bytes(), stack_bytes, instructions, errors)
