"""Comparing a library's values with a reference."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm

from tvm_ext.checking.deviation import largest_error, proves_nothing, tolerance
from tvm_ext.checking.equivalence import Mismatch, evaluate
from tvm_ext.cli.arrays import spelled
from tvm_ext.cli.peers import open_peer
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.support.errors import Error

# Where floats are rounded to 8 bits, a last bit moves a value by a step, and later layers see it.
_ROUNDED_TOLERANCE = 5e-2


def check(
    outputs: Sequence[np.ndarray], inputs: Mapping[str, np.ndarray], mod: tvm.IRModule, path: Path
) -> str:
    """A sentence on how the outputs compare with the reference's; `Mismatch` if they differ."""
    try:
        name, expected = _reference(inputs, mod, path)
    except Error as refusal:
        return f"Not checked: no reference runs this model ({refusal})"
    if len(expected) != len(outputs):
        raise Mismatch(f"the library has {len(outputs)} outputs, and {name} {len(expected)}.")
    if proves_nothing(expected):
        return f"Not checked: {name} gives only NaN on these inputs. Give others with --input."
    slack = _ROUNDED_TOLERANCE if _rounds_floats(mod) else 0
    for number, (want, got) in enumerate(zip(expected, outputs, strict=True)):
        if spelled(want) != spelled(got):
            raise Mismatch(f"output {number} is {spelled(got)}, and in {name} {spelled(want)}.")
        if (error := largest_error([want], [got])) > max(tolerance(want), slack):
            raise Mismatch(f"output {number} differs from {name} by {error:.2g} of its range.")
    error = largest_error(expected, outputs)
    return f"Checked against {name}: {f'largest error {error:.1e}' if error else 'equal values'}."


def _reference(
    inputs: Mapping[str, np.ndarray], mod: tvm.IRModule, path: Path
) -> tuple[str, list[np.ndarray]]:
    with contextlib.suppress(Exception):  # not installed, or it lacks an operator
        peer = open_peer(path, reference=True)
        return peer.name, [np.asarray(output) for output in peer.run(inputs)]
    return "unoptimised TVM", evaluate(mod, inputs)


def _rounds_floats(mod: tvm.IRModule) -> bool:
    """Integer TFLite models are bit-exact; other quantized ones round float results."""
    graph = Graph(mod["main"].body)
    if arithmetic_of(mod["main"]) is Arithmetic.LITERT and not graph.calls("round"):
        return False
    return bool(graph.calls("qnn.quantize", "round"))
