"""From a program to a plan, in three stages of which each may be left out."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ext.memory.blocks import Blocks, live_boxes
from tvm_ext.memory.ordering import low_peak_order
from tvm_ext.memory.overwriting import overwrite_dead_inputs
from tvm_ext.memory.packing import Box, height, pack, peak
from tvm_ext.memory.program import (
    ALIGNMENT,
    Copy,
    Place,
    Plan,
    Program,
    Role,
    Step,
    Storage,
    aligned,
)
from tvm_ext.memory.sharing import Sharing

_TOLERANCE = 0.005  # closer to the lower bound than this, more search is not worth its time
_STEPS_TO_MEET_A_LIMIT = 50_000


@dataclass(frozen=True)
class _Schedule:
    steps: Sequence[Step]
    blocks: Blocks
    boxes: dict[int, list[Box]]

    def boxes_of(self, role: Role) -> dict[int, list[Box]]:
        return {b: boxes for b, boxes in self.boxes.items() if self.blocks.extents[b].role is role}

    def peak(self) -> tuple[int, int | None]:
        return peak(box for boxes in self.boxes_of(Role.ARENA).values() for box in boxes)


class Planner:
    """Call any of `share_views`, `compute_in_place`, `plan_arena`, in that order; then `plan`."""

    def __init__(self, program: Program, *, limit_bytes: int | None = None) -> None:
        self._limit_bytes = limit_bytes
        self._sharing = Sharing(program)
        self._views_resolved = False
        self._overwrites = False
        self._schedule: _Schedule | None = None
        self._arena_bytes = 0
        self._arena_offsets: dict[int, int] | None = None

    def share_views(self) -> None:
        self._sharing.resolve_views(share=True)
        self._views_resolved = True

    def compute_in_place(self) -> None:
        self._overwrites = True
        self._scheduled()

    def plan_arena(self) -> None:
        schedule = self._schedule = self._reordered(self._scheduled())
        boxes = schedule.boxes_of(Role.ARENA)
        lows = {block: _aligned_down(schedule.blocks.extents[block].low) for block in boxes}
        items = [
            [box._replace(offset=box.offset - lows[block]) for box in boxes[block]]
            for block in boxes
        ]
        offsets = pack(items, tolerance=_TOLERANCE)
        bound, limit = schedule.peak()[0], self._limit_bytes
        if limit is not None and bound <= limit < height(items, offsets):
            offsets = pack(items, search_steps=_STEPS_TO_MEET_A_LIMIT, tolerance=limit / bound - 1)
        self._arena_bytes = height(items, offsets)
        self._arena_offsets = {
            block: offset - lows[block] for block, offset in zip(boxes, offsets, strict=True)
        }

    def plan(self) -> Plan:
        schedule = self._scheduled()
        blocks = schedule.blocks
        storages = [Storage(Role.ARENA, self._arena_bytes)]
        homes: dict[int, Place] = {}
        if self._arena_offsets is None:
            _share_whole_buffers(schedule, Role.ARENA, storages, homes)
        else:
            homes.update({block: Place(0, at) for block, at in self._arena_offsets.items()})
        _share_whole_buffers(schedule, Role.EXTERNAL, storages, homes)
        for block, extent in blocks.extents.items():
            if extent.role is Role.ARENA:
                homes.setdefault(block, Place(0, 0))  # empty or unused, so it takes no room
            elif block not in homes:
                homes[block] = Place(len(storages), -extent.low)
                storages.append(Storage(extent.role, extent.high - extent.low))
        found = (blocks.find(tensor) for tensor in range(len(blocks.sizes)))
        places = tuple(Place(homes[b].storage, homes[b].offset + offset) for b, offset in found)
        return Plan(
            tuple(schedule.steps),
            tuple(blocks.sizes),
            places,
            tuple(storages),
            tuple(self._sharing.outputs),
            self._last_reads(schedule),
            *schedule.peak(),
        )

    def _last_reads(self, schedule: _Schedule) -> dict[int, int]:
        reads = [*(step.inputs for step in schedule.steps), self._sharing.outputs]
        last_reads = {
            writer: min(time, len(schedule.steps) - 1)
            for time, tensors in enumerate(reads)
            for tensor in tensors
            for writer in self._sharing.writers(tensor)
        }
        for copy in reversed(self._sharing.steps):
            if _is_idle(copy, schedule.blocks):
                for writer in self._sharing.writers(copy.inputs[0]):
                    times = (last_reads.get(tensor, 0) for tensor in (writer, *copy.results))
                    last_reads[writer] = max(times)
        return last_reads

    def _scheduled(self) -> _Schedule:
        if self._schedule is None:
            if not self._views_resolved:
                self._sharing.resolve_views(share=False)
            self._sharing.resolve_joins(share=self._overwrites)
            self._schedule = self._schedule_of(self._sharing.steps)
        return self._schedule

    def _reordered(self, given: _Schedule) -> _Schedule:
        """The given order finishes one branch at a time, which suits caches: ties keep it."""
        peak_bytes, peak_step = given.peak()
        if peak_step is None:
            return given

        def arena_bytes(tensor: int) -> int:
            in_arena = self._sharing.blocks.extent(tensor).role is Role.ARENA
            return aligned(given.blocks.sizes[tensor]) if in_arena else 0

        natural = self._sharing.steps
        steps = low_peak_order(
            natural, self._sharing.writers, arena_bytes, overwrites=self._overwrites
        )
        if steps == natural:
            return given
        other = self._schedule_of(steps)
        return other if other.peak()[0] < peak_bytes else given

    def _schedule_of(self, steps: Sequence[Step]) -> _Schedule:
        blocks, outputs = self._sharing.blocks, self._sharing.outputs
        if self._overwrites:
            blocks = overwrite_dead_inputs(blocks, steps, outputs)
            steps = [step for step in steps if not _is_idle(step, blocks)]
        return _Schedule(steps, blocks, live_boxes(blocks, steps, outputs))


def _is_idle(step: Step, blocks: Blocks) -> bool:
    return (
        isinstance(step, Copy)
        and blocks.find(step.inputs[0]) == blocks.find(step.results[0])
        and bool(step.overwritable)
    )


def _aligned_down(offset: int) -> int:
    return offset - offset % ALIGNMENT


def _share_whole_buffers(
    schedule: _Schedule, role: Role, storages: list[Storage], homes: dict[int, Place]
) -> None:
    """Give each block a storage from its start, reusing the free one that is nearest in size."""
    free_from: dict[int, int] = {}
    for block, boxes in schedule.boxes_of(role).items():  # in the order of their first writes
        low = _aligned_down(schedule.blocks.extents[block].low)
        size = max(box.end for box in boxes) - low
        born = min(box.lower for box in boxes)
        free = [storage for storage, time in free_from.items() if time <= born]
        if not free:
            free.append(len(storages))
            storages.append(Storage(role, size))
        chosen = min(free, key=lambda storage: abs(storages[storage].size_bytes - size))
        storages[chosen] = Storage(role, max(size, storages[chosen].size_bytes))
        free_from[chosen] = max(box.upper for box in boxes)
        homes[block] = Place(chosen, -low)
