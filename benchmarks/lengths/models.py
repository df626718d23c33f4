"""The models, and their libraries as the command line builds them."""

import os
import subprocess
import sys
import tempfile
import venv
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.models.catalogue import CACHE

MINILM, WHISPER = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Built:
    library: Path
    size_ratio: float  # over the model's file
    peak_ratio: float | None  # of the compiler's resident memory; None for a library that was kept


def published(repository: str, file: str) -> Path:
    return Path(hf_hub_download(repository, file))


def exported_smollm2() -> Path:
    if not (path := CACHE / "smollm2.onnx").exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            venv.create(folder, with_pip=True)
            needs = ["torch==2.13.0", "optimum-onnx==0.1.0", "onnxruntime"]
            needs.append("accelerate")  # without it, the tied embedding is written twice
            subprocess.check_call([f"{folder}/bin/pip", "install", "--quiet", *needs])
            export = ["export", "onnx", "--task", "text-generation-with-past", "--model", SMOLLM2]
            subprocess.check_call([f"{folder}/bin/optimum-cli", *export, f"{folder}/out"])
            Path(folder, "out", "model.onnx").replace(path)
    return path


def build(model: Path, library: Path, *flags: str) -> Built:
    """A library that is there already is kept."""
    peak_ratio, file_bytes = None, model.stat().st_size
    if not library.exists():
        command = ["-m", "tvm_ext", "compile", model, "-o", library, "--standalone", *flags]
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"cannot compile {model}")
        peak_ratio = 1024 * usage.ru_maxrss / file_bytes
    return Built(library, library.stat().st_size / file_bytes, peak_ratio)


def up_to(bounds: dict[str, int]) -> list[str]:
    return [f"--up-to={name}={bound}" for name, bound in bounds.items()]
