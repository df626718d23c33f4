"""Evaluating the calls whose arguments are known at compile time."""

from collections.abc import Iterator

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.extremes import keep_extremes, needs_respelling
from tvm_ext.ir.graph import Graph, Kind, Node, TensorType, Type, is_static
from tvm_ext.ir.operators import DIVISIONS, TABLE, Value, evaluate_call, fits_numpy, is_pure
from tvm_ext.simplify import terms
from tvm_ext.simplify.terms import Term
from tvm_ext.support import stock

# A result of up to this many elements is small, whatever it is made from.
SMALL_ELEMENTS = 1024
# Any other may be this many times its arguments,
GROWTH = 1.5
# or this many if it is a weight or is padded to blocks: 16 x 16 lanes may hold one value.
PACKING_GROWTH = 256
LARGEST_BLOCK = 64

_WEIGHTED = ("nn.conv", "nn.dense", "nn.contrib_conv", "nn.contrib_depthwise", "nn.contrib_dense")


class Folder:
    """Folds the terms of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._weights = _weight_recipes(graph)

    def folded(self, term: Term, node: Node) -> Term | None:
        """The value of a term that stands for `node`, or None if it is to stay."""
        if term.kind is Kind.ITEM and term.inputs[0].kind is Kind.TUPLE:
            field = term.inputs[0].inputs[term.index]
            return field if field.is_constant else None
        if term.kind is Kind.OTHER and isinstance(node.expr, relay.If) and term.inputs[0].is_array:
            return term.inputs[1 if term.inputs[0].value else 2]
        if term.op in ("shape_of", "ndarray_size"):
            return _extent(term)
        if term.op is None or not all(source.is_constant for source in term.inputs):
            return None
        if term.op.startswith("qnn.") or not is_pure(term.op):
            return None
        if node not in self._weights and _blows_up(term, term.type):
            return None
        if all(fits_numpy(source.type) for source in term.inputs):
            arguments = [_value(source) for source in term.inputs]
            if (value := evaluate_call(term.op, term.attrs, arguments, term.type)) is not None:
                return terms.constant(value)
        return _by_tvm(term)


def _extent(term: Term) -> Term | None:
    data = term.inputs[0].type
    if not isinstance(data, TensorType) or not fits_numpy(term.type):
        return None
    extent = data.shape if term.op == "shape_of" else data.elements
    return terms.constant(np.array(extent, np.int64).astype(term.tensor.dtype).reshape(term.shape))


def _value(term: Term) -> Value:
    return tuple(map(_value, term.inputs)) if term.kind is Kind.TUPLE else term.value


def _by_tvm(term: Term) -> Term | None:
    assert term.op
    # The size of a dynamic result is unknown until it is too late.
    if not term.inputs or (not is_static(term.type) and term.op.startswith(("dyn.", "arange"))):
        return None
    is_float_division = term.op in DIVISIONS and "float" in term.inputs[0].tensor.dtype
    is_safe = term.attrs.get("mode") in ("clip", "wrap") or term.attrs.get("pad_mode") == "constant"
    if term.op in TABLE and TABLE[term.op].may_trap and not (is_float_division or is_safe):
        return None
    try:
        with stock.quiet_and_offline():
            expr = terms.to_relay(term)
            if needs_respelling(term.op):
                expr = keep_extremes(tvm.IRModule.from_expr(expr))["main"].body
            expr = relay.transform.FoldConstantExpr(expr, tvm.IRModule())
    except (tvm.TVMError, AssertionError, NotImplementedError, ValueError):
        return None  # no kernel for this CPU; the target may have one
    value = _read(expr)
    return None if value is None or (term.type is None and _blows_up(term, value.type)) else value


def _read(expr: relay.Expr) -> Term | None:
    if isinstance(expr, relay.Tuple):
        fields = [_read(field) for field in expr.fields]
        return None if None in fields else terms.tuple_of([field for field in fields if field])
    if not isinstance(expr, relay.Constant):
        return None
    term = Term.of(Node(expr, Kind.CONSTANT, ()), ())
    term.type = TensorType(tuple(expr.data.shape), str(expr.data.dtype))
    return term


def _blows_up(term: Term, result: Type) -> bool:
    made = _elements(result)
    if made <= SMALL_ELEMENTS:
        return False
    given = sum(leaf.tensor.elements for leaf in set(_leaves(term)))
    pads_to_blocks = term.op == "layout_transform" or (
        term.op == "nn.pad" and all(sum(pair) < LARGEST_BLOCK for pair in term.attrs["pad_width"])
    )
    return made > given * (PACKING_GROWTH if pads_to_blocks else GROWTH)


def _leaves(term: Term) -> Iterator[Term]:
    for source in term.inputs:
        yield from _leaves(source) if source.kind is Kind.TUPLE else [source]


def _elements(value_type: Type) -> int:
    if isinstance(value_type, tuple):
        return sum(map(_elements, value_type))
    return value_type.elements if value_type else 0


def _weight_recipes(graph: Graph) -> set[Node]:
    """The nodes that make a weight out of constants of a comparable size, in whatever steps."""
    known: set[Node] = set()
    recipes: set[Node] = set()
    for node in graph.nodes:
        if node.kind not in (Kind.VAR, Kind.OTHER) and known.issuperset(node.inputs):
            known.add(node)
        if not (node.op or "").startswith(_WEIGHTED) or len(node.inputs) < 2:
            continue
        weight = node.inputs[1]
        if weight in known and weight.kind is not Kind.CONSTANT and weight not in recipes:
            steps, stack = {weight}, [weight]
            while stack:
                new = set(stack.pop().inputs) - steps
                steps |= new
                stack.extend(new)
            given = sum(_elements(step.type) for step in steps if step.kind is Kind.CONSTANT)
            if max(_elements(step.type) for step in steps) <= PACKING_GROWTH * given:
                recipes |= steps
    return recipes
