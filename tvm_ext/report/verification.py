"""Finding the first pass that changes a module's values."""

import warnings
from dataclasses import dataclass

import numpy as np

from tvm_ext.checking.comparison import difference, proves_nothing
from tvm_ext.checking.inputs import input_types, random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.modules import as_module
from tvm_ext.ir.passes import typed
from tvm_ext.report.snapshot import Snapshot
from tvm_ext.support.errors import Error, explained

UNTOUCHED, SAME, CHANGED = "module untouched", "same", "changed"


@dataclass(frozen=True)
class _Run:
    snapshot: Snapshot
    inputs: dict[str, np.ndarray]
    outputs: list[np.ndarray]


class Verifier:
    def __init__(self) -> None:
        self.first_change: dict[str, str] | None = None
        self._runs: list[_Run] = []

    def judge(self, name: str, before: Snapshot, after: Snapshot) -> str:
        """One of the three verdicts, or "not checked: " and why."""
        if before.same_as(after):
            return UNTOUCHED
        if self.first_change:
            return "not checked: changed before"
        try:
            expected = self._run(before, None)
            if proves_nothing(expected.outputs):
                raise Error("random inputs give only NaN; bind the weights first")
            actual = self._run(after, expected.inputs)
        except Error as error:
            return f"not checked: {error}"
        if (detail := difference(expected.outputs, actual.outputs)) is None:
            return SAME
        self.first_change = {"pass": name, "detail": detail}
        warnings.warn(f"the pass {name} changes the module's values: {detail}", stacklevel=1)
        return CHANGED

    def _run(self, snapshot: Snapshot, inputs: dict[str, np.ndarray] | None) -> _Run:
        if snapshot.is_lowered:
            raise Error("the module is lowered")
        if snapshot.has_kernels:
            raise Error("the module holds our kernels")
        with explained("TVM cannot type the module", "Check it with InferType."):
            mod = typed(as_module(snapshot.module()))
        for run in reversed(self._runs):
            if (inputs is None or run.inputs is inputs) and _alike(run.snapshot, snapshot):
                return run
        types = input_types(mod)
        if inputs is None:
            earlier = self._runs[-1].inputs if self._runs else None
            fits = earlier is not None and _types_of(earlier) == types
            inputs = earlier if earlier and fits else random_inputs(mod, as_indices=True)
        elif not types.items() <= _types_of(inputs).items():
            raise Error("the pass changes the module's inputs")
        self._runs.append(_Run(snapshot, inputs, evaluate(mod, inputs)))
        # The first is what a Sequential's result is compared with.
        del self._runs[1:-2]
        return self._runs[-1]


def _alike(a: Snapshot, b: Snapshot) -> bool:
    """Many passes copy a module that they leave as it is. The hash sees the last bit of a float."""
    return a.same_as(b) or (a.counts == b.counts and a.digest == b.digest)


def _types_of(inputs: dict[str, np.ndarray]) -> dict[str, TensorType]:
    return {name: TensorType(array.shape, str(array.dtype)) for name, array in inputs.items()}
