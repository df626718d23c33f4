"""A .tflite file as firmware, beside LiteRT."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tvm_ext
from testbed import firmware
from tests.frontend.tflite_files import spanning_inputs
from tests.standalone.support import output_of
from tvm_ext import backends
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.peers import run_litert
from tvm_ext.codegen.standalone import Standalone


@dataclass(frozen=True)
class Built:
    board: firmware.Board
    standalone: Standalone
    regions: list
    inputs: dict
    expected: list

    @property
    def folder(self) -> Path:
        return self.standalone.library.parent

    def run_like_litert(self, npu=None, *flags, tolerance=0):
        ran = firmware.run(self.board, self.folder, self.inputs.values(), npu, *flags)
        assert_close(self.expected, ran.arrays(self.expected), rtol=0, atol=tolerance)
        return ran

    def sections(self):
        """Of the linked firmware, as GNU's tools see them: the addresses by name."""
        rows = map(
            str.split,
            output_of("arm-none-eabi-size", "-A", self.folder / "firmware.elf").splitlines(),
        )
        return {
            row[0]: range(int(row[2]), int(row[2]) + int(row[1]))
            for row in rows
            if row[:1] and row[0][0] == "."
        }

    def needed_symbols(self):
        listed = output_of("arm-none-eabi-nm", "-uj", self.standalone.library).split()
        return {name for name in listed if not name.startswith(("tvm_ext_", "__aeabi_"))}


def build(path, folder, board=firmware.M55, backend=None):
    mod, _ = tvm_ext.load(path)
    with backends.collecting_regions() as regions:
        standalone = tvm_ext.build_standalone(
            mod, folder / "model.a", board.target, backends=[backend] if backend else []
        )
    inputs = spanning_inputs(mod, np.random.default_rng(0))
    return Built(board, standalone, regions, inputs, run_litert(path.read_bytes(), inputs))
