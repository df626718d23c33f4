"""What the planner is given, and what it answers. A tensor is an index into `sizes`."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass

ALIGNMENT = 64  # of every pointer that a kernel gets, as in TVM's own runtime


@dataclass(frozen=True)
class Compute:
    """A kernel or an external region. Workspaces are tensors that live for this step alone."""

    name: str
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    workspaces: tuple[int, ...] = ()
    overwritable: tuple[int, ...] = ()  # positions in `inputs` whose address the result may take
    external: bool = False  # external code takes whole buffers only
    grows: bool = False  # the result may be larger than the input that it overwrites


@dataclass(frozen=True)
class View:
    """`result` is the bytes of `source` from `offset` on."""

    name: str
    source: int
    offset: int
    result: int


@dataclass(frozen=True)
class Join:
    """`result` is the bytes of `pieces`, one after the other."""

    name: str
    pieces: tuple[int, ...]
    result: int


@dataclass(frozen=True)
class Copy:
    """Each input goes to the result at the same position. Only the planner makes these."""

    name: str
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    reasons: tuple[str, ...]
    workspaces: tuple[int, ...] = ()
    overwritable: tuple[int, ...] = ()  # a copy whose result takes its input's address is dropped


Operation = Compute | View | Join
Step = Compute | Copy


@dataclass(frozen=True)
class Program:
    sizes: tuple[int, ...]  # in bytes
    types: tuple[Hashable, ...]  # equal where shape and dtype are
    inputs: tuple[int, ...]
    constants: tuple[int, ...]
    outputs: tuple[int, ...]
    operations: tuple[Operation, ...]  # producers before consumers


class Role(enum.Enum):
    INPUT = "input"
    CONSTANT = "constant"
    OUTPUT = "output"
    EXTERNAL = "external"  # what external regions read and write
    ARENA = "arena"


@dataclass(frozen=True)
class Storage:
    """One allocation of the executor."""

    role: Role
    size_bytes: int


@dataclass(frozen=True)
class Place:
    storage: int
    offset: int


@dataclass(frozen=True)
class Plan:
    """The steps to run, and a place for each tensor: the program's, then those of the copies."""

    steps: tuple[Step, ...]
    sizes: tuple[int, ...]
    places: tuple[Place, ...]
    storages: tuple[Storage, ...]  # the first is the arena
    outputs: tuple[int, ...]
    last_reads: dict[int, int]  # for the results of steps, the last step that needs them
    lower_bound_bytes: int  # the most bytes of the arena that are live at once
    peak_step: int | None

    def total_bytes(self, role: Role) -> int:
        return sum(storage.size_bytes for storage in self.storages if storage.role is role)


def aligned(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT) * ALIGNMENT
