import itertools
import random

import pytest

from tvm_ext.layout.solver import Net, Problem, solve


def random_problem(seed, variables):
    rng = random.Random(seed)
    costs = [[rng.randrange(20) for _ in range(rng.randint(1, 3))] for _ in range(variables)]
    nets = []
    for _ in range(rng.randint(1, 2 * variables)):
        ends = rng.choices(range(variables), k=rng.randint(2, 4))  # one may come twice, as in x * x
        pins = tuple((v, tuple(rng.choice(["a", "b", "c", None]) for _ in costs[v])) for v in ends)
        nets.append(Net(rng.randrange(1, 40), pins))
    return Problem(costs, nets)


def price(problem, choice):
    total = sum(options[taken] for options, taken in zip(problem.costs, choice, strict=True))
    for net in problem.nets:
        wanted = {labels[choice[variable]] for variable, labels in net.pins} - {None}
        total += net.weight * len(list(wanted)[1:])
    return total


def brute_force(problem):
    choices = itertools.product(*(range(len(options)) for options in problem.costs))
    return min(price(problem, choice) for choice in choices)


def test_equals_brute_force():
    for seed in range(300):
        problem = random_problem(seed, 1 + seed % 8)
        assert price(problem, solve(problem)) == brute_force(problem), seed


@pytest.mark.parametrize("table_limit", [3, 9, 30])
def test_without_room_for_tables_it_is_still_no_worse_than_the_start(table_limit):
    gained = 0
    for seed in range(60):
        problem = random_problem(seed, 25)
        start = price(problem, [0] * 25)
        found = price(problem, solve(problem, table_limit=table_limit))
        assert found <= start, seed
        gained += found < start
    assert gained > 50


def test_a_wide_graph_moves_as_one():
    """As in a DenseNet block, where each concatenate reads all earlier layers."""
    layers = 30
    costs = [[0]] * layers + [[0, 1]] * layers
    either = ("plain", "packed")
    nets = [
        Net(100, ((layer, ("packed",)), *((layers + j, either) for j in range(layer, layers))))
        for layer in range(layers)
    ]

    assert solve(Problem(costs, nets))[layers:] == [1] * layers
