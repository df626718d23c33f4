"""Running Arm's Vela compiler."""

import csv
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.support.errors import Error, explained, import_extra

DEFAULT_ACCELERATOR = "ethos-u55-128"
MEMORY_MODE = "Shared_Sram"
# Arm's example systems, in Vela's Arm/vela.ini, that keep weights in flash and tensors in SRAM.
SYSTEMS = {
    f"ethos-{family}-{macs}": system
    for family, system, sizes in (
        ("u55", "Ethos_U55_High_End_Embedded", (32, 64, 128, 256)),
        ("u65", "Ethos_U65_Embedded", (256, 512)),
        ("u85", "Ethos_U85_SYS_Flash_High", (128, 256, 512, 1024, 2048)),
    )
    for macs in sizes
}


@dataclass(frozen=True)
class Compilation:
    tflite: bytes
    cycles: int  # Vela's estimate
    sram_bytes: int
    flash_bytes: int


def version() -> str:
    vela = import_extra("ethosu.vela", extra="ethos-u", purpose='the back end "ethos-u"')
    return str(vela.__version__)


# The partitioner compiles a region to see what Vela accepts, and the code generator asks again.
@functools.lru_cache(maxsize=64)
def compile_model(model: bytes, accelerator: str) -> Compilation:
    """Vela runs in a process of its own, as it prints, and may abort on what it cannot map."""
    remedy = 'Reinstall the "ethos-u" extra, or build without this back end.'
    with (
        explained(f"Vela failed for {accelerator}", remedy),
        tempfile.TemporaryDirectory() as folder,
    ):
        Path(folder, "region.tflite").write_bytes(model)
        options = {
            "--accelerator-config": accelerator,
            "--config": "Arm/vela.ini",
            "--system-config": SYSTEMS[accelerator],
            "--memory-mode": MEMORY_MODE,
            "--output-dir": folder,
        }
        command = [sys.executable, "-m", "ethosu.vela", str(Path(folder, "region.tflite"))]
        command += [word for pair in options.items() for word in pair]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last = ["no message", *(done.stdout + done.stderr).strip().splitlines()][-1]
            raise Error(
                f"Vela failed for {accelerator} with status {done.returncode}: "
                f"{last.rstrip('.')}. {remedy}"
            )
        table = Path(folder, f"region_summary_{SYSTEMS[accelerator]}.csv").read_text()
        (summary,) = csv.DictReader(table.splitlines())
        return Compilation(
            Path(folder, "region_vela.tflite").read_bytes(),
            cycles=round(float(summary["cycles_total"])),
            sram_bytes=round(float(summary["sram_memory_used"]) * 1024),
            flash_bytes=round(float(summary["off_chip_flash_memory_used"]) * 1024),
        )
