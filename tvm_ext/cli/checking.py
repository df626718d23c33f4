"""Comparing a library's values with a reference."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tvm

from tvm_ext.checking.comparison import (
    Mismatch,
    difference,
    largest_error,
    proves_nothing,
    reordering,
)
from tvm_ext.checking.peers import run_peer
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.support.errors import Error

# Where floats are rounded to 8 bits, a last bit moves a value by a step, and later layers see it.
_ROUNDED_TOLERANCE = 5e-2


def check(
    outputs: Sequence[np.ndarray],
    inputs: Mapping[str, np.ndarray],
    mod: tvm.IRModule,
    path: Path,
    signature: str | None = None,
) -> str:
    """A sentence on how the outputs compare with the reference's; `Mismatch` if they differ."""
    try:
        name, expected = _reference(inputs, mod, path, signature)
    except Error as refusal:
        return f"Not checked: no reference runs this model ({refusal})"
    if proves_nothing(expected):
        return f"Not checked: {name} gives only NaN on these inputs. Give others with --input."
    tolerance = partial(reordering, at_least=_ROUNDED_TOLERANCE if _rounds_floats(mod) else 0)
    if found := difference(expected, outputs, tolerance):
        raise Mismatch(f"against {name}, {found}.")
    error = largest_error(expected, outputs)
    return f"Checked against {name}: {f'largest error {error:.1e}' if error else 'equal values'}."


def _reference(
    inputs: Mapping[str, np.ndarray], mod: tvm.IRModule, path: Path, signature: str | None
) -> tuple[str, list[np.ndarray]]:
    with contextlib.suppress(Exception):  # not installed, or it lacks an operator
        return run_peer(path, inputs, signature)
    return "unoptimised TVM", evaluate(mod, inputs)


def _rounds_floats(mod: tvm.IRModule) -> bool:
    """Integer TFLite models are bit-exact; other quantized ones round float results."""
    graph = Graph.of(mod["main"].body)
    if arithmetic_of(mod["main"]) is Arithmetic.LITERT and not graph.calls("round"):
        return False
    return bool(graph.calls("qnn.quantize", "round"))
