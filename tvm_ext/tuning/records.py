"""The records file: one JSON object a line, only ever appended to. See docs/tuning.md."""

import codecs
import hashlib
import json
import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ext.support.errors import Error

VERSION = 1
_MARK = "tvm_ext_records"

Settings = tuple[tuple[str, int], ...]  # a schedule's fields that are not 0, sorted by name


def settings_from(fields: Mapping[str, int]) -> Settings:
    return tuple(sorted((name, value) for name, value in fields.items() if value))


def digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Machine:
    cpu: str
    threads: int


@dataclass(frozen=True)
class Trial:
    """One schedule of a kernel, timed in turns with the untuned one."""

    workload: dict[str, Any]
    schedule: Settings
    untuned: Settings
    seconds: float = math.inf
    untuned_seconds: float = math.inf
    error: str | None = None

    @property
    def ratio(self) -> float:
        return math.inf if self.error else self.seconds / self.untuned_seconds


@dataclass(frozen=True)
class Verdict:
    """The fastest of some builds of a whole model."""

    model: str
    block: int
    # By the workload's digest; None is the untuned one. Empty while only the block is decided.
    schedules: dict[str, Settings | None]
    seconds: float
    untuned_seconds: float
    fusion: int = 0

    @property
    def variant(self) -> tuple[int, int]:
        return self.block, self.fusion


Record = Trial | Verdict


def read(path: str | os.PathLike[str], cpu: str) -> list[tuple[Machine, Record]]:
    """The records of this CPU, oldest first. Warns about those that it leaves out."""
    found, damaged, newer = [], [], []
    lines = _lines(Path(path))
    for number, line in lines:
        try:
            fields = json.loads(line)
            if _count(fields[_MARK]) > VERSION:
                newer.append(number)
            else:
                found.append(_parse(fields))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            damaged.append(number)
    if lines and not (found or newer or any(_starts_like_a_record(line) for _, line in lines)):
        raise Error(
            f"{path} is not a tvm_ext records file (JSON lines in UTF-8). Give a file that "
            "tvm_ext.tune wrote, or a new name to tune into."
        )
    if damaged:
        _warn(f"{path}: skipped damaged {_listed(damaged)}. The other records still count.")
    if newer:
        _warn(f"{path}: skipped {_listed(newer)}, written by a later tvm_ext. Upgrade to use them.")
    if others := sorted({machine.cpu for machine, _ in found} - {cpu}):
        _warn(f'{path}: ignored the records of another CPU ({", ".join(others)}); this is "{cpu}".')
    return [(machine, record) for machine, record in found if machine.cpu == cpu]


def append(path: str | os.PathLike[str], machine: Machine, record: Record) -> None:
    """One write a line, so that runs can share a file and a killed one cuts at most a line."""
    fields = {_MARK: VERSION, **vars(machine), **_spell(record)}
    _write(Path(path), json.dumps(fields, allow_nan=False).encode() + b"\n")


def create(path: str | os.PathLike[str]) -> None:
    """Fail now, not after the first trial, if the file cannot be written."""
    _write(Path(path), b"")


def _write(path: Path, line: bytes) -> None:
    try:
        with path.open("a+b") as file:
            if line and file.seek(0, os.SEEK_END):
                file.seek(-1, os.SEEK_END)
                line = line if file.read(1) == b"\n" else b"\n" + line
            file.write(line)
    except OSError as error:
        raise Error(
            f"{path}: cannot write records to it ({error.strerror or error}). "
            "Choose a file in a folder that exists, is writable and has room."
        ) from error


def _lines(path: Path) -> list[tuple[int, bytes]]:
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise Error(
            f"{path}: cannot read the records ({error.strerror or error}). "
            "Give a file that tvm_ext.tune wrote, or leave the records out."
        ) from error
    if lines and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Error(f"{path} is in UTF-16, but records are in UTF-8. Save it as UTF-8.")
    stripped = (line.removeprefix(codecs.BOM_UTF8).strip() for line in lines)
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def _starts_like_a_record(line: bytes) -> bool:
    start = f'{{"{_MARK}"'.encode()
    return line.startswith(start) or (len(line) > 1 and start.startswith(line))


def _spell(record: Record) -> dict[str, Any]:
    times = {name: float(f"{getattr(record, name):.5g}") for name in ("seconds", "untuned_seconds")}
    if isinstance(record, Verdict):
        schedules = {k: None if s is None else dict(s) for k, s in record.schedules.items()}
        fusion = {"fusion": record.fusion} if record.fusion else {}
        return {
            "model": record.model,
            "block": record.block,
            **fusion,
            "schedules": schedules,
            **times,
        }
    schedules = {"schedule": dict(record.schedule), "untuned": dict(record.untuned)}
    outcome = {"error": record.error} if record.error else times
    return {"workload": record.workload, **schedules, **outcome}


def _parse(fields: dict[str, Any]) -> tuple[Machine, Record]:
    machine = Machine(_typed(fields["cpu"], str), _count(fields["threads"]))
    if "model" in fields:
        schedules = {
            name: None if schedule is None else _settings(schedule)
            for name, schedule in _typed(fields["schedules"], dict).items()
        }
        model, block = _typed(fields["model"], str), _count(fields["block"])
        fusion = _typed(fields.get("fusion", 0), int)
        return machine, Verdict(model, block, schedules, *_times(fields), fusion)
    workload = _typed(fields["workload"], dict)
    schedule, untuned = _settings(fields["schedule"]), _settings(fields["untuned"])
    if fields.get("error"):
        return machine, Trial(workload, schedule, untuned, error=_typed(fields["error"], str))
    return machine, Trial(workload, schedule, untuned, *_times(fields))


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(value)
    return value


def _count(value: Any) -> int:
    if _typed(value, int) < 1:
        raise ValueError(value)
    return value


def _settings(fields: Any) -> Settings:
    return settings_from({name: _typed(n, int) for name, n in _typed(fields, dict).items()})


def _times(fields: dict[str, Any]) -> tuple[float, float]:
    ours, untuned = (float(_typed(fields[n], int, float)) for n in ("seconds", "untuned_seconds"))
    if not (1e-12 < ours < 1e12 and 1e-12 < untuned < 1e12):
        raise ValueError(fields)
    return ours, untuned


def _listed(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
