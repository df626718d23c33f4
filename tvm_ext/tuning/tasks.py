"""The kernels of a model that have a choice of schedules, and what is known about each."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import tvm

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.kernel import Schedule, schedules_of
from tvm_ext.kernels.library import MATCHERS
from tvm_ext.kernels.select.assignment import assign_kernels
from tvm_ext.kernels.select.matcher import Fused
from tvm_ext.tuning.kernel_job import Problem
from tvm_ext.tuning.records import Settings, Trial, digest
from tvm_ext.tuning.search import Space
from tvm_ext.tuning.workload import describe, options_of

# Sweeping this many times the L2's assumed size empties it, even if it is twice as large.
_EVICTION_FACTOR = 3


@dataclass(eq=False)
class Task:
    name: str
    space: Space
    schedules: dict[Settings, Schedule]
    problem: Problem
    layers: int = 0  # that share the workload
    untuned_seconds: list[float] = field(default_factory=list)
    running: set[Settings] = field(default_factory=set)
    mishaps: int = 0  # failures that no candidate is to blame for

    @property
    def untuned(self) -> Settings:
        return self.space.options[0]

    @property
    def winner(self) -> Settings | None:
        return self.space.results.winner(self.schedules)

    def learn(self, trials: Iterable[Trial]) -> None:
        for trial in trials:
            if trial.untuned == self.untuned:
                self.space.results.add(trial.schedule, trial.ratio)
                self.untuned_seconds += [] if trial.error else [trial.untuned_seconds]


def tasks_of(mod: tvm.IRModule, cpu: Cpu, threads: int) -> list[Task]:
    """One task for each workload of an optimised module."""
    graph = Graph.of(mod["main"].body)
    assigned = assign_kernels(graph, cpu, MATCHERS)
    sizes = {node: node.type.size_bytes for node in assigned if isinstance(node.type, TensorType)}
    kernels = {node: fused for node, fused in assigned.items() if isinstance(fused, Fused)}
    weights = {node for fused in kernels.values() for node, _ in fused.weights}
    footprint = sum(node.tensor.size_bytes for node in weights) + 2 * max(sizes.values(), default=0)
    others_bytes = min(footprint, _EVICTION_FACTOR * cpu.l2_bytes * threads)
    tasks: dict[str, Task] = {}
    for node, fused in kernels.items():
        if len(schedules_of(fused.kernel)) > 1:
            workload = describe(fused.kernel)
            name = digest(workload)
            if name not in tasks:
                schedules, problem = options_of(fused.kernel), _problem(node, fused, others_bytes)
                tasks[name] = Task(name, Space(workload, list(schedules)), schedules, problem)
            tasks[name].layers += 1
    return list(tasks.values())


def _problem(node: Node, fused: Fused, others_bytes: int) -> Problem:
    types = fused.operand_types
    constants = {
        number: operand.value.astype(types[number].dtype)
        for number, operand in enumerate(fused.operands.nodes)
        if operand.kind is Kind.CONSTANT
    }
    weights = [read() for _, read in fused.weights]
    return Problem(fused.kernel, types, constants, weights, node.tensor, others_bytes)
