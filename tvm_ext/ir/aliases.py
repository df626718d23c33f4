"""Recognising the Relay operators that move no bytes."""

import math
import re
from collections.abc import Callable, Sequence

from tvm import relay

from tvm_ext.ir.graph import Node, TensorType

# Where each result starts in the first argument, in bytes; None if the operator moves bytes.
Offsets = list[int] | None
_RULES: dict[str | None, Callable[[Node], Offsets]] = {}


def view_offsets(call: Node) -> Offsets:
    rule = _RULES.get(call.op)
    return rule(call) if rule else None


def is_join(call: Node) -> bool:
    """Whether the result is the bytes of the pieces, one after the other."""
    if call.op not in ("concatenate", "stack"):
        return False
    shape = call.tensor.shape
    return math.prod(shape[: call.attrs["axis"] % len(shape)]) == 1


def _rule(*ops: str) -> Callable[[Callable[[Node], Offsets]], Callable[[Node], Offsets]]:
    def register(rule: Callable[[Node], Offsets]) -> Callable[[Node], Offsets]:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_rule("reshape", "reshape_like", "contrib_reverse_reshape", "nn.batch_flatten")
@_rule("squeeze", "expand_dims", "copy", "reinterpret")
@_rule("broadcast_to", "broadcast_to_like", "tile", "repeat")
def _same_bytes(call: Node) -> Offsets:
    source = call.inputs[0].tensor
    same = (source.elements, source.size_bytes) == (call.tensor.elements, call.tensor.size_bytes)
    return [0] if same else None


@_rule("cast", "cast_like")
def _cast(call: Node) -> Offsets:
    return [0] if call.inputs[0].tensor == call.tensor else None


@_rule("transpose")
def _transpose(call: Node) -> Offsets:
    shape = call.inputs[0].tensor.shape
    axes = call.attrs["axes"] or reversed(range(len(shape)))
    moved = [axis % len(shape) for axis in axes if shape[axis] != 1]
    return [0] if moved == sorted(moved) else None


@_rule("layout_transform")
def _layout_transform(call: Node) -> Offsets:
    source = call.inputs[0].tensor
    before = _digits(call.attrs["src_layout"], source.shape)
    after = _digits(call.attrs["dst_layout"], call.tensor.shape)
    return [0] if before is not None and before == after else None


def _digits(layout: str, shape: Sequence[int]) -> list[tuple[str, int, int]] | None:
    """The memory order as (axis, stride along it, extent), without units and needless cuts."""
    letters = re.findall("[A-Za-z]", layout)
    if len(letters) != len(shape):
        return None
    extents = dict(zip(letters, shape, strict=True))
    digits: list[tuple[str, int, int]] = []
    for letter, extent in extents.items():
        axis, stride = letter.upper(), extents.get(letter.lower(), 1) if letter.isupper() else 1
        if extent == 1:
            continue
        if digits and digits[-1][:2] == (axis, stride * extent):
            extent *= digits.pop()[2]
        digits.append((axis, stride, extent))
    return digits


@_rule("split")
def _split(call: Node) -> Offsets:
    source, parts = call.inputs[0].tensor, call.type
    assert isinstance(parts, tuple)
    sizes = [part.size_bytes for part in parts if isinstance(part, TensorType)]
    outer = math.prod(source.shape[: call.attrs["axis"] % len(source.shape)])
    cuts = call.attrs["indices_or_sections"]
    in_order = isinstance(cuts, int) or list(cuts) == sorted(map(abs, cuts))
    if sum(sizes) != source.size_bytes or not in_order or (outer != 1 and len(sizes) != 1):
        return None
    return [sum(sizes[:index]) for index in range(len(sizes))]


@_rule("strided_slice")
def _strided_slice(call: Node) -> Offsets:
    shape, attrs = call.inputs[0].tensor.shape, call.attrs
    begins = [0] * len(shape)
    strides = attrs["strides"] if attrs["slice_mode"] == "end" else ()
    axes = range(len(shape)) if attrs["axes"] is None else attrs["axes"]
    if any(stride is None or stride <= 0 for stride in strides or ()):
        return None
    if any(s != 1 and call.tensor.shape[a] != 1 for a, s in zip(axes, strides or (), strict=False)):
        return None
    for axis, begin in zip(axes, attrs["begin"], strict=False):
        if not isinstance(begin, int) or axis < 0:
            return None
        begins[axis] = max(begin + shape[axis], 0) if begin < 0 else begin
    return _box(call.inputs[0].tensor, begins, call.tensor.shape)


@_rule("slice_like")
def _slice_like(call: Node) -> Offsets:
    return _box(call.inputs[0].tensor, [0] * len(call.tensor.shape), call.tensor.shape)


@_rule("take")
def _take_one(call: Node) -> Offsets:
    source, index, axis = call.inputs[0].tensor, call.inputs[1], call.attrs["axis"]
    if not isinstance(index.expr, relay.Constant) or index.tensor.elements != 1:
        return None
    if axis is None or call.attrs["batch_dims"]:
        return None
    begins, extents = [0] * len(source.shape), list(source.shape)
    begins[axis], extents[axis] = int(index.value.item()), 1
    return _box(source, begins, extents)


def _box(source: TensorType, begins: Sequence[int], extents: Sequence[int]) -> Offsets:
    """The offset of a box of the tensor, if it lies inside and is contiguous."""
    offset, partial = 0, False
    stride = TensorType((), source.dtype).size_bytes
    for whole, begin, extent in reversed(list(zip(source.shape, begins, extents, strict=True))):
        if begin < 0 or begin + extent > whole or (partial and extent != 1):
            return None
        partial = partial or extent != whole
        offset += begin * stride
        stride *= whole
    return [offset]
