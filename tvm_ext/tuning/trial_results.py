"""Which schedule of one kernel the trials favour. The best of many noisy timings is too good,
so a schedule wins only after it has been timed again."""

import math
import statistics
from collections.abc import Collection, Iterable

from tvm_ext.tuning.records import Settings, Trial

TIMINGS_TO_WIN = 3
RATIO_TO_WIN = 0.985


class TrialResults:
    def __init__(self, trials: Iterable[Trial] = ()) -> None:
        self.ratios: dict[Settings, list[float]] = {}
        for trial in trials:
            self.add(trial.schedule, trial.ratio)

    def add(self, schedule: Settings, ratio: float) -> None:
        self.ratios.setdefault(schedule, []).append(ratio)

    def ratio(self, schedule: Settings) -> float:
        """Its time over the untuned schedule's; infinite if it ever failed."""
        ratios = self.ratios[schedule]
        return math.inf if math.inf in ratios else statistics.median_high(ratios)

    def winner(self, legal: Collection[Settings]) -> Settings | None:
        return next((s for s in self._faster(legal) if self._is_proven(s)), None)

    def contender(self, legal: Collection[Settings]) -> Settings | None:
        """The schedule that would win if further timings bore it out."""
        return next((s for s in self._faster(legal)[:1] if not self._is_proven(s)), None)

    def _is_proven(self, schedule: Settings) -> bool:
        return len(self.ratios[schedule]) >= TIMINGS_TO_WIN

    def _faster(self, legal: Collection[Settings]) -> list[Settings]:
        faster = (s for s in self.ratios if s in legal and self.ratio(s) < RATIO_TO_WIN)
        return sorted(faster, key=self.ratio)
