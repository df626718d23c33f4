"""Einsum, as a chain of matrix products. TVM's own operator has no fast kernel."""

import math

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    emit,
)
from tvm_ext.support.errors import Error

_ELLIPSIS_LABELS = "".join(chr(0x100 + axis) for axis in range(16))
Term = tuple[Tensor, str]  # a tensor, and a label for each axis


@converts("Einsum")
def einsum(node: Node, *operands: Tensor) -> Tensor:
    left, arrow, result = "".join(node["equation"].split()).partition("->")
    terms = [_term(x, labels) for x, labels in zip(operands, left.split(","), strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    used = "".join(labels for _, labels in terms)
    result = result.replace("...", "".join(c for c in _ELLIPSIS_LABELS if c in used))
    x, labels = terms[0]
    for position, term in enumerate(terms[1:], 2):
        needed = result + "".join(later for _, later in terms[position:])
        x, labels = _product((x, labels), term, needed)
    return _arranged(_summed((x, labels), result), result)


def _term(x: Tensor, labels: str) -> Term:
    """With the ellipsis spelled out, and the diagonal taken where a label repeats."""
    hidden = x.rank - len(labels.replace("...", ""))
    labels = labels.replace("...", _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - hidden :])
    if len(labels) != x.rank:
        raise Error(f"its equation does not fit an operand with {x.rank} axes")
    while label := next((c for c in labels if labels.count(c) > 1), None):
        first, last = labels.index(label), labels.rindex(label)
        x, extent = x.moveaxis(last, -1).moveaxis(first, -2), x.shape[first]
        x = arrays.take(
            x.reshape(*x.shape[:-2], extent**2), arrays.arange(extent) * (extent + 1), -1
        )
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    return x, labels


def _summed(term: Term, needed: str) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return emit(relay.sum, x, axes) if axes else x, "".join(c for c in labels if c in needed)


def _arranged(term: Term, order: str) -> Tensor:
    return term[0].transpose(*map(term[1].index, order))


def _product(a: Term, b: Term, needed: str) -> Term:
    a, b = _summed(a, needed + b[1]), _summed(b, needed + a[1])
    extents: dict[str, int] = {}
    for x, labels in (a, b):
        extents |= {c: n for c, n in zip(labels, x.shape, strict=True) if extents.get(c, 1) == 1}
    batch = "".join(c for c in a[1] if c in b[1] and c in needed)
    inner = "".join(c for c in a[1] if c not in needed)
    rows, columns = ("".join(c for c in x[1] if c not in batch + inner) for x in (a, b))

    def matrices(term: Term, *groups: str) -> Tensor:
        order = "".join(groups)
        x = arrays.broadcast(_arranged(term, order), [extents[c] for c in order])
        return x.reshape(*(math.prod(extents[c] for c in group) for group in groups))

    product = arrays.matmul(matrices(a, batch, rows, inner), matrices(b, batch, inner, columns))
    labels = batch + rows + columns
    return product.reshape(*(extents[c] for c in labels)), labels
