import numpy as np
import pytest
import tvm
from tvm import relay

from tests.partition import graphs
from tests.partition.graphs import ops, regions, target
from tests.support import case_module, cases
from tvm_ext import assert_equivalent
from tvm_ext.partition import AnnotateAndMerge, Partition, inline_regions


def annotate_then_stock(names):
    return tvm.transform.Sequential([AnnotateAndMerge(names), relay.transform.PartitionGraph()])


both_ways = pytest.mark.parametrize("partition", [Partition, annotate_then_stock])


def is_flat(function):
    result = function.checked_type.ret_type
    fields = result.fields if isinstance(result, relay.TupleType) else [result]
    return all(isinstance(t, relay.TensorType) for t in [*fields, *function.checked_type.arg_types])


@pytest.mark.parametrize("case", cases("partition"))
def test_case(case):
    before = case_module(case)
    names = [target(*supported) for supported in case["setup"]["partition"].values()]

    after = Partition(names)(before)

    assert 0 < len(regions(after)) <= case["expect"]["max_regions"]
    assert all(map(is_flat, regions(after)))
    assert_equivalent(before, inline_regions(after))
    stock_finish = annotate_then_stock(names)(before)
    assert all(map(is_flat, regions(stock_finish)))
    assert_equivalent(before, inline_regions(stock_finish))


@both_ways
@pytest.mark.parametrize("count", [1, 2, 3])
def test_random_graphs_keep_their_values_and_place_each_operator_once(partition, count):
    x = np.linspace(-1, 2, 4)
    names = graphs.targets(count)
    supported = dict(zip(names, graphs.SUPPORT.values(), strict=False))
    for seed in range(15):
        steps = graphs.random_steps(seed, 25, count)
        before = graphs.to_module(steps)

        after = partition(names)(before)

        np.testing.assert_array_equal(
            graphs.interpret(after, after["main"], x), graphs.interpret(before, before["main"], x)
        )
        assert all(set(ops(f)) <= set(supported[f.attrs["Compiler"]]) for f in regions(after))
        assert not set(ops(after["main"])) & set(sum(supported.values(), ()))
        assert sum(len(ops(f)) for f in after.functions.values()) == len(steps)
