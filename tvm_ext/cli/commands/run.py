"""`tvm-ext run`: one inference, on arrays from files."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from tvm_ext.cli.arrays import listed, read_inputs, spelled, write_outputs
from tvm_ext.cli.building import check_outputs
from tvm_ext.cli.library import open_library
from tvm_ext.cli.terminal import Terminal
from tvm_ext.support.errors import Error

_VALUES_SHOWN = 12


def run(options: Namespace, terminal: Terminal) -> None:
    check_outputs(options, options.library, *map(Path, options.input))
    library = open_library(options.library, options.threads)
    inputs = read_inputs(options.input, library.inputs)
    if missing := {name: t for name, t in library.inputs.items() if name not in inputs}:
        raise Error(f"no values for {listed(missing)}. Give NAME=FILE.npy, or a .npz file.")
    outputs = dict(zip(library.outputs, library.run(inputs), strict=True))
    if options.output:
        if options.output.suffix.lower() == ".npy" and len(outputs) != 1:
            raise Error(f"{options.output} cannot hold {len(outputs)} outputs. Name a .npz file.")
        write_outputs(options.output, outputs)
    for name, array in outputs.items():
        terminal.say(f"{name} {spelled(array)}: {_gist(array)}")
    if options.output:
        terminal.say(f"Wrote {options.output}.")


def _gist(array: np.ndarray) -> str:
    if array.size <= _VALUES_SHOWN:
        return " ".join(map(str, array.flat))
    place = [int(index) for index in np.unravel_index(array.argmax(), array.shape)]
    return f"from {array.min()!s} to {array.max()!s}, the largest at {place}"
