"""Running a table's cases in each way, and holding each value to the references'."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tvm

import tvm_ext
from tests.support import calls, run
from tvm_ext.ir.graph import Graph
from tvm_ext.ir.passes import PREFIX

# All cases take minutes to compile, so each dtype and way gets another share of them by default.
RUNS_ALL = bool(os.environ.get("TVM_EXT_ALL_EXTREMES"))
_PINNED_DTYPES = ("float32", "uint8", "int32")


@dataclass(frozen=True)
class Case:
    line: str
    atol: float = 0.0  # where the definition itself cancels digits
    any_zero: bool = False  # the sign of a zero is not defined
    kinds: str = "fiub"  # of the dtypes on which the runtime means what the format says
    pinned: bool = False  # stock TVM is wrong here, so TVM's share always has it
    numpy: Callable | None = None  # a second reference, from the operands


def each(pattern, names, **facts):
    return [Case(pattern.replace("#", name), **facts) for name in names.split()]


def ours(mod, params, inputs):
    return run(tvm_ext.build(mod, params=params), inputs)


def tvms(mod, params, inputs):
    with tvm.transform.PassContext(disabled_pass=[PREFIX + "SelectKernels"]):
        return ours(mod, params, inputs)


def folded(mod, params, inputs):
    constants = tvm_ext.optimize(mod, params=params | inputs)
    if calls(constants):  # what would grow by folding stays
        return ours(constants, {}, {})
    result = Graph(constants["main"].body).result
    return [field.value for field in result.inputs or [result]]


def share(cases, dtype, way, *, every, turn):
    """One case in `every`, by turns."""
    has_pinned = dtype in _PINNED_DTYPES and way is tvms
    return [
        case
        for number, case in enumerate(cases)
        if np.dtype(dtype).kind in case.kinds
        and (RUNS_ALL or (number + turn) % every == 0 or (case.pinned and has_pinned))
    ]


def assert_right(path, way, inputs, expected):
    """`expected` has a case and its references' values for each output of the file."""
    mod, params = tvm_ext.load(path)
    outputs = way(mod, params, inputs)
    found = [
        f"{case.line}: {text}"
        for (case, references), got in zip(expected, outputs, strict=True)
        if (text := _departure(case, got, references))
    ]
    assert not found, "\n".join(found)


def _departure(case, got, references):
    """The first values that no reference gives. Where the references differ, each is right."""
    want = references[0]
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} in place of {want.dtype}{want.shape}"
    right = np.any([_agrees(case, got, reference) for reference in references], axis=0)
    return "; ".join(
        f"{got[at]} at {list(map(int, at))}, not {' or '.join(str(r[at]) for r in references)}"
        for at in map(tuple, np.argwhere(~right)[:3])
    )


@np.errstate(all="ignore")
def _agrees(case, got, want):
    if got.dtype.kind != "f":
        return got == want
    rtol = 4e-3 if got.dtype == np.float16 else 1e-5
    atol = case.atol + 4 * float(np.finfo(got.dtype).tiny)
    close = np.isclose(got.astype(float), want.astype(float), rtol, atol, equal_nan=True)
    other_zero = (got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want))
    return close if case.any_zero or case.atol else close & ~other_zero
