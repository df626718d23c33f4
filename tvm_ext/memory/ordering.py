"""Ordering independent steps for a low peak, by a beam search over sets of finished steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm_ext.memory.program import Step

_BEAM = 6
_CHOICES = 8  # of the steps that are ready, the earliest in the given order


class _State(NamedTuple):
    peak: int
    live: int
    done: int  # a bit per step
    ready: tuple[int, ...]
    trail: tuple  # (the last step, the trail before it)


def low_peak_order(
    steps: Sequence[Step],
    writers: Callable[[int], list[int]],
    arena_bytes: Callable[[int], int],
    *,
    overwrites: bool,
) -> list[Step]:
    """The steps in an order that respects their dependences. Ties keep the given order.

    `writers` gives the results of steps that make up a tensor. The estimate frees each such result
    as a whole; the planner compares the exact peaks.
    """
    producer = {tensor: index for index, step in enumerate(steps) for tensor in step.results}
    reads = [{w for t in step.inputs for w in writers(t) if w in producer} for step in steps]
    readers = dict.fromkeys(producer, 0)
    needs, followers = [0] * len(steps), [dict[int, None]() for _ in steps]
    for index, tensors in enumerate(reads):
        for tensor in tensors:
            readers[tensor] |= 1 << index
            needs[index] |= 1 << producer[tensor]
            followers[producer[tensor]][index] = None
    size = {tensor: arena_bytes(tensor) for tensor in producer}
    written = [sum(map(arena_bytes, step.results + step.workspaces)) for step in steps]
    kept = [sum(size[tensor] for tensor in step.results if readers[tensor]) for step in steps]
    reusable = [
        [set(writers(step.inputs[position])) for position in step.overwritable]
        if overwrites
        else []
        for step in steps
    ]

    def advance(state: _State, index: int) -> _State:
        done = state.done | 1 << index
        dying = {tensor for tensor in reads[index] if readers[tensor] & done == readers[tensor]}
        saved = kept[index] if any(parts <= dying for parts in reusable[index]) else 0
        ready = [other for other in state.ready if other != index]
        ready += [other for other in followers[index] if needs[other] & done == needs[other]]
        return _State(
            max(state.peak, state.live + written[index] - saved),
            state.live + kept[index] - sum(size[tensor] for tensor in dying),
            done,
            tuple(sorted(ready)),
            (index, state.trail),
        )

    # Below what some step needs for itself a lower peak is no merit, and live bytes decide.
    unavoidable = max(
        sum(size[t] for t in reads[i]) + written[i] - (kept[i] if reusable[i] else 0)
        for i in range(len(steps))
    )
    beam = [_State(unavoidable, 0, 0, tuple(i for i, need in enumerate(needs) if not need), ())]
    for _ in steps:
        successors = [advance(state, index) for state in beam for index in state.ready[:_CHOICES]]
        distinct: dict[int, _State] = {}
        for state in sorted(successors, key=lambda state: state[:3]):
            distinct.setdefault(state.done, state)
        beam = list(distinct.values())[:_BEAM]
    order, trail = [], beam[0].trail
    while trail:
        index, trail = trail
        order.append(steps[index])
    return order[::-1]
