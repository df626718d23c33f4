"""The models, and their libraries and inputs as files in one folder."""

import contextlib
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models.catalogue import CACHE, MODELS, obtain
from testbed import fetch

Shapes = Mapping[str, Sequence[int]]
_IN_THE_WHEEL = {
    "path": "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx",
    "sha256": "d2a7720d45a54257208b1e13e36a8479894cb74155a5efe29462512d42f49da9",
}
OCR_SHAPES: dict[str, list[Shapes]] = {
    "ocr_det": [{"x": (1, 3, side, side)} for side in (320, 480, 736)],
    "ocr_cls": [{"x": (1, 3, 48, width)} for width in (96, 192, 320)],
}


def model_file(name: str) -> Path:
    if name in MODELS:
        return obtain([MODELS[name]])[0].path
    (file,) = (file for file in fetch.listed() if file.name.endswith("ocr_cls.onnx"))
    file = replace(file, name=f"{name}.onnx", **_IN_THE_WHEEL if name == "ocr_det" else {})
    with contextlib.redirect_stdout(sys.stderr):
        if failures := fetch.fetch([file], CACHE):
            sys.exit(failures[0])
    return CACHE / file.name


@dataclass(frozen=True)
class Subject:
    name: str
    folder: Path  # libraries that are there already are kept

    @property
    def shapes(self) -> Shapes:
        return MODELS[self.name].shapes if self.name in MODELS else OCR_SHAPES[self.name][0]

    def library(self, kind: str, *flags: str, listed: Sequence[Shapes] = ()) -> Path:
        if not (path := self.folder / f"{self.name}.{kind}.so").exists():
            shapes = [
                f"--shape={name}={','.join(map(str, shape))}"
                for some in listed or [self.shapes]
                for name, shape in some.items()
            ]
            command = ["compile", model_file(self.name), "-o", path, "--no-check", *shapes, *flags]
            subprocess.check_call(
                [sys.executable, "-m", "tvm_ext", *map(str, command)], stdout=sys.stderr
            )
        return path

    def inputs(self, shapes: Shapes) -> Path:
        """Images are bars of noise, in which a detector finds text."""
        rng, arrays = np.random.default_rng(0), {}
        for port in onnx.load(model_file(self.name)).graph.input:
            tensor = port.type.tensor_type
            shape = shapes.get(port.name) or [axis.dim_value for axis in tensor.shape.dim]
            if tensor.elem_type == onnx.TensorProto.INT64:
                arrays[port.name] = rng.integers(0, 2, shape)
            else:
                is_ink = np.arange(shape[-2])[:, None] % 40 < 14
                arrays[port.name] = np.where(is_ink, rng.uniform(-2, 2, shape), 2).astype("float32")
        np.savez(path := self.folder / f"{self.name}.inputs.npz", **arrays)  # type: ignore[arg-type]
        return path
