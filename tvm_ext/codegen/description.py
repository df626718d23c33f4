"""A planned program as plain data. Each output format, and the report, is written from it alone."""

from dataclasses import dataclass, replace

import tvm
from tvm import relay

from tvm_ext.backends.ethos_u.launch import Launch
from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.lowering import Lowered
from tvm_ext.codegen.origin import Origin
from tvm_ext.ir.assumptions import Requirement
from tvm_ext.ir.cases import caches_of, conditions_of, requirements_of
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.sizes import Symbol, most, symbols_of
from tvm_ext.memory.program import Compute, Copy, Place, Plan, Role, Storage
from tvm_ext.support.text import UniqueNames


@dataclass(frozen=True)
class Tensor:
    number: int  # tells apart the tensors that have one place at different times
    type: TensorType  # bytes, for a workspace and for what only a copy touches
    size_bytes: int
    place: Place
    last_read: int | None  # of a call's result, as a position in `Description.calls`
    capacity: tuple[int, ...] | None = None  # of a cache: the shape that gives its strides


@dataclass(frozen=True)
class Call:
    """One step: of a kernel's body, an external region, an NPU, or none of them, which copies."""

    name: str  # a C identifier, unlike that of any other call or input
    origin: Origin
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    workspaces: tuple[Tensor, ...]
    body: Body | None = None
    in_place: bool = False  # the body has one pointer for an input and the result
    region: relay.Function | None = None  # takes whole storages
    launch: Launch | None = None  # its operands are those of `ethos_u.driver.write_call`
    copy_reasons: tuple[str, ...] = ()  # each input goes to the result at the same position

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """A tensor for each pointer of the body."""
        return self.inputs + (() if self.in_place else self.results) + self.workspaces


@dataclass(frozen=True)
class Description:
    """Each input, weight and output has a storage to itself, but for the two ends of a cache.

    A tensor is compact at its true shape, and its place has room for it at the bounds.
    """

    storages: tuple[Storage, ...]  # the first is the arena
    inputs: tuple[tuple[str, Tensor], ...]
    weights: tuple[tuple[Tensor, tvm.nd.NDArray], ...]
    calls: tuple[Call, ...]  # in the order of running
    outputs: tuple[Tensor, ...]
    lower_bound_bytes: int  # the most bytes of the arena that are live at once
    peak_call: int | None
    requirements: tuple[Requirement, ...] = ()  # on the free dimensions
    conditions: tuple[tuple[str, bool], ...] = ()  # inputs that must be true, or false

    @property
    def dimensions(self) -> tuple[Symbol, ...]:
        """Each is, alone, the extent of an input's axis."""
        return symbols_of(*(extent for _, tensor in self.inputs for extent in tensor.type.shape))

    def total_bytes(self, *roles: Role) -> int:
        return sum(storage.size_bytes for storage in self.storages if storage.role in roles)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor, _ in self.weights)


def describe(lowered: Lowered, plan: Plan, main: relay.Function) -> Description:
    program, names = lowered.program, UniqueNames(lowered.input_names)
    operations = {op.name: op for op in program.operations if isinstance(op, Compute)}
    variants: dict[tuple[Body, int], Body] = {}

    def tensor(number: int, like: int) -> Tensor:
        """The plan may put a copy in the place of a tensor of the program, `like`."""
        size = plan.sizes[number]
        typed = lowered.types[like] if like < len(lowered.types) else TensorType((size,), "uint8")
        return Tensor(number, typed, size, plan.places[number], plan.last_reads.get(number))

    def call(step: Compute | Copy) -> Call:
        meant = step if isinstance(step, Copy) else operations[step.name]
        bare = Call(
            names.take(f"copy_{step.name}" if isinstance(step, Copy) else step.name),
            lowered.origins.get(step.name, Origin()),
            tuple(map(tensor, step.inputs, meant.inputs)),
            tuple(map(tensor, step.results, meant.results)),
            tuple(map(tensor, step.workspaces, meant.workspaces)),
        )
        if isinstance(step, Copy):
            return replace(bare, inputs=_with_true_sizes(bare), copy_reasons=step.reasons)
        if isinstance(body := lowered.callees[step.name], Launch):
            return replace(bare, launch=body)
        if not isinstance(body, Body):
            return replace(bare, region=body)
        for position in step.overwritable:
            source = bare.inputs[position]
            if source.size_bytes and source.place == bare.results[0].place:
                if (body, position) not in variants:
                    variants[body, position] = body.overwriting(position, len(step.inputs))
                return replace(bare, body=variants[body, position], in_place=True)
        return replace(bare, body=body)

    # Relay's variables may share a name. As in TVM's executor, it then means the last of them.
    last = {name: position for position, name in enumerate(lowered.input_names)}
    inputs = {
        name if last[name] == position else names.take(name): tensor(number, number)
        for position, (name, number) in enumerate(
            zip(lowered.input_names, program.inputs, strict=True)
        )
    }
    outputs = list(map(tensor, plan.outputs, program.outputs))
    for cache in caches_of(main):
        buffer, past = outputs[cache.output], inputs[cache.input]
        assert plan.outputs[cache.output] == program.outputs[cache.output], "a cache was copied"
        capacity = tuple(map(most, buffer.type.shape))
        filled = replace(buffer.type, shape=cache.shape)
        outputs[cache.output] = replace(buffer, type=filled, capacity=capacity)
        inputs[cache.input] = replace(past, place=buffer.place, capacity=capacity)
    read = {plan.places[number].storage for step in plan.steps for number in step.inputs}
    weights = [(tensor(number, number), data) for number, data in lowered.weights.items()]
    return Description(
        plan.storages,
        tuple(inputs.items()),
        tuple((weight, data) for weight, data in weights if weight.place.storage in read),
        tuple(map(call, plan.steps)),
        tuple(outputs),
        plan.lower_bound_bytes,
        plan.peak_step,
        requirements_of(main),
        conditions_of(main),
    )


def _with_true_sizes(copy: Call) -> tuple[Tensor, ...]:
    """The planner cuts what it copies out of the bytes at the bounds; the result knows better."""
    pairs = zip(copy.inputs, copy.results, strict=True)
    return tuple(replace(x, type=y.type) if y.type.is_free else x for x, y in pairs)
