"""Running Arm's Vela compiler."""

import csv
import functools
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tvm_ext.backends.ethos_u.system import System, import_vela
from tvm_ext.support.errors import Error, explained


@dataclass(frozen=True)
class Compilation:
    tflite: bytes
    cycles: int  # Vela's estimate
    sram_bytes: int
    flash_bytes: int
    dram_bytes: int


class Failure(Error):
    """Vela ran, and gave up."""

    def __init__(self, system: System, status: int, complaint: str) -> None:
        super().__init__(
            f"Vela failed for {system.accelerator} with status {status}: {complaint}. "
            'Check the options of the back end, or reinstall the "ethos-u" extra.'
        )
        self.complaint = complaint


def version() -> str:
    return str(import_vela().__version__)


def compile_model(model: bytes, system: System) -> Compilation:
    return _compile(model, system, system.config_texts())


# The partitioner compiles a region to see what Vela accepts, and the code generator asks again.
@functools.lru_cache(maxsize=64)
def _compile(model: bytes, system: System, _config_texts: tuple[str, ...]) -> Compilation:
    """Vela runs in a process of its own, as it prints, and may abort on what it cannot map."""
    remedy = 'Reinstall the "ethos-u" extra, or build without this back end.'
    with (
        explained(f"Vela failed for {system.accelerator}", remedy),
        tempfile.TemporaryDirectory() as folder,
    ):
        (source := Path(folder, "region.tflite")).write_bytes(model)
        command = [sys.executable, "-m", "ethosu.vela", str(source), "--output-dir", folder]
        command += ["--accelerator-config", system.accelerator, *system.flags]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            last = ["no message", *(done.stdout + done.stderr).strip().splitlines()][-1]
            raise Failure(system, done.returncode, last.rstrip("."))
        (table,) = Path(folder).glob("region_summary_*.csv")
        (summary,) = csv.DictReader(table.read_text().splitlines())

        def used(*memories: str) -> int:
            return round(sum(float(summary[f"{m}_memory_used"]) for m in memories) * 1024)

        return Compilation(
            Path(folder, "region_vela.tflite").read_bytes(),
            cycles=round(float(summary["cycles_total"])),
            sram_bytes=used("sram"),
            flash_bytes=used("on_chip_flash", "off_chip_flash"),
            dram_bytes=used("dram"),
        )
