"""What Vela makes of a file alone, beside what it makes of our regions."""

import csv
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tflite
import tvm

import tvm_ext
from tvm_ext.backends.ethos_u import compile_region
from tvm_ext.backends.ethos_u.system import System
from tvm_ext.support import findings


@dataclass(frozen=True)
class Figures:
    host_operators: int  # of the file
    regions: int
    cycles: int
    sram_bytes: int
    flash_bytes: int  # the weights alone
    file_bytes: int  # what TFLite Micro would keep in flash

    def shortfalls(self, vela: "Figures") -> list[str]:
        """The figures that are worse than Vela's own; for its estimates, by over 2%."""
        allowed = {"host_operators": 1, "regions": 1, "cycles": 1.02, "sram_bytes": 1.02}
        return [x for x, most in allowed.items() if getattr(self, x) > most * getattr(vela, x)]


def of_vela(path: Path, backend: str) -> Figures:
    """From its command line and its own output, on the untouched file."""
    system = System.parse(backend)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", str(path), "--output-dir", folder]
        command += ["--accelerator-config", system.accelerator, *system.flags]
        subprocess.run(command, check=True, capture_output=True)
        model = tflite.Model.GetRootAs(content := next(Path(folder).glob("*.tflite")).read_bytes())
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    graph = model.Subgraphs(0)
    codes = (graph.Operators(i).OpcodeIndex() for i in range(graph.OperatorsLength()))
    on_npu = [model.OperatorCodes(code).CustomCode() == b"ethos-u" for code in codes]
    sram, *flash = (
        round(1024 * float(summary[f"{memory}_memory_used"]))
        for memory in ("sram", "on_chip_flash", "off_chip_flash")
    )
    cycles = round(float(summary["cycles_total"]))
    return Figures(on_npu.count(False), sum(on_npu), cycles, sram, sum(flash), len(content))


def of_ours(mod: tvm.IRModule, backend: str) -> tuple[Figures, list[tvm_ext.backends.NpuRegion]]:
    found: dict = {}
    with findings.listening(found.__setitem__):
        optimized = tvm_ext.optimize(mod, backends=[backend])
    regions = [compile_region(optimized[region["name"]]) for region in found["regions"]]
    figures = Figures(
        len({operator["layer"] for operator in found["host_operators"]}),
        len(regions),
        sum(region.cycles for region in regions),
        max((region.sram_bytes for region in regions), default=0),
        sum(region.flash_bytes for region in regions),
        sum(len(region.compiled) for region in regions),
    )
    return figures, regions
