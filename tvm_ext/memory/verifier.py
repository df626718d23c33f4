"""Checking a plan by running it on labels instead of numbers. It shares no code with the planner.

Each byte of memory holds a label: which byte of which input, weight or computed tensor it is.
The program alone says which labels a kernel must find in its arguments.
"""

import bisect
import itertools

from tvm_ext.memory.program import (
    ALIGNMENT,
    Compute,
    Copy,
    Join,
    Plan,
    Program,
    Role,
    Step,
    View,
)
from tvm_ext.support.errors import Error

Labels = list[tuple[int, int, int]]  # runs of (tensor, first byte, length)
_NOTHING = -1


class PlanError(Error):
    def __init__(self, fault: str) -> None:
        super().__init__(
            f"the memory plan is wrong: {fault}. This is a fault of tvm_ext; build with "
            'disabled_pass=["tvm_ext.transform.ShareViews", "tvm_ext.transform.ComputeInPlace", '
            '"tvm_ext.transform.PlanArena"] to avoid it.'
        )


def verify(program: Program, plan: Plan) -> None:
    """Raise `PlanError` unless the plan computes the program's outputs, run after run."""
    expected = _expected_labels(program)
    machine = _Machine(plan)
    for role, tensors in ((Role.INPUT, program.inputs), (Role.CONSTANT, program.constants)):
        machine.check_owners(role, tensors)
        for tensor in tensors:
            machine.store(tensor, expected[tensor])
    machine.check_owners(Role.OUTPUT, plan.outputs)
    kernels = {op.name: op for op in program.operations if isinstance(op, Compute)}
    for step in plan.steps:
        if isinstance(step, Copy):
            machine.check_operands(step, may_share=())
            for source, result in zip(step.inputs, step.results, strict=True):
                machine.store(result, machine.load(source))
            continue
        kernel = kernels[step.name]
        machine.check_operands(step, may_share=kernel.overwritable)
        for position, (given, meant) in enumerate(zip(step.inputs, kernel.inputs, strict=True)):
            if machine.load(given) != expected[meant]:
                raise PlanError(f"argument {position} of {step.name} holds other data")
        for given, meant in zip(step.results, kernel.results, strict=True):
            machine.store(given, expected[meant])
        for given, meant in zip(step.workspaces, kernel.workspaces, strict=True):
            machine.store(given, [(_NOTHING, 0, program.sizes[meant])])
    for number, (given, meant) in enumerate(zip(plan.outputs, program.outputs, strict=True)):
        if machine.load(given) != expected[meant]:
            raise PlanError(f"output {number} holds other data")


def _expected_labels(program: Program) -> list[Labels]:
    labels = [_joined([(tensor, 0, size)]) for tensor, size in enumerate(program.sizes)]
    for operation in program.operations:
        if isinstance(operation, Join):
            runs = [run for piece in operation.pieces for run in labels[piece]]
            labels[operation.result] = _joined(runs)
        elif isinstance(operation, View):
            size = program.sizes[operation.result]
            labels[operation.result] = _cut(labels[operation.source], operation.offset, size)
    return labels


def _joined(runs: Labels) -> Labels:
    joined: Labels = []
    for tensor, first, length in runs:
        if joined and joined[-1][0] == tensor and sum(joined[-1][1:]) == first:
            joined[-1] = (tensor, joined[-1][1], joined[-1][2] + length)
        elif length:
            joined.append((tensor, first, length))
    return joined


def _cut(runs: Labels, offset: int, size: int) -> Labels:
    part = []
    for tensor, first, length in runs:
        low, high = max(offset, 0), min(offset + size, length)
        if low < high:
            part.append((tensor, first + low, high - low))
        offset -= length
    return part


class _Machine:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # For each storage, the addresses at which runs start, and the runs.
        self.memory = [([0], [(_NOTHING, 0, s.size_bytes + 1)]) for s in plan.storages]

    def load(self, tensor: int) -> Labels:
        runs, first, last = self._isolate(tensor)
        return _joined(runs[first:last])

    def store(self, tensor: int, labels: Labels) -> None:
        place, (runs, first, last) = self.plan.places[tensor], self._isolate(tensor)
        if sum(length for _, _, length in labels) != self.plan.sizes[tensor]:
            raise PlanError(f"tensor {tensor} has the wrong size")
        starts = itertools.accumulate((length for _, _, length in labels), initial=place.offset)
        self.memory[place.storage][0][first:last] = list(starts)[:-1]
        runs[first:last] = labels

    def _isolate(self, tensor: int) -> tuple[Labels, int, int]:
        """Split the storage's runs at the tensor's ends; give them and the tensor's range."""
        place, size = self.plan.places[tensor], self.plan.sizes[tensor]
        starts, runs = self.memory[place.storage]
        if not size:
            return runs, 0, 0
        if place.offset < 0 or place.offset + size > self.plan.storages[place.storage].size_bytes:
            raise PlanError(f"tensor {tensor} leaves its storage")
        for edge in (place.offset, place.offset + size):
            index = bisect.bisect_right(starts, edge) - 1
            if head := edge - starts[index]:
                origin, first, length = runs[index]
                runs[index : index + 1] = (
                    (origin, first, head),
                    (origin, first + head, length - head),
                )
                starts.insert(index + 1, edge)
        first = bisect.bisect_left(starts, place.offset)
        return runs, first, bisect.bisect_left(starts, place.offset + size)

    def check_owners(self, role: Role, tensors: tuple[int, ...]) -> None:
        places = [self.plan.places[tensor] for tensor in tensors]
        whole = all(
            place.offset == 0
            and self.plan.storages[place.storage].role is role
            and self.plan.storages[place.storage].size_bytes == self.plan.sizes[tensor]
            for tensor, place in zip(tensors, places, strict=True)
        )
        if not whole or len(set(places)) != len(places):
            raise PlanError(f"not every {role.value} has a storage to itself")

    def check_operands(self, step: Step, *, may_share: tuple[int, ...]) -> None:
        plan, written = self.plan, step.results + step.workspaces
        if any(
            plan.storages[plan.places[tensor].storage].role in (Role.INPUT, Role.CONSTANT)
            for tensor in written
        ):
            raise PlanError(f"{step.name} writes into an input or a weight")
        if isinstance(step, Compute):
            offsets = [plan.places[t].offset for t in step.inputs + written if plan.sizes[t]]
            if any(offset if step.external else offset % ALIGNMENT for offset in offsets):
                raise PlanError(f"{step.name} gets a pointer at an offset that it cannot take")
        clashes = [
            position
            for position, tensor in enumerate(step.inputs)
            for result in written
            if self._overlap(tensor, result)
        ]
        if len(clashes) == 1 and clashes[0] in may_share:
            source = step.inputs[clashes[0]]
            if plan.places[source] == plan.places[step.results[0]]:
                clashes = []
        if clashes or any(itertools.starmap(self._overlap, itertools.combinations(written, 2))):
            raise PlanError(f"{step.name} writes over one of its own operands")

    def _overlap(self, a: int, b: int) -> bool:
        first, second, sizes = self.plan.places[a], self.plan.places[b], self.plan.sizes
        ends = first.offset + sizes[a], second.offset + sizes[b]
        return first.storage == second.storage and max(first.offset, second.offset) < min(ends)
