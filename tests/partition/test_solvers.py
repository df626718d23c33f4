import itertools

import pytest

from testbed import partition_graphs as graphs
from tvm_ext.partition.connected import connected_regions, pieces
from tvm_ext.partition.phases import Problem, fewest_regions, latest_regions


def assert_valid(problem, regions):
    offloaded = [node for node, target in enumerate(problem.targets) if target]
    assert sorted(itertools.chain(*regions)) == offloaded
    assert all(len({problem.targets[node] for node in region}) == 1 for region in regions)
    assert graphs.is_acyclic(problem.inputs, regions)


def random_problem(seed, size, count, reach=6):
    return Problem(*graphs.plain_graph(graphs.random_steps(seed, size, count, reach)))


def test_the_checker_sees_a_cycle():
    chain = [[], [0], [1]]
    assert graphs.is_acyclic(chain, [[0, 1]])
    assert not graphs.is_acyclic(chain, [[0, 2]])


def set_partitions(items):
    if not items:
        yield []
        return
    for rest in set_partitions(items[1:]):
        yield [[items[0]], *rest]
        for i in range(len(rest)):
            yield [*rest[:i], [items[0], *rest[i]], *rest[i + 1 :]]


def test_the_exact_search_agrees_with_trying_every_grouping():
    for seed in range(60):
        problem = random_problem(seed, 8, 2, reach=3)
        offloaded = [node for node, target in enumerate(problem.targets) if target]
        fewest = min(
            len(groups)
            for groups in set_partitions(offloaded)
            if all(len({problem.targets[node] for node in group}) == 1 for group in groups)
            and graphs.is_acyclic(problem.inputs, groups)
        )
        assert graphs.exact_minimum(problem.inputs, problem.targets) == fewest


@pytest.mark.parametrize(("count", "slack"), [(1, 1.0), (2, 1.01), (3, 1.01)])
def test_region_counts_reach_the_minimum(count, slack):
    found = fewest = 0
    for seed in range(334):
        problem = random_problem(seed, 10 + seed % 50, count)
        regions = fewest_regions(problem)
        assert_valid(problem, regions)
        found += len(regions)
        fewest += graphs.exact_minimum(problem.inputs, problem.targets)
    assert fewest <= found <= slack * fewest


def test_the_latest_regions_are_as_few_and_hold_no_node_earlier():
    moved = 0
    for seed in range(100):
        problem = random_problem(seed, 30, 1)
        first, last = fewest_regions(problem), latest_regions(problem)
        assert_valid(problem, last)
        assert len(last) == len(first)
        early, late = ({n: i for i, nodes in enumerate(x) for n in nodes} for x in (first, last))
        assert all(early[node] <= late[node] for node in early)
        moved += early != late
    assert moved > 20


def test_connected_regions_hold_together_and_cannot_merge_further():
    for seed in range(150):
        problem = random_problem(seed, 30, 1 + seed % 3)
        regions = connected_regions(problem)
        assert_valid(problem, regions)
        assert pieces(problem, regions) == regions
        for a, b in itertools.combinations(regions, 2):
            if (
                problem.targets[a[0]] == problem.targets[b[0]]
                and len(pieces(problem, [a + b])) == 1
            ):
                others = [region for region in regions if region not in (a, b)]
                assert not graphs.is_acyclic(problem.inputs, [a + b, *others])


@pytest.mark.parametrize("solve", [fewest_regions, connected_regions])
def test_a_deep_graph_needs_no_recursion(solve):
    size = 6000
    problem = Problem([[n - 1] if n else [] for n in range(size)], ["A", "A", None] * (size // 3))
    assert len(solve(problem)) == size // 3
