"""An exact search for offsets under a capacity, with restarts.

Some best packing has every buffer resting on the floor or on another, so it can be built from the
bottom up, and parts that no buffer connects are solved apart (Moffitt, "MiniMalloc", ASPLOS 2023).
Each step takes a buffer that can lie lowest and tries it there, then higher. Restarts vary the
preferences, and turn first to the moments at which earlier attempts ran out of room.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Outcome(NamedTuple):
    offsets: list[int] | None
    impossible: bool = False


class _Part(NamedTuple):
    """Unplaced buffers, in the order of their starts."""

    buffers: np.ndarray
    lowest: np.ndarray  # the least offset that each can still have
    floating: np.ndarray  # whether it has to rest on a buffer that is not placed yet

    def take(self, which: np.ndarray | slice) -> _Part:
        return _Part(self.buffers[which], self.lowest[which], self.floating[which])


class _Agenda(NamedTuple):
    """Parts that wait. Choices above `depth` belong to solved parts, and cannot help them."""

    part: _Part
    depth: int
    rest: _Agenda | None


class Search:
    """For buffers given as (lower, upper, size), with positive sizes and lifetimes."""

    def __init__(self, buffers: Sequence[tuple[int, int, int]]) -> None:
        self._order = sorted(range(len(buffers)), key=buffers.__getitem__)
        lowers, uppers, sizes = np.array(sorted(buffers), np.int64).T
        self.unit = int(np.gcd.reduce(sizes))
        self._sizes = (sizes // self.unit).astype(
            "i4" if sizes.sum() // self.unit < 2**29 else "i8"
        )
        # Only the last start before each end matters: other moments have fewer buffers.
        moments = np.unique(lowers[np.searchsorted(lowers, uppers) - 1])
        self._first, self._past = np.searchsorted(moments, lowers), np.searchsorted(moments, uppers)
        self._live = (lowers[:, None] <= moments) & (moments < uppers[:, None])
        self._load = self._live * self._sizes[:, None]
        self._meets = (lowers[:, None] < uppers) & (lowers < uppers[:, None])
        np.fill_diagonal(self._meets, False)
        self._lifetimes = uppers - lowers
        self._failures = np.ones(len(moments))
        self._random = np.random.RandomState(0)  # NumPy keeps this stream stable across releases
        self._attempts = 0
        self.lower_bound = int(self._load.sum(0).max()) * self.unit
        self.steps = 0

    def attempt(self, capacity: int, most_steps: int) -> Outcome:
        """One run of the search. Every so often a run is longer, so that one of them completes."""
        self._attempts += 1
        self._failures = 0.7 * self._failures + 0.3
        count, preference = len(self._sizes), self._preference()
        stretch = max((self._attempts & -self._attempts) // 4, 1)
        last_step = self.steps + min(most_steps, max(2 * count, 50) * stretch)
        offsets = np.zeros(count, np.int64)
        everything = _Part(np.arange(count), np.zeros_like(self._sizes), np.zeros(count, bool))
        choices: list[tuple[_Part, _Agenda | None]] = [(everything, None)]
        while choices and self.steps < last_step:
            part, agenda = choices.pop()
            if not len(part.buffers):
                if agenda is None:
                    return Outcome((offsets[np.argsort(self._order)] * self.unit).tolist())
                del choices[agenda.depth :]
                part, agenda = agenda.part, agenda.rest
            self.steps += 1
            need = self._need(part)
            if (overfull := need > capacity // self.unit).any():
                self._failures[self._moments(part)] += overfull
            elif len(pieces := self._split(part)) > 1:
                for piece in pieces[:-1]:
                    agenda = _Agenda(piece, len(choices), agenda)
                choices.append((pieces[-1], agenda))
            elif (lifted := self._lift(part, capacity // self.unit)) is not None:
                choices.append((lifted, agenda))
            else:
                chosen = self._choose(part, need < capacity // self.unit, preference)
                offsets[part.buffers[chosen]] = part.lowest[chosen]
                floating = part.floating.copy()
                floating[chosen] = True
                choices.append((part._replace(floating=floating), agenda))
                choices.append((self._place(part, chosen), agenda))
        return Outcome(None, impossible=not choices)

    def _preference(self) -> np.ndarray:
        """Long buffers first, by three measures of length, and every other time large ones."""
        lengths = (self._lifetimes, self._past - self._first, self._live @ self._failures)
        noise = self._random.lognormal(0, 0.3, len(self._sizes))
        return noise * lengths[self._attempts % 3] * (self._sizes if self._attempts % 2 else 1)

    def _moments(self, part: _Part) -> slice:
        return slice(self._first[part.buffers[0]], self._past[part.buffers].max())

    def _need(self, part: _Part) -> np.ndarray:
        """A bound on the height at each moment: all that starts above a level stacks above it."""
        order = np.argsort(-part.lowest, kind="stable")
        load = self._load[part.buffers[order], self._moments(part)]
        return (load.cumsum(0, dtype=load.dtype) + part.lowest[order, None]).max(0)

    def _split(self, part: _Part) -> list[_Part]:
        """The pieces that share no moment, with the most troublesome one last."""
        reach = np.maximum.accumulate(self._past[part.buffers])
        cuts = np.flatnonzero(reach[:-1] <= self._first[part.buffers[1:]]) + 1
        if not len(cuts):
            return [part]
        pieces = (part.take(slice(*ends)) for ends in itertools.pairwise([0, *cuts, None]))
        return sorted(pieces, key=lambda piece: self._failures[self._moments(piece)].max())

    def _lift(self, part: _Part, capacity: int) -> _Part | None:
        """Raise the lowest buffers that float, to the first top that they could rest on."""
        floats = part.floating & (part.lowest == part.lowest.min())
        if not floats.any():
            return None
        neighbours = self._meets[part.buffers[floats]][:, part.buffers]
        lowest = part.lowest.copy()
        tops = part.lowest + self._sizes[part.buffers]
        lowest[floats] = np.where(neighbours, tops, capacity + 1).min(1)
        return part._replace(lowest=lowest)

    def _choose(self, part: _Part, has_slack: np.ndarray, preference: np.ndarray) -> int:
        """Of the lowest buffers, one at the moment with the fewest options that fits snugly."""
        moments = self._moments(part)
        candidates = np.flatnonzero(part.lowest == part.lowest.min())
        live = self._live[part.buffers[candidates]]
        options = live[:, moments].sum(0)
        urgency = np.where(options > 0, (options + has_slack) / self._failures[moments], np.inf)
        in_valley = np.concatenate([[False], live.any(0), [False]])
        candidates = candidates[live[:, moments.start + urgency.argmin()]]
        buffers = part.buffers[candidates]
        tops = part.lowest[candidates] + self._sizes[buffers]
        score = preference[buffers] * np.where((tops[:, None] == part.lowest).any(1), 4, 1)
        score *= (2 - in_valley[self._first[buffers]]) * (2 - in_valley[self._past[buffers] + 1])
        return int(candidates[score.argmax()])

    def _place(self, part: _Part, chosen: int) -> _Part:
        buffer = part.buffers[chosen]
        top = part.lowest[chosen] + self._sizes[buffer]
        resting = self._meets[buffer][part.buffers] & (part.lowest <= top)
        after = _Part(part.buffers, np.where(resting, top, part.lowest), part.floating & ~resting)
        return after.take(part.buffers != buffer)
