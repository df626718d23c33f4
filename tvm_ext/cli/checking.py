"""Comparing a library's values with a reference."""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import tvm

from tvm_ext.checking.comparison import (
    difference,
    largest_error,
    proves_nothing,
    reordering,
)
from tvm_ext.checking.peers import run_peer
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.fixed_inputs import models_inputs
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.support.errors import Error

# Where floats are rounded to 8 bits, a last bit moves a value by a step, and later layers see it.
_ROUNDED_TOLERANCE = 5e-2
Runner = Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]


def check(
    runners: Sequence[Runner],
    trials: Iterable[tuple[tvm.IRModule, Mapping[str, np.ndarray]]],
    options: Namespace,
) -> str:
    """A sentence on how each runner's outputs compare with the reference's, on all the inputs."""
    errors, name, obstacle = [], "", ""
    for mod, inputs in trials:
        results = [run(inputs) for run in runners]
        try:
            name, expected = _reference(inputs, mod, options.model, options.signature)
        except Error as refusal:
            obstacle = f"no reference runs this model ({refusal})"
            continue
        if proves_nothing(expected):
            obstacle = f"{name} gives only NaN on these inputs. Give others with --input."
            continue
        tolerance = partial(reordering, at_least=_ROUNDED_TOLERANCE if _rounds_floats(mod) else 0)
        for outputs in results:
            if found := difference(expected, outputs, tolerance):
                raise Error(
                    f"{options.model}: against {name}, {found}. Nothing was written. If random "
                    "inputs do not suit the model, give real ones with --input; --no-check skips "
                    "the check."
                )
        errors.append(max(largest_error(expected, outputs) for outputs in results))
    if not errors:
        return f"Not checked: {obstacle}"
    shapes = f" at {len(errors)} shapes" * (len(errors) > 1)
    gist = f"largest error {max(errors):.1e}" if max(errors) else "equal values"
    rest = f" Others were not checked: {obstacle}" * bool(obstacle)
    return f"Checked against {name}{shapes}: {gist}.{rest}"


def _reference(
    inputs: Mapping[str, np.ndarray], mod: tvm.IRModule, path: Path, signature: str | None
) -> tuple[str, list[np.ndarray]]:
    with contextlib.suppress(Exception):  # not installed, or it lacks an operator
        return run_peer(path, models_inputs(mod["main"], inputs), signature)
    return "unoptimised TVM", evaluate(mod, inputs)


def _rounds_floats(mod: tvm.IRModule) -> bool:
    """Integer TFLite models are bit-exact; other quantized ones round float results."""
    graph = Graph.of(mod["main"].body)
    if arithmetic_of(mod["main"]) is Arithmetic.LITERT and not graph.calls("round"):
        return False
    return bool(graph.calls("qnn.quantize", "round"))
