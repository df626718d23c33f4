"""Chains of reshapes, transposes and repacks."""

from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, wildcard

from tvm_ext.ir.index_map import Moves, inverse, moved
from tvm_ext.ir.layouts import Layout, letters_of
from tvm_ext.ir.operators import RESHAPES, TRANSFORMS, read_moves
from tvm_ext.ir.operators.numpy_moves import permutation
from tvm_ext.simplify import terms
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
        source, written = _layouts(inner)
        read, target = _layouts(root)
        if not (source and written and read):
            return None
        # The two may name the axes between them differently.
        axes = [axis for axis, block in written.pieces if not block]
        return (
            _repack(inner, source.select(axes), target, root)
            if written.select(axes) == read
            else None
        )


class MergeTransposeThenRepack(Rule):
    """layout_transform(transpose(x)) -> layout_transform(x). Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("layout_transform", call_of("transpose"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        source, target = _layouts(root)
        return _repack(inner, source and source.permuted(inverse(_axes(inner))), target, root)


class MergeRepackThenTranspose(Rule):
    """transpose(layout_transform(x)) -> layout_transform(x). Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("transpose", call_of("layout_transform"))

    def replace(self, root: Term) -> Term | None:
        inner = root.inputs[0]
        source, target = _layouts(inner)
        return _repack(inner, source, target and target.permuted(_axes(root)), root)


class ReshapeWhereNothingMoves(Rule):
    """transpose(x) or layout_transform(x) -> reshape(x), when every element keeps its place.

    That holds where only axes of size one move, and for a chain of transposes, repacks and
    reshapes whose moves cancel. Bit-exact.
    """

    def matches(self) -> DFPattern:
        return call_of(TRANSFORMS)

    def replace(self, root: Term) -> Term | None:
        term = root
        moves: Moves = ()
        for _ in range(_LOOK_BACK):
            if term.op not in (*RESHAPES, *TRANSFORMS) or (own := read_moves(term)) is None:
                break
            term, moves = term.inputs[0], own + moves
            if (view := moved(root.tensor.elements, moves)) and view.is_contiguous:
                return terms.reshape(term, root.shape)
        return None


def _axes(transpose: Term) -> tuple[int, ...]:
    return permutation(transpose.attrs, len(transpose.shape))


def _layouts(repack: Term) -> tuple[Layout | None, Layout | None]:
    source, target = repack.attrs["src_layout"], repack.attrs["dst_layout"]
    return Layout.parse(source), Layout.parse(target, letters_of(source))


def _repack(inner: Term, source: Layout | None, target: Layout | None, root: Term) -> Term | None:
    """One `layout_transform` for both, if its layouts are of the usual form: blocks come last."""
    if not (source and target) or any(b for x in (source, target) for _, b in x.pieces[: x.rank]):
        return None
    texts = {"src_layout": source.spell(target.names), "dst_layout": target.spell(target.names)}
    return terms.call(relay.layout_transform, inner.inputs[0], result=root.type, **texts)


RULES = (
    MergeReshapes,
    MergeTransposes,
    MergeRepacks,
    MergeTransposeThenRepack,
    MergeRepackThenTranspose,
    ReshapeWhereNothingMoves,
)
