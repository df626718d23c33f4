"""Tensors that are taken apart and put together again."""

from tvm.relay.dataflow_pattern import DFPattern, is_tuple, is_tuple_get_item

from tvm_ext.ir.operators import data_of
from tvm_ext.ir.slices import read_slice
from tvm_ext.simplify import terms
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term


class TakeTupleField(Rule):
    """(a, b)[1] -> b. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return is_tuple_get_item(is_tuple(None))

    def replace(self, root: Term) -> Term | None:
        return root.inputs[0].inputs[root.index]


class UnwrapSinglePartSplit(Rule):
    """split(x) -> (x,), when the split has one part. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of("split")

    def replace(self, root: Term) -> Term | None:
        # Count the results: sections=1 and indices=[] mean the same.
        return terms.tuple_of(root.inputs) if _count(root) == 1 else None


class UnwrapSingleConcatenate(Rule):
    """concatenate((x,)) -> x. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of("concatenate")

    def replace(self, root: Term) -> Term | None:
        return terms.item(root.inputs[0], 0) if _count(root.inputs[0]) == 1 else None


class CancelSplitThenConcatenate(Rule):
    """concatenate(split(x)) -> x, on one axis. Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("concatenate", call_of("split"))

    def replace(self, root: Term) -> Term | None:
        split = root.inputs[0]
        data = split.inputs[0]
        return data if data.type == root.type and _axis(split, root) == _axis(root, root) else None


class RejoinPieces(Rule):
    """concatenate((a, x[:2], x[2:], b)) -> concatenate((a, x, b)).

    The pieces are slices, or parts of a split, that cover x in order. Bit-exact.
    """

    def matches(self) -> DFPattern:
        return call_of("concatenate", is_tuple(None))

    def replace(self, root: Term) -> Term | None:
        axis, fields = _axis(root, root), root.inputs[0].inputs
        joined: list[Term] = []
        run_start, expected = 0, None
        for field in fields:
            piece = _piece(field, axis)
            if piece and piece != expected and piece[1] == 0:
                run_start, expected = len(joined), piece
            joined.append(field)
            if piece is None or piece != expected:
                expected = None
                continue
            whole, end = piece[0], piece[1] + field.shape[axis]
            expected = whole, end
            if end == whole.shape[axis]:
                joined[run_start:], expected = [whole], None
        return root.on(terms.tuple_of(joined)) if len(joined) < len(fields) else None


class CancelConcatenateThenSplit(Rule):
    """split(concatenate((a, b))) -> (a, b), when it cuts where they were joined. Bit-exact."""

    def matches(self) -> DFPattern:
        return call_of("split", call_of("concatenate"))

    def replace(self, root: Term) -> Term | None:
        joined = root.inputs[0]
        fields = joined.inputs[0]
        same_cuts = fields.type == root.type and _axis(root, joined) == _axis(joined, joined)
        return fields if same_cuts else None


def _count(term: Term) -> int:
    return len(term.type) if isinstance(term.type, tuple) else 0


def _axis(term: Term, tensor: Term) -> int:
    return term.attrs["axis"] % len(tensor.shape)


def _piece(term: Term, axis: int) -> tuple[Term, int] | None:
    """The tensor that `term` is cut from along `axis` alone, and where it starts."""
    if (taken := read_slice(term)) is None:
        return None
    whole, ranges = data_of(term), list(taken)
    if len(term.shape) != len(whole.shape):  # a take that drops its axis, or adds one
        return None
    cut = ranges.pop(axis)
    others = [range(size) for number, size in enumerate(whole.shape) if number != axis]
    return (whole, cut.start) if ranges == others and cut.step == 1 else None


RULES = (
    TakeTupleField,
    UnwrapSinglePartSplit,
    UnwrapSingleConcatenate,
    CancelSplitThenConcatenate,
    RejoinPieces,
    CancelConcatenateThenSplit,
)
