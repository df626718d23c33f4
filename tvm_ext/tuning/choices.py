"""What a build takes from a records file: the model's block size, and each kernel's schedule."""

import dataclasses
import os
import warnings
from collections.abc import Iterable

import tvm
from tvm.target import Target

from tvm_ext.kernels import Cpu
from tvm_ext.kernels.isa.cores import GENERIC
from tvm_ext.kernels.kernel import Kernel, Schedule
from tvm_ext.support import findings
from tvm_ext.support.errors import Error
from tvm_ext.tuning import records
from tvm_ext.tuning.records import Record, Settings, Trial, Verdict, digest
from tvm_ext.tuning.trial_results import TrialResults
from tvm_ext.tuning.workload import cpu_name, describe, model_name, options_of

_NARROWEST_BLOCK = 4


def variants_of(cpu: Cpu) -> dict[tuple[int, int], Cpu]:
    """The CPU for each block size and way to fuse that is worth a try, its own first."""
    found = [cpu, dataclasses.replace(cpu, fusion=-1), dataclasses.replace(cpu, fusion=1)]
    if cpu.lanes // 2 >= _NARROWEST_BLOCK:
        found.insert(1, dataclasses.replace(cpu, lanes=cpu.lanes // 2, core=GENERIC))
    return {(variant.lanes, variant.fusion): variant for variant in found}


def require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f'records is {path!r}. Give the path of a file, as in records="model.jsonl".')


class Knowledge:
    """The records of one machine, as they bear on one model."""

    def __init__(self, known: Iterable[Record], model: str) -> None:
        self.trials: dict[str, list[Trial]] = {}
        self.verdict: Verdict | None = None
        self.blocks_were_compared = False
        for record in known:
            if isinstance(record, Trial):
                self.trials.setdefault(digest(record.workload), []).append(record)
            elif record.model == model:
                self.verdict = record
                self.blocks_were_compared |= not record.schedules

    def choose(self, kernel: Kernel) -> Schedule | None:
        """What passed the whole model's check; for kernels that it did not cover, the trials'."""
        if not (self.verdict or self.trials):
            return None
        name = digest(describe(kernel))
        settings: Settings | None
        if self.verdict and name in self.verdict.schedules:
            settings = self.verdict.schedules[name]
        elif trials := self.trials.get(name):
            # A release may change the untuned schedule, and ratios to two of them do not compare.
            comparable = (trial for trial in trials if trial.untuned == trials[-1].untuned)
            settings = TrialResults(comparable).winner(options_of(kernel))
        else:
            return None
        return None if settings is None else options_of(kernel).get(settings)


def read_choices(
    path: str | os.PathLike[str] | None, mod: tvm.IRModule, target: Target
) -> tuple[Cpu | None, Knowledge]:
    """The CPU to pack and schedule for, and what chooses schedules. `mod` is not yet optimised."""
    cpu = Cpu.of(target)
    if path is None:
        return cpu, Knowledge((), "")
    require_path(path)
    if cpu is None:
        warnings.warn(f"{path}: ignored, since {target} has no kernels to tune.", stacklevel=2)
        return cpu, Knowledge((), "")
    found, model = records.read(path, cpu_name(target)), model_name(mod)
    if not os.path.getsize(path):
        warnings.warn(f"{path} is empty, so the build is untuned.", stacklevel=2)
    threads = _thread_count(path, found, model)
    knowledge = Knowledge((r for machine, r in found if machine.threads == threads), model)
    if knowledge.verdict:
        cpu = variants_of(cpu).get(knowledge.verdict.variant, cpu)
    checked = bool(knowledge.verdict and knowledge.verdict.schedules)
    findings.publish("tuning", {"block": cpu.lanes, "threads": threads, "checked": checked})
    return cpu, knowledge


def _thread_count(
    path: str | os.PathLike[str], found: list[tuple[records.Machine, Record]], model: str
) -> int | None:
    """TVM_NUM_THREADS if that count was tuned; else the one that this model was last tuned on."""
    counts = [machine.threads for machine, _ in found]
    counts += [m.threads for m, r in found if isinstance(r, Verdict) and r.model == model]
    asked = os.environ.get("TVM_NUM_THREADS", "").strip()
    if not counts:
        return None
    if asked.isdecimal():
        if int(asked) in counts:
            return int(asked)
        warnings.warn(
            f"{path}: TVM_NUM_THREADS is {asked}, but the records were measured with {counts[-1]}. "
            "They are used; tune again for the best result.",
            stacklevel=3,
        )
    return counts[-1]
