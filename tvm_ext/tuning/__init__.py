"""Measuring kernel schedules into a records file, and reading a build's choices from it."""

from tvm_ext.tuning.choices import Knowledge, read_choices
from tvm_ext.tuning.tuner import Progress, Stages, Summary, Tuner

__all__ = ["Knowledge", "Progress", "Stages", "Summary", "Tuner", "read_choices"]
