"""Chains of reshapes, transposes and repacks."""

import re

from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, wildcard

from tvm_ext.ir.numpy_moves import RESHAPES, layout_axes, permutation
from tvm_ext.simplify import element_order, terms
from tvm_ext.simplify.element_order import Order
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term

_LOOK_BACK = 8  # operators; a bound keeps long chains linear


class MergeReshapes(Rule):
    """reshape(reshape(x)) -> reshape(x); squeeze, flatten and their kin too. Bit-exact."""

    def matches(self) -> DFPattern:
        inner = call_of(RESHAPES)
        unary = [op for op in RESHAPES if op != "reshape_like"]
        return call_of(unary, inner) | call_of("reshape_like", inner, wildcard())

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        return terms.reshape(inner.inputs[0], root.shape) if inner.is_static else None


class MergeTransposes(Rule):
    """transpose(transpose(x)) -> transpose(x). Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("transpose", call_of("transpose"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        first = _axes(inner)
        axes = [first[axis] for axis in _axes(root)]
        return terms.call(relay.transpose, inner.inputs[0], result=root.type, axes=axes)


class MergeRepacks(Rule):
    """layout_transform(layout_transform(x)) -> layout_transform(x).

    The first must not pad, as its zeros would be data to the second. Bit-exact.
    """

    def matches(self) -> DFPattern:
        return call_of("layout_transform", call_of("layout_transform"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        if not inner.is_static or inner.tensor.elements != inner.inputs[0].tensor.elements:
            return None
        # The two may name the axes between them differently.
        written, read = inner.attrs["dst_layout"], root.attrs["src_layout"]
        pairs = zip(_parts(written), _parts(read), strict=True)
        names = {old[-1]: new[-1] for old, new in pairs if old.isupper() and new.isupper()}
        names |= {old.lower(): new.lower() for old, new in names.items()}
        rename = str.maketrans(names)
        source = inner.attrs["src_layout"]
        if written.translate(rename) != read or not {*filter(str.isupper, source)} <= {*names}:
            return None
        return _repack(inner.inputs[0], source.translate(rename), root.attrs["dst_layout"], root)


class MergeTransposeThenRepack(Rule):
    """layout_transform(transpose(x)) -> layout_transform(x). Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("layout_transform", call_of("transpose"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        by_axis = sorted(zip(_axes(inner), _parts(root.attrs["src_layout"]), strict=True))
        source = "".join(part for _, part in by_axis)
        return _repack(inner.inputs[0], source, root.attrs["dst_layout"], root)


class MergeRepackThenTranspose(Rule):
    """transpose(layout_transform(x)) -> layout_transform(x). Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("transpose", call_of("layout_transform"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        parts = _parts(inner.attrs["dst_layout"])
        target = "".join(parts[axis] for axis in _axes(root))
        return _repack(inner.inputs[0], inner.attrs["src_layout"], target, root)


class ReshapeWhereNothingMoves(Rule):
    """transpose(x) or layout_transform(x) -> reshape(x), when every element keeps its place.

    That holds where only axes of size one move, and for a chain of transposes, repacks and
    reshapes whose moves cancel. Bit-exact.
    """

    def matches(self) -> DFPattern:
        return call_of(("transpose", "layout_transform"))

    def replace(self, root: Term) -> Term | None:
        elements = root.tensor.elements
        term, order = root, element_order.original(elements)
        for _ in range(_LOOK_BACK if elements else 0):
            if (undone := _undo(term, order)) is None:
                break
            term, order = term.inputs[0], undone
            if order == element_order.original(elements):
                return terms.reshape(term, root.shape)
        return None


def _axes(transpose: Term) -> tuple[int, ...]:
    return permutation(transpose.attrs, len(transpose.shape))


def _parts(layout: str) -> list[str]:
    return re.findall(r"\d*\D", layout)


def _repack(data: Term, source: str, target: str, like: Term) -> Term | None:
    """A `layout_transform`, if both layouts are of the usual form: blocks come last."""
    for layout in (source, target):
        if not layout_axes(layout) or not re.fullmatch(r"[A-Z]+(\d+[a-z])*", layout):
            return None
    return terms.call(
        relay.layout_transform, data, result=like.type, src_layout=source, dst_layout=target
    )


def _undo(term: Term, order: Order) -> Order | None:
    """Carry an order from a term's result back to its input, if the term only rearranges."""
    if term.op not in (*RESHAPES, "transpose", "layout_transform") or not term.is_static:
        return None
    if term.op in RESHAPES:
        return order
    if term.op == "transpose":
        axes = _axes(term)
        return element_order.transposed(order, term.shape, [*map(axes.index, range(len(axes)))])
    data = term.inputs[0]
    source, target = layout_axes(term.attrs["src_layout"]), layout_axes(term.attrs["dst_layout"])
    if not source or not target or data.tensor.elements != term.tensor.elements:
        return None
    if {*filter(str.isupper, source)} != {*filter(str.isupper, target)}:
        return None
    # Sorted, each axis is followed by its block: the order of the unpacked tensor.
    unpacking, unpacked = (sorted(axes, key=lambda x: (x.upper(), x)) for axes in (target, source))
    plain = element_order.transposed(order, term.shape, [*map([*target].index, unpacking)])
    if plain is None:
        return None
    extents = dict(zip(source, data.shape, strict=True))
    shape = [extents[letter] for letter in unpacked]
    return element_order.transposed(plain, shape, [*map(unpacked.index, source)])


RULES = (
    MergeReshapes,
    MergeTransposes,
    MergeRepacks,
    MergeTransposeThenRepack,
    MergeRepackThenTranspose,
    ReshapeWhereNothingMoves,
)
