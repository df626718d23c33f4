"""What timing kernels and timing models share: taking turns."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

FEWEST_ROUNDS = 5
_HOPELESS_RATIO = 1.25


def take_turns(runs: Sequence[Callable[[], float]], seconds: float) -> list[float]:
    """The time of each run. Each is compared with the first within a round, so drift cancels."""
    rounds: list[list[float]] = []
    stop = time.monotonic() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < stop:
        order = range(len(runs))[:: -1 if len(rounds) % 2 else 1]
        times = {number: runs[number]() for number in order}
        rounds.append([times[number] for number in range(len(runs))])
        first, *others = np.min(rounds, axis=0)
        if len(rounds) == FEWEST_ROUNDS and others and min(others) > _HOPELESS_RATIO * first:
            break
    # Other processes only ever add time, so the quieter half of the rounds tells more.
    quiet = sorted(rounds, key=sum)[: len(rounds) // 2 + 1]
    base = statistics.median(times[0] for times in quiet)
    return [base * statistics.median(t[n] / t[0] for t in quiet) for n in range(len(runs))]
