"""Elementwise operators and reductions, spelled in the steps of a formula."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.kernels.emit.formula import SIMPLE
from tvm_ext.kernels.emit.steps import REDUCE
from tvm_ext.kernels.emit.view import Broadcasting, Shape

DTYPES = {"float32", "int8", "uint8", "int16", "int32", "int64"}
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal"}
_FLOAT_ONLY = {"divide", "sqrt", "rsqrt", "floor", "ceil", "round", "power", "nn.leaky_relu"}
_FUNCTIONS = {"exp", "sigmoid", "tanh", "erf"}
_COMBINERS = {"sum": "add", "mean": "add", "max": "maximum", "min": "minimum"}


class Steps(Protocol):
    """Adds a step to a formula and returns its number."""

    def __call__(self, op: str, *arguments: int, dtype: str = "", detail: object = None) -> int: ...

    def number(self, value: float, like: int) -> int: ...


def _clip(step: Steps, node: Node, x: int) -> int:
    low, high = node.attrs["a_min"], node.attrs["a_max"]
    if node.tensor.dtype != "float32":
        limits = np.iinfo(node.tensor.dtype)
        low, high = (int(min(max(bound, limits.min), limits.max)) for bound in (low, high))
    return step("maximum", step("minimum", x, step.number(high, x)), step.number(low, x))


def _leaky(step: Steps, x: int, slope: int) -> int:
    positive = step("greater", x, step.number(0, x), dtype="bool")
    return step("where", positive, x, step("multiply", x, slope))


def _power(step: Steps, node: Node, x: int, _: int) -> int:
    square = step("multiply", x, x)
    return square if node.inputs[1].value.item() == 2 else step("multiply", square, x)


_SPELLED: dict[str, Callable[..., int]] = {
    "cast": lambda step, node, x: step("cast", x, dtype=node.tensor.dtype),
    "clip": _clip,
    "nn.bias_add": lambda step, _, x, bias: step("add", x, bias),
    "nn.leaky_relu": lambda step, node, x: _leaky(step, x, step.number(node.attrs["alpha"], x)),
    "nn.prelu": lambda step, _, x, slope: _leaky(step, x, slope),
    "nn.relu": lambda step, _, x: step("maximum", x, step.number(0, x)),
    "power": _power,
    "rsqrt": lambda step, _, x: step("divide", step.number(1, x), step("sqrt", x)),
}


def _has_our_types(node: Node) -> bool:
    tensors = [n.type for n in (node, *node.inputs)]
    return all(isinstance(t, TensorType) and t.elements for t in tensors)


def is_elementwise(node: Node) -> bool:
    op = node.op or ""
    if not (op in SIMPLE or op in _SPELLED or op in _FUNCTIONS) or not _has_our_types(node):
        return False
    values = node.inputs
    if op == "where":  # formulas cannot load booleans that are computed elsewhere
        condition, *values = node.inputs  # type: ignore[assignment]
        compared = condition.op in COMPARISONS and is_elementwise(condition)
        if not (compared or (condition.kind is Kind.CONSTANT and condition.tensor.dtype == "bool")):
            return False
    if any(value.tensor.dtype not in DTYPES for value in values):
        return False
    if op == "power":
        exponent = node.inputs[1]
        if exponent.kind is not Kind.CONSTANT or exponent.value.reshape(-1).tolist() not in (
            [2],
            [3],
        ):
            return False
    if op in _FLOAT_ONLY or op in _FUNCTIONS:
        return node.tensor.dtype == "float32"
    return node.tensor.dtype in DTYPES or op in COMPARISONS


def input_shape(node: Node, position: int) -> Shape:
    """The shape as which an input broadcasts against the node's own."""
    shape, rank = node.inputs[position].tensor.shape, len(node.tensor.shape)
    if position and node.op in ("nn.bias_add", "nn.prelu", "nn.layer_norm"):
        return shape + (1,) * (rank - 1 - node.attrs["axis"] % rank)
    return shape


def spell(step: Steps, node: Node, arguments: list[int]) -> int:
    op = node.op or ""
    if op in _SPELLED:
        return _SPELLED[op](step, node, *arguments)
    return step(op, *arguments, dtype=node.tensor.dtype)


@dataclass(frozen=True)
class Reduction:
    shape: Shape
    axes: frozenset[int]

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def spreading(self) -> Broadcasting:
        """From the reduced shape back to the whole."""
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        return Broadcasting(kept, self.shape)


NORMALIZATIONS = ("nn.softmax", "nn.layer_norm")  # their result has the input's shape


def read_reduction(node: Node) -> Reduction | None:
    op = node.op or ""
    if not (op in _COMBINERS or op in NORMALIZATIONS or op == "variance" or op.endswith("pool2d")):
        return None
    allowed = ("float32", "int32") if op in ("sum", "max", "min") else ("float32",)
    if not _has_our_types(node) or node.tensor.dtype not in allowed:
        return None
    shape, attrs = node.inputs[0].tensor.shape, node.attrs
    if not shape:
        return None
    if op.endswith("pool2d"):
        letters = re.findall("[A-Za-z]", attrs["layout"])
        axes = [letters.index(letter) for letter in "HW"]
        whole = all(node.tensor.shape[axis] == 1 for axis in axes) and not {"h", "w"} & {*letters}
        if "pool_size" in attrs:
            exact = tuple(attrs["pool_size"]) == tuple(shape[axis] for axis in axes)
            whole = whole and exact and not any(attrs["padding"]) and set(attrs["dilation"]) == {1}
        same_layout = attrs.get("out_layout") in (None, "", attrs["layout"])
        return Reduction(shape, frozenset(axes)) if whole and same_layout else None
    if op in NORMALIZATIONS:
        return Reduction(shape, frozenset([attrs["axis"] % len(shape)]))
    every = frozenset(range(len(shape)))
    if not attrs["axis"]:
        return Reduction(shape, every) if attrs["axis"] is None and not attrs["exclude"] else None
    named = frozenset(axis % len(shape) for axis in attrs["axis"])
    return Reduction(shape, every - named if attrs["exclude"] else named)


def spell_reduction(step: Steps, node: Node, count: int, arguments: list[int]) -> int:
    op, x = node.op or "", arguments[0]

    def mean(value: int, count: int = count) -> int:
        return step("divide", step(REDUCE, value, detail="add"), step.number(count, value))

    def square(value: int) -> int:
        return step("multiply", value, value)

    if op == "nn.softmax":
        weight = step("exp_of_negative", step("subtract", x, step(REDUCE, x, detail="maximum")))
        return step(
            "multiply",
            weight,
            step("divide", step.number(1, x), step(REDUCE, weight, detail="add")),
        )
    if op == "nn.layer_norm":
        centred = step("subtract", x, mean(x))
        spread = step(
            "sqrt", step("add", mean(square(centred)), step.number(node.attrs["epsilon"], x))
        )
        value = step("multiply", centred, step("divide", step.number(1, x), spread))
        value = step("multiply", value, arguments[1]) if node.attrs["scale"] else value
        return step("add", value, arguments[2]) if node.attrs["center"] else value
    if op == "variance":
        return mean(square(step("subtract", x, arguments[1])), count - bool(node.attrs["unbiased"]))
    if op == "mean" or "avg" in op:
        return mean(x)
    return step(REDUCE, x, detail=_COMBINERS.get(op, "maximum"))
