"""Turning views, concatenates and outputs into shared bytes, or into copies with a reason.

Nothing here depends on the order of the steps: each byte of a block is written once.
"""

import bisect
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tvm_ext.memory.blocks import Blocks
from tvm_ext.memory.program import (
    ALIGNMENT,
    Compute,
    Copy,
    Join,
    Program,
    Role,
    Step,
    View,
)

UNALIGNED = f"its offset is no multiple of {ALIGNMENT} bytes"
_CROWDED = "the piece already lies beside other tensors"
_KEPT_APART = {
    Role.INPUT: "a model input",
    Role.CONSTANT: "a weight",
    Role.OUTPUT: "a model output",
    Role.EXTERNAL: "a buffer of an external region",
}


class Run(NamedTuple):
    """Bytes [start, end) of a block, which `writer` fills with those of `origin`."""

    start: int
    end: int
    origin: int
    origin_start: int  # where the origin's first byte is, or would be
    writer: int

    def moved(self, shift: int) -> "Run":
        start, end, origin, origin_start, writer = self
        return Run(start + shift, end + shift, origin, origin_start + shift, writer)


class Sharing:
    """Call `resolve_views`, then `resolve_joins`; `steps` then computes `outputs`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.blocks = Blocks(program.sizes)
        self.outputs: list[int] = []
        self._steps_at: list[list[Step]] = [[] for _ in range(len(program.operations) + 1)]
        self._position: dict[int, int] = {}  # of a tensor's operation in `_steps_at`
        self._contents: dict[int, list[Run]] = {}
        self._external_types: dict[int, set] = {}  # by block
        for tensor in program.inputs:
            self.blocks.assign(tensor, Role.INPUT)
        for tensor in program.constants:
            self.blocks.assign(tensor, Role.CONSTANT)
        for position, operation in enumerate(program.operations, 1):
            results = operation.results if isinstance(operation, Compute) else (operation.result,)
            self._position.update(dict.fromkeys(results, position))
            if isinstance(operation, Compute):
                self._steps_at[position].append(operation)

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self._steps_at for step in steps]

    def writers(self, tensor: int) -> list[int]:
        """The results of steps that make up this tensor, or the input or constant that it views."""
        return [run.writer for run in self._content(tensor)]

    def resolve_views(self, *, share: bool) -> None:
        for view in self.program.operations:
            if not isinstance(view, View):
                continue
            if share and view.offset % ALIGNMENT == 0:
                self.blocks.put(view.result, view.source, view.offset)
            else:
                part = self.blocks.add_part(
                    view.source, view.offset, self.program.sizes[view.result]
                )
                reason = UNALIGNED if share else "ShareViews is off"
                self._add_copy(view.result, Copy(view.name, (part,), (view.result,), (reason,)))
        self._give_external_regions_whole_buffers()
        self.outputs = [self._own_output(*pair) for pair in enumerate(self.program.outputs)]

    def resolve_joins(self, *, share: bool) -> None:
        written = [tensor for step in self.steps for tensor in step.results]
        for tensor in (*self.program.inputs, *self.program.constants, *written):
            block, start, end = self.blocks.span(tensor)
            self._contents[block] = [Run(start, end, tensor, start, tensor)]
        for join in self.program.operations:
            if isinstance(join, Join):
                self._resolve_join(join, share)

    def _add_copy(self, after: int, step: Copy) -> None:
        self._steps_at[self._position.get(after, 0)].append(step)

    def _copy_out(self, tensor: int, name: str, role: Role, reason: str) -> int:
        result = self.blocks.add(self.blocks.sizes[tensor])
        self.blocks.assign(result, role)
        self._add_copy(tensor, Copy(name, (tensor,), (result,), (reason,)))
        return result

    def _is_whole(self, tensor: int) -> bool:
        extent = self.blocks.extent(tensor)
        return self.blocks.span(tensor)[1:] == (extent.low, extent.high)

    def _give_external_regions_whole_buffers(self) -> None:
        for steps in self._steps_at:
            if steps and isinstance(step := steps[0], Compute) and step.external:
                inputs = tuple(self._whole_buffer(tensor, step.name) for tensor in step.inputs)
                steps[0] = replace(step, inputs=inputs)
                for tensor in step.results:
                    self._whole_buffer(tensor, step.name)

    def _whole_buffer(self, tensor: int, region: str) -> int:
        if not self._is_whole(tensor):
            reason = "an external region cannot read part of a buffer"
            return self._copy_out(tensor, f"{region}_argument", Role.EXTERNAL, reason)
        if self.blocks.extent(tensor).role is Role.ARENA:
            self.blocks.assign(tensor, Role.EXTERNAL)
        block = self.blocks.find(tensor)[0]
        self._external_types.setdefault(block, set()).add(self.program.types[tensor])
        return tensor

    def _own_output(self, number: int, tensor: int) -> int:
        """`set_output_zero_copy` redirects one tensor, so each output needs a storage to itself."""
        role = self.blocks.extent(tensor).role
        external_types = self._external_types.get(self.blocks.find(tensor)[0], set())
        if role is Role.EXTERNAL and external_types == {self.program.types[tensor]}:
            role = Role.ARENA
        if role is not Role.ARENA:
            reason = f"the output views {_KEPT_APART[role]}"
        elif not self._is_whole(tensor):
            reason = "the output is part of a larger tensor"
        else:
            self.blocks.assign(tensor, Role.OUTPUT)
            return tensor
        return self._copy_out(tensor, f"output_{number}", Role.OUTPUT, reason)

    def _content(self, tensor: int) -> list[Run]:
        """What has been placed in the tensor's bytes so far, counted from its start."""
        block, start, end = self.blocks.span(tensor)
        return [run.moved(-start) for run in _clipped(self._contents.get(block, []), start, end)]

    def _resolve_join(self, join: Join, share: bool) -> None:
        slots: list[tuple[int, int]] = []  # the piece, and its offset in the result
        wanted: list[Run] = []
        offset = 0
        for piece in join.pieces:
            slots.append((piece, offset))
            wanted += [run.moved(offset) for run in self._content(piece)]
            offset += self.program.sizes[piece]
        block = self.blocks.find(join.result)[0]
        self._contents[block] = []
        refusals = {}
        for slot in sorted(slots, key=lambda slot: -self.program.sizes[slot[0]]):
            if any(self._gaps(join.result, *slot)):
                refusals[slot] = (
                    self._adopt(join.result, wanted, *slot) if share else "ComputeInPlace is off"
                )
        moves = []
        base = self.blocks.find(join.result)[1]
        for piece, offset in slots:
            for start, end in list(self._gaps(join.result, piece, offset)):
                source = self.blocks.add_part(piece, start - offset, end - start)
                part = self.blocks.add_part(join.result, start, end - start)
                moves.append((source, part, refusals[piece, offset]))
                for run in _clipped(wanted, start, end):
                    bisect.insort(self._contents[block], run._replace(writer=part).moved(base))
        if moves:
            sources, parts, reasons = zip(*moves, strict=True)
            # Whether the neighbours are dead by then depends on the order, which comes later.
            overwritable = (0,) if reasons == (_CROWDED,) else ()
            copy = Copy(join.name, sources, parts, reasons, overwritable=overwritable)
            self._steps_at[self._position[join.result]].insert(0, copy)

    def _gaps(self, result: int, piece: int, offset: int) -> Iterator[tuple[int, int]]:
        """The ranges of a piece's slot in the result that nothing fills yet."""
        block, base = self.blocks.find(result)
        start, end = base + offset, base + offset + self.program.sizes[piece]
        for run in [*_clipped(self._contents[block], start, end), Run(end, end, 0, 0, 0)]:
            if start < run.start:
                yield start - base, run.start - base
            start = run.end

    def _adopt(self, result: int, wanted: list[Run], piece: int, offset: int) -> str:
        """Move the piece's block into the result's, or say why not.

        The block may hold more than the piece, as when an earlier concatenate is a prefix of this
        one. That is fine where it lies outside the result, or is what the result wants there.
        """
        (block, base), guest = self.blocks.find(result), self.blocks.find(piece)[0]
        role = self.blocks.extent(piece).role
        if guest != block and role is not Role.ARENA:
            return f"the piece is {_KEPT_APART[role]}"
        if offset % ALIGNMENT:
            return UNALIGNED
        if not self.blocks.fits(piece, result, offset):
            return "the piece is part of a larger tensor, for which the result has no room"
        shift = self.blocks.shift(piece, result, offset)
        incoming = [run.moved(shift) for run in self._contents[guest]]
        if guest == block or any(
            _clipped(self._contents[block], run.start, run.end)
            or any(
                (other.origin, other.origin_start + base) != (run.origin, run.origin_start)
                for other in _clipped(wanted, run.start - base, run.end - base)
            )
            for run in incoming
        ):
            return _CROWDED
        self.blocks.put(piece, result, offset)
        del self._contents[guest]
        self._contents[block] = sorted(self._contents[block] + incoming)
        return ""


def _clipped(runs: list[Run], start: int, end: int) -> list[Run]:
    """The parts of sorted, disjoint runs that lie in [start, end)."""
    first = bisect.bisect_right(runs, start, key=lambda run: run.end)
    last = bisect.bisect_left(runs, end, key=lambda run: run.start)
    parts = (Run(max(run.start, start), min(run.end, end), *run[2:]) for run in runs[first:last])
    return [run for run in parts if run.start < run.end]
