"""Arithmetic that can go, or shrink, without changing a value."""

import numpy as np
from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, is_constant, wildcard

from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.operators import NUMPY_DTYPES, fits_numpy
from tvm_ext.simplify import terms
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term

_BROADCASTING = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "power")
_FILLS = ("broadcast_to", "full", "zeros", "ones")


class MergeCasts(Rule):
    """cast(cast(x)) -> cast(x), when the type in between holds every value of x. Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("cast", call_of("cast"))

    def replace(self, root: Term) -> Term | None:
        data = root.inputs[0].inputs[0]
        first, middle, last = (term.tensor.dtype for term in (data, root.inputs[0], root))
        # An integer wraps into a narrower one; by way of a float it would not.
        wraps = "int" in first and "float" in middle and "int" in last and not _holds(last, first)
        return root.on(data) if _holds(middle, first) and not wraps else None


class DropNeutralOperand(Rule):
    """x * 1, x / 1, x - 0, x + 0 -> x, when the constant does not broadcast x.

    Bit-exact, but that -0.0 + 0 stays -0.0, as it does in TVM's own code for a scalar 0.
    """

    def matches(self) -> DFPattern:
        on_right = call_of(("add", "subtract", "multiply", "divide"), wildcard(), is_constant())
        return on_right | call_of(("add", "multiply"), is_constant(), wildcard())

    def replace(self, root: Term) -> Term | None:
        data, operand = root.inputs if root.inputs[1].is_constant else root.inputs[::-1]
        if not operand.is_array or not operand.value.size:
            return None
        neutral = 0 if root.op in ("add", "subtract") else 1
        if operand.value.flat[0] != neutral or (operand.value != neutral).any():
            return None
        return data if data.type == root.type and not _is_fixed_point_step(root, data) else None


class DropNeutralScalar(DropNeutralOperand):
    """The same for a scalar alone. A tensor may be a weight that the next training changes."""

    def replace(self, root: Term) -> Term | None:
        is_scalar = all(not x.shape for x in root.inputs if x.is_constant)
        return super().replace(root) if is_scalar else None


class DropIdleClip(Rule):
    """clip(x) -> x, when x is an integer whose type lies within the bounds. Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("clip")

    def replace(self, root: Term) -> Term | None:
        data, dtype = root.inputs[0], root.tensor.dtype
        if data.op == "cast" and _holds(dtype, data.inputs[0].tensor.dtype):
            dtype = data.inputs[0].tensor.dtype
        if "int" not in dtype or dtype not in NUMPY_DTYPES:
            return None
        limits = np.iinfo(dtype)
        is_idle = root.attrs["a_min"] <= limits.min and limits.max <= root.attrs["a_max"]
        return data if is_idle else None


class DropRepeatedClamp(Rule):
    """relu(relu(x)) -> relu(x); so too any relu or clip of a value within its bounds. Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of(("nn.relu", "clip"), call_of(("nn.relu", "clip")))

    def replace(self, root: Term) -> Term | None:
        (low, high), (inner_low, inner_high) = (
            (term.attrs.get("a_min", 0), term.attrs.get("a_max", np.inf))
            for term in (root, root.inputs[0])
        )
        return root.inputs[0] if low <= inner_low <= inner_high <= high else None


class BroadcastImplicitly(Rule):
    """x + broadcast_to(y) -> x + y and x + full(c) -> x + c, when the shape stays. Bit-exact."""

    def matches(self) -> DFPattern:
        fill = call_of(_FILLS)
        return call_of(_BROADCASTING, fill, wildcard()) | call_of(_BROADCASTING, wildcard(), fill)

    def replace(self, root: Term) -> Term | None:
        left, right = root.inputs
        for operands in ((left, _before_fill(right)), (_before_fill(left), right)):
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
            if operands != root.inputs and shape == root.shape:
                return root.on(*operands)
        return None


class ConcretizeLike(Rule):
    """reshape_like(x, y) -> reshape(x), and so on: y is no longer computed for its type alone.

    Bit-exact.
    """

    def matches(self) -> DFPattern:
        stems = ("reshape", "broadcast_to", "collapse_sum", "cast", "slice")
        return call_of(f"{stem}_like" for stem in (*stems, "zeros", "ones", "full"))

    def replace(self, root: Term) -> Term | None:
        data, result = root.inputs[0], root.tensor
        shape, dtype = list(result.shape), result.dtype
        match root.op:
            case "reshape_like":
                return terms.reshape(data, shape)
            case "cast_like":
                return terms.call(relay.cast, data, result=result, dtype=dtype)
            case "broadcast_to_like":
                return terms.call(relay.broadcast_to, data, result=result, shape=shape)
            case "slice_like":
                origin = [0] * len(shape)
                return terms.call(relay.strided_slice, data, result=result, begin=origin, end=shape)
            case "collapse_sum_like":
                extents = terms.constant(np.array(shape, np.int32))
                made = terms.call(lambda x: relay.collapse_sum_to(x, shape), data, result=result)
                return made.on(data, extents)
            case "full_like":
                fill = root.inputs[1]
                return terms.call(relay.full, fill, result=result, shape=shape, dtype=dtype)
        make = relay.zeros if root.op == "zeros_like" else relay.ones
        return terms.call(make, result=result, shape=shape, dtype=dtype)


def _holds(wide: str, narrow: str) -> bool:
    """Whether every value of one dtype is exactly a value of the other."""
    if not {wide, narrow} <= NUMPY_DTYPES:
        return False
    return np.can_cast(narrow, wide) and not ("int64" in narrow and "float" in wide)


def _is_fixed_point_step(root: Term, data: Term) -> bool:
    """Whether this is a step of lowered int8 code, which kernels match even if it is neutral."""
    if root.tensor.dtype == "int16":
        return root.op == "subtract" and data.op == "cast"
    if root.tensor.dtype == "int64" and root.op == "add" and data.op == "multiply":
        return data.inputs[0].op == "cast"
    return root.tensor.dtype == "int64" and root.op == "multiply" and data.op == "cast"


def _before_fill(term: Term) -> Term:
    if term.op not in _FILLS or not term.is_static:
        return term
    if term.inputs:
        data, dtype = term.inputs[0], term.tensor.dtype
        if data.tensor.dtype == dtype:
            return data
        return terms.call(relay.cast, data, result=TensorType(data.shape, dtype), dtype=dtype)
    if not fits_numpy(term.type):
        return term
    return terms.constant(np.array(term.op == "ones", term.tensor.dtype))


RULES = (
    MergeCasts,
    DropIdleClip,
    DropRepeatedClamp,
    BroadcastImplicitly,
    ConcretizeLike,
)
