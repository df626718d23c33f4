"""The planner and its verifier, on plain programs."""

import itertools
import random
from dataclasses import replace

import pytest

from tvm_ext.memory.planner import Planner
from tvm_ext.memory.program import Compute, Copy, Join, Place, Program, Role, View
from tvm_ext.memory.verifier import PlanError, verify

STAGES = ("share_views", "compute_in_place", "plan_arena")


class Builder:
    def __init__(self):
        self.sizes, self.inputs, self.constants, self.operations = [], [], [], []

    def tensor(self, size, among=None):
        self.sizes.append(size)
        if among is not None:
            among.append(len(self.sizes) - 1)
        return len(self.sizes) - 1

    def input(self, size):
        return self.tensor(size, self.inputs)

    def add(self, kind, *fields, **options):
        self.operations.append(kind(f"op{len(self.operations)}", *fields, **options))

    def compute(self, size, *inputs, workspace=0, **options):
        result = self.tensor(size)
        workspaces = (self.tensor(workspace),) if workspace else ()
        self.add(Compute, inputs, (result,), workspaces, **options)
        return result

    def view(self, source, offset, size):
        self.add(View, source, offset, result := self.tensor(size))
        return result

    def join(self, *pieces):
        self.add(Join, pieces, result := self.tensor(sum(self.sizes[p] for p in pieces)))
        return result

    def program(self, *outputs):
        sizes = tuple(self.sizes)
        types = tuple((size, tensor % 2) for tensor, size in enumerate(sizes))
        parts = (self.inputs, self.constants, outputs, self.operations)
        return Program(sizes, types, *map(tuple, parts))


def planned(program, stages=STAGES):
    planner = Planner(program)
    for stage in stages:
        getattr(planner, stage)()
    plan = planner.plan()
    verify(program, plan)
    return plan


def reasons(plan):
    return [reason for step in plan.steps if isinstance(step, Copy) for reason in step.reasons]


def random_program(seed):
    rng, b = random.Random(seed), Builder()
    unit = rng.choice([64, 64, 32, 20])
    values = [b.input(4 * unit), b.input(unit), b.tensor(2 * unit, b.constants)]

    def pick():
        return rng.choice(values[-4:] if rng.random() < 0.7 else values)

    for _ in range(rng.randint(1, 25)):
        kind, source = rng.random(), pick()
        units = b.sizes[source] // unit
        if kind < 0.25:
            inputs = (source, pick())[: rng.randint(1, 2)]
            value = b.compute(b.sizes[source], *inputs, overwritable=tuple(range(len(inputs))))
        elif kind < 0.45:
            size, workspace = unit * rng.randint(0, 5), unit * rng.randint(0, 2)
            value = b.compute(size, source, pick(), workspace=workspace, overwritable=(0,))
        elif kind < 0.52:
            value = b.compute(unit * rng.randint(1, 4), source, pick(), external=True)
        elif kind < 0.62:
            value = b.view(source, 0, b.sizes[source])
        elif kind < 0.77:
            first = rng.randint(0, units)
            value = b.view(source, first * unit, rng.randint(0, units - first) * unit)
        else:
            value = b.join(source, *(pick() for _ in range(rng.randint(0, 3))))
        values.append(value)
    return b.program(values[-1], *(pick() for _ in range(rng.randint(0, 3))))


@pytest.mark.parametrize("on", list(itertools.product([True, False], repeat=3)))
def test_random_programs_pass_the_verifier(on):
    for seed in range(800 if all(on) else 80):
        plan = planned(random_program(seed), list(itertools.compress(STAGES, on)))
        assert plan.total_bytes(Role.ARENA) >= plan.lower_bound_bytes


@pytest.mark.parametrize("prepend", [False, True])
def test_growing_concatenates_are_all_free(prepend):
    b = Builder()
    pieces = [b.compute(256, b.input(64))]
    for _ in range(6):
        joined = b.join(*(pieces[::-1] if prepend else pieces))
        pieces.append(b.compute(128, joined))
    plan = planned(b.program(b.compute(64, b.join(*(pieces[::-1] if prepend else pieces)))))
    assert reasons(plan) == []
    assert plan.total_bytes(Role.ARENA) == 256 + 6 * 128


def test_an_input_that_starts_growing_concatenates_is_copied_once():
    b = Builder()
    pieces = [b.input(256)]
    pieces.append(b.compute(128, pieces[0]))
    for _ in range(4):
        pieces.append(b.compute(128, b.join(*pieces)))
    plan = planned(b.program(b.join(*pieces)))
    assert reasons(plan) == ["the piece is a model input"]
    assert plan.total_bytes(Role.ARENA) == 0


def test_a_piece_with_two_different_neighbours_is_copied_for_one():
    b = Builder()
    x = b.input(64)
    shared, left, right = (b.compute(64, x) for _ in range(3))
    plan = planned(b.program(b.compute(64, b.join(shared, left), b.join(shared, right))))
    assert reasons(plan) == ["the piece already lies beside other tensors"]


@pytest.mark.parametrize(("layers", "copies"), [(2, 0), (1, 1)])
def test_a_branch_replaces_the_half_that_it_has_finished_reading(layers, copies):
    b = Builder()
    whole = b.compute(256, b.input(64))
    branch = b.view(whole, 128, 128)
    for _ in range(layers):
        branch = b.compute(128, branch)
    plan = planned(b.program(b.compute(64, b.join(b.view(whole, 0, 128), branch))))
    assert len(reasons(plan)) == copies
    assert plan.last_reads[whole] == len(plan.steps) - 1 - copies


def test_the_dead_part_of_a_split_tensor_is_reused():
    b = Builder()
    whole = b.compute(1024, b.input(64))
    plan = planned(b.program(b.compute(64, b.compute(960, b.view(whole, 0, 64)))))
    assert plan.total_bytes(Role.ARENA) == 1024


def test_an_input_is_overwritten_only_by_its_last_reader():
    b = Builder()
    a = b.compute(256, b.input(64))
    first = b.compute(256, a, overwritable=(0,))
    last = b.compute(256, a, first, overwritable=(0,))
    plan = planned(b.program(b.compute(64, last)))
    assert plan.places[first] != plan.places[a] == plan.places[last]


def test_independent_steps_are_reordered_for_a_lower_peak():
    b = Builder()
    x = b.input(64)
    kept = b.compute(4096, x)
    reduced = b.compute(64, b.compute(4096, x))
    program = b.program(b.compute(64, kept, reduced))
    assert planned(program, STAGES[:2]).lower_bound_bytes == 2 * 4096 + 64
    assert planned(program).total_bytes(Role.ARENA) == 4096 + 64


def test_a_long_chain_needs_one_buffer():
    b = Builder()
    value = b.input(128)
    for _ in range(5000):
        value = b.view(b.compute(128, value, overwritable=(0,)), 0, 128)
    assert planned(b.program(b.compute(64, value))).total_bytes(Role.ARENA) == 128


def test_the_verifier_refuses_each_kind_of_wrong_plan():
    b = Builder()
    x = b.input(128)
    a = b.compute(128, x)
    c = b.compute(128, a, workspace=128)
    d = b.compute(128, c)
    out = b.compute(128, a, d)
    program, workspace = b.program(out), c + 1
    plan = planned(program)

    def moved(tensor, place):
        return replace(plan, places=(*plan.places[:tensor], place, *plan.places[tensor + 1 :]))

    wrong = {
        "argument 0 of op3 holds other data": moved(d, plan.places[a]),
        "op1 writes over one of its own": moved(workspace, plan.places[c]),
        "op2 writes over one of its own": moved(d, plan.places[c]),
        "writes into an input": moved(d, plan.places[x]),
        "offset that it cannot take": moved(a, Place(0, 4)),
        "leaves its storage": moved(a, Place(0, 4096)),
        "not every output has a storage": moved(out, plan.places[c]),
        "argument 0 of op1 holds other data": replace(plan, steps=plan.steps[1:]),
        "output 0 holds other data": replace(plan, steps=plan.steps[:-1]),
    }
    for message, bad in wrong.items():
        with pytest.raises(PlanError, match=message):
            verify(program, bad)
