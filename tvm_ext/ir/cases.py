"""A model with free dimensions, as one function for each way through its branches.

`main` is the first case. A case's attributes say which inputs it serves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tvm
from tvm import relay

from tvm_ext.ir.assumptions import Assumptions, Requirement
from tvm_ext.ir.graph import plain
from tvm_ext.ir.sizes import as_tir

_CASE = "tvm_ext_case_"
_REQUIREMENTS, _CONDITIONS = "tvm_ext.requirements", "tvm_ext.conditions"
_CACHES = "tvm_ext.caches"


@dataclass(frozen=True)
class Cache:
    """An output that extends an input along one axis, in a buffer with room to spare."""

    input: str
    output: int
    axis: int
    shape: tuple[int, ...]  # of the part that the run leaves filled


def with_assumptions(function: relay.Function, assumed: Assumptions) -> relay.Function:
    attrs = {
        _REQUIREMENTS: [[as_tir(r.size), r.reason] for r in assumed.requirements],
        _CONDITIONS: [[name, as_tir(int(value))] for name, value in assumed.conditions.items()],
    }
    return function.with_attr({key: value for key, value in attrs.items() if value})


def requirements_of(function: relay.Function) -> tuple[Requirement, ...]:
    return tuple(Requirement(*pair) for pair in _rows(function, _REQUIREMENTS))


def conditions_of(function: relay.Function) -> tuple[tuple[str, bool], ...]:
    """The inputs that choose this case, each with the truth that it must have."""
    return tuple((name, bool(value)) for name, value in _rows(function, _CONDITIONS))


def with_caches(function: relay.Function, caches: Iterable[Cache]) -> relay.Function:
    rows = [[c.input, as_tir(c.output), as_tir(c.axis), [*map(as_tir, c.shape)]] for c in caches]
    return function.with_attr(_CACHES, rows)


def caches_of(function: relay.Function) -> tuple[Cache, ...]:
    return tuple(Cache(*row) for row in _rows(function, _CACHES))


def _rows(function: relay.Function, key: str) -> tuple:
    attrs = function.attrs
    return plain(attrs[key]) if attrs is not None and key in attrs else ()


def join_cases(functions: Sequence[relay.Function]) -> tvm.IRModule:
    return tvm.IRModule({f"{_CASE}{i}" if i else "main": f for i, f in enumerate(functions)})


def split_cases(mod: tvm.IRModule) -> list[tvm.IRModule]:
    """A module for each case; the module itself if it has but one."""
    count = sum(name.name_hint.startswith(_CASE) for name in mod.get_global_vars())
    names = ["main", *(f"{_CASE}{number + 1}" for number in range(count))]
    return [tvm.IRModule({"main": mod[name]}) for name in names] if count else [mod]
