"""Letting a kernel's result take the address of an input that dies there."""

import bisect
import itertools
from collections.abc import Sequence

from tvm_ext.memory.blocks import Blocks, live_boxes
from tvm_ext.memory.packing import Box
from tvm_ext.memory.program import ALIGNMENT, Compute, Role, Step


def overwrite_dead_inputs(shared: Blocks, steps: Sequence[Step], outputs: Sequence[int]) -> Blocks:
    """The blocks with each result merged into a dying input's, for this order of the steps."""
    blocks = shared.fork()
    boxes = {
        block: sorted(found, key=_upper)
        for block, found in live_boxes(blocks, steps, outputs).items()
    }
    for time, step in enumerate(steps):
        for position in step.overwritable:
            if _overwrite(blocks, boxes, step, position, time):
                break
    return blocks


def _upper(box: Box) -> int:
    return box.upper


def _overwrite(
    blocks: Blocks, boxes: dict[int, list[Box]], step: Step, position: int, time: int
) -> bool:
    source, (result,) = step.inputs[position], step.results
    block, start, _ = blocks.span(source)
    result_block, end = blocks.find(result)[0], start + blocks.sizes[result]
    others = [blocks.span(tensor) for i, tensor in enumerate(step.inputs) if i != position]
    grows = isinstance(step, Compute) and step.grows
    if (
        block == result_block
        or blocks.shift(result, source, 0) % ALIGNMENT
        or blocks.extents[block].role is not Role.ARENA
        or not (grows or 0 < blocks.sizes[result] <= blocks.sizes[source])
        or not blocks.fits(source, result, 0)
        or any(other == block and low < end and start < high for other, low, high in others)
    ):
        return False
    shift = blocks.shift(result, source, 0)
    incoming = [box._replace(offset=box.offset + shift) for box in boxes[result_block]]
    present = boxes[block]
    recent = bisect.bisect_right(present, min(box.lower for box in incoming), key=_upper)
    for old, new in itertools.product(present[recent:], incoming):
        handed_over = (
            old.lower < time == old.upper - 1 == new.lower
            and max(old.offset, new.offset) >= start
            and min(old.end, new.end) < end + ALIGNMENT
        )
        if old.meets(new) and not handed_over:
            return False
    role = blocks.extents[result_block].role
    if role is not Role.ARENA:
        blocks.assign(source, role)
    blocks.put(result, source, 0)
    for box in incoming:
        bisect.insort(present, box, key=_upper)
    del boxes[result_block]
    return True
