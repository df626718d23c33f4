"""Running a program under qemu, and reading which blocks of code it executed how often."""

import re
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.instructions.cores import Core
from testbed import arm

INSTRUCTION_BYTES = 4


@dataclass(frozen=True)
class Block:
    """Instructions up to a branch."""

    address: int
    code: bytes
    runs: int

    @property
    def executed(self) -> int:
        return self.runs * len(self.code) // INSTRUCTION_BYTES


def build_plugin(path: Path) -> Path:
    if "-plugin" not in subprocess.check_output(["qemu-aarch64", "-h"], text=True):
        raise SystemExit(
            "This qemu-aarch64 was built without plugins. Debian's qemu-user has them."
        )
    banner = subprocess.check_output(["qemu-aarch64", "--version"], text=True)
    version = 1 if int(re.findall(r"\d+", banner.partition("version")[2])[0]) < 9 else 2
    source = Path(__file__).with_name("count_blocks.c")
    flags = ["-O2", "-shared", "-fPIC", f"-DAPI_VERSION={version}"]
    subprocess.check_call(["gcc", *flags, source, "-o", path])
    return path


def trace(
    command: Sequence[str | Path], core: Core, folder: Path, *, plugin: Path, system: Path,
    environment: Mapping[str, str],
) -> list[Block]:  # fmt: skip
    """The blocks between the program's last two calls of getppid, the most executed first."""
    root = folder / "root"
    (root / "proc").mkdir(parents=True)
    (root / "proc" / "cpuinfo").write_text(_cpuinfo(core))
    for entry in system.iterdir():
        (root / entry.name).symlink_to(entry)
    emulator: list[str | Path] = [*arm.qemu(core.name, root), "-plugin", plugin]
    done = subprocess.run([*emulator, *command], cwd=folder, env=environment, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed under qemu:\n{done.stderr.decode()[-2000:]}")
    return read_blocks((folder / "blocks").read_text())


def read_blocks(text: str) -> list[Block]:
    """qemu ends a block at a page's end or a length of its own. Such pieces are joined again."""
    runs: Counter[int] = Counter()
    codes: dict[int, bytes] = {}
    blocks = []
    for line in text.splitlines():
        fields = line.split()
        start, count, code = int(fields[0]), int(fields[1]), bytes.fromhex(fields[2])
        if codes.setdefault(start, code) == code:
            runs[start] += count
        else:  # translated again, to another length
            blocks.append(Block(start, code, count))
    for start in sorted(codes):
        code, count = codes[start], runs[start]
        while count and not _branches(code) and runs[end := start + len(code)] >= count:
            runs[end] -= count
            code += codes[end]
        blocks += [Block(start, code, count)] if count else []
    return sorted(blocks, key=lambda block: (-block.executed, block.address))


def _branches(code: bytes) -> bool:
    """Whether the last instruction is in the encoding group of branches and system calls."""
    return int.from_bytes(code[-INSTRUCTION_BYTES:], "little") >> 26 & 0b111 == 0b101


def _cpuinfo(core: Core) -> str:
    """As many processors as the host's /sys says there are, which the peers compare it with."""
    fields = {
        "Features": "fp asimd",
        "CPU implementer": "0x41",
        "CPU architecture": "8",
        "CPU variant": "0x1",
        "CPU part": hex(core.part),
        "CPU revision": "0",
    }
    lines = "".join(f"{name}\t: {value}\n" for name, value in fields.items())
    possible = Path("/sys/devices/system/cpu/possible").read_text()
    last = int(re.findall(r"\d+", possible)[-1])
    return "".join(f"processor\t: {number}\n{lines}\n" for number in range(last + 1))
