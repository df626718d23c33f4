import numpy as np
import pytest
import tvm
from tvm import relay
from tvm.relay.dataflow_pattern import is_constant, is_op, wildcard
from tvm.relay.op.contrib.register import register_pattern_table

from testbed import partition_graphs as graphs
from testbed.partition_graphs import ops, regions, target
from tests.support import calls, case_module, cases, module, run
from tvm_ext import Error, assert_equivalent
from tvm_ext.partition import AnnotateAndMerge, Partition, TransferCost, inline_regions
from tvm_ext.support import findings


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


def parse(text):
    return relay.transform.InferType()(relay.fromtext(f'#[version = "0.0.5"]\n{text}'))


def partitioned(partition, before, *supported):
    """The regions' operators, after checking the values and that the input is untouched."""
    text = before.astext()
    after = partition([target(*supported)])(before)
    assert before.astext() == text
    assert all(map(is_flat, regions(after)))
    assert_equivalent(before, inline_regions(after))
    return sorted(ops(function) for function in regions(after))


T = "Tensor[(4), float32]"


@both_ways
def test_a_chain_of_lets_is_one_region(partition):
    before = parse(f"""def @main(%x: {T}) {{
        let %a = abs(%x); let %pair = (%a, %x); let %b = add(%pair.0, %pair.1); sin(%b) }}""")
    assert partitioned(partition, before, "abs", "add") == [["abs", "add"]]


@both_ways
def test_no_region_spans_a_branch(partition):
    before = parse(f"""def @main(%x: {T}) {{
        %0 = abs(%x);
        %1 = sum(%0);
        %2 = greater(%1, 1f);
        %3 = if (%2) {{ %4 = add(%0, %x); negative(%4) }} else {{ negative(%0) }};
        add(%3, %0) }}""")
    found = partitioned(partition, before, "abs", "add", "negative")
    assert found == [["abs"], ["add"], ["add", "negative"], ["negative"]]


@both_ways
def test_loops_and_several_functions(partition):
    before = parse(f"""
        def @twice(%y: {T}) -> {T} {{ add(%y, %y) }}
        def @main(%x: {T}) {{
            let %step = abs(%x);
            let %loop = fn (%i: int32, %v: {T}) -> {T} {{
                if (less(%i, 3)) {{ %loop(subtract(%i, -1), add(%v, %step)) }} else {{ %v }}
            }};
            abs(@twice(%loop(0, %x))) }}""")
    assert partitioned(partition, before, "abs", "add") == [["abs"], ["abs"], ["add"], ["add"]]


@both_ways
@pytest.mark.parametrize("supported", [("split",), ("concatenate",), ("split", "concatenate")])
def test_a_whole_tuple_crosses_a_border_as_tensors(partition, supported):
    parts = relay.split(relay.var("x", shape=(4, 2)), 2).astuple()
    joined = relay.op._make.concatenate(parts, 1)
    before = module(relay.Tuple([relay.Tuple([joined, relay.Tuple([])]), parts]))
    assert partitioned(partition, before, *supported) == [list(supported)]


@both_ways
def test_a_shared_constant_is_bound_in_each_region(partition):
    x, weight = relay.var("x", shape=(4,)), relay.const(np.arange(4, dtype="float32"))
    before = module(relay.add(relay.multiply(x + weight, weight), weight))
    assert partitioned(partition, before, "add") == [["add"], ["add"]]
    assert [len(f.params) for f in regions(partition([target("add")])(before))] == [1, 1]


@both_ways
def test_operators_without_arguments(partition):
    before = module(relay.var("x", shape=(4,)) + relay.ones((4,), "float32"))
    expected = [["ones", "add"]] if partition is Partition else [["add"]]
    assert partitioned(partition, before, "ones", "add") == expected


def test_a_module_with_data_types_and_match():
    before = parse(f"""
        type Choice {{ Keep({T}), Flip({T}) }}
        def @main(%x: {T}) {{
            %0 = abs(%x);
            match (Flip(%0)) {{ Keep(%a) => add(%a, %0), Flip(%b) => negative(add(%b, %0)) }} }}""")
    found = partitioned(Partition, before, "abs", "add", "negative")
    assert found == [["abs"], ["add"], ["add", "negative"]]


def test_connected_regions_keep_siblings_apart():
    x = relay.var("x", shape=(4,))
    before = module(relay.abs(x) * relay.negative(x))
    names = [target("abs", "negative")]
    assert len(regions(Partition(names)(before))) == 1
    assert len(regions(Partition(names, connected=True)(before))) == 2


@pytest.mark.parametrize("make", [Partition, AnnotateAndMerge])
def test_a_second_run_changes_nothing(make):
    again = make(graphs.targets(2))
    once = again(graphs.to_module(graphs.random_steps(0, 20, 2)))
    tvm.ir.assert_structural_equal(again(once), once)


def test_targets_can_be_added_by_a_later_pass():
    before = graphs.to_module(graphs.random_steps(1, 20, 2))
    first, second = graphs.targets(2)
    for steps in (
        [Partition(first), Partition(second)],
        [AnnotateAndMerge(first), annotate_then_stock(second)],
    ):
        after = tvm.transform.Sequential(steps)(before)
        assert {f.attrs["Compiler"] for f in regions(after)} == {first, second}
        assert_equivalent(before, inline_regions(after))


def scale_relu_table():
    pattern = is_op("nn.relu")(is_op("multiply")(wildcard(), is_constant()))
    return [("tabled.scale_relu", pattern, lambda root: len(root.checked_type.shape) == 1)]


register_pattern_table("tabled", scale_relu_table)


def scale_relu(shape):
    return relay.nn.relu(relay.var("x", shape=shape) * relay.const(2.0))


@both_ways
def test_pattern_tables_and_their_checks_are_obeyed(partition):
    before = module(scale_relu((4,)))
    (region,) = regions(after := partition(["tabled"])(before))
    assert region.body.op.attrs["Composite"] == "tabled.scale_relu"
    assert_equivalent(before, inline_regions(after))
    assert not regions(partition(["tabled"])(module(scale_relu((4, 4)))))


@both_ways
def test_a_later_pattern_does_not_swallow_an_earlier_targets_operator(partition):
    before, relu = module(scale_relu((4,))), target("nn.relu")
    for names in ([relu, "tabled"], ["tabled", relu]):
        after = partition(names)(before)
        assert [f.attrs["Compiler"] for f in regions(after)] == names[:1]
        assert_equivalent(before, inline_regions(after))


def test_stock_code_generators_and_executors_take_the_regions(tmp_path):
    for op in ("add", "subtract"):
        tvm.ir.register_op_attr(op, "target.ccompiler", lambda _: True, level=20)
    x = relay.var("x", shape=(4, 4))
    before = module(relay.sin(x + x) - x)
    after = Partition("ccompiler")(before)
    assert len(regions(after)) == 2
    relay.build(after, "llvm").export_library(tmp_path / "m.so")
    inputs = {"x": np.linspace(0, 1, 16, dtype="float32").reshape(4, 4)}
    (result,) = run(tvm.runtime.load_module(str(tmp_path / "m.so")), inputs)
    np.testing.assert_allclose(result, np.sin(2 * inputs["x"]) - inputs["x"], atol=1e-6)


def test_a_vendors_optimize_hook_sees_each_region():
    name = target("add", "exp")
    tvm.register_func(f"relay.ext.{name}.optimize", relay.transform.FoldConstant().__call__)
    x = relay.var("x", shape=(4,))
    (region,) = regions(Partition(name)(module(x + relay.exp(relay.const(1.0)))))
    assert ops(region) == ["add"]


def published(run_pass, mod):
    found = {}
    with findings.listening(found.__setitem__):
        return run_pass(mod), found


def test_a_region_that_does_not_repay_its_transfers_returns_to_the_host():
    x = relay.var("x", shape=(1, 16, 32, 32))
    weight = relay.const(np.ones((16, 16, 3, 3), "float32"))
    before = module(relay.abs(relay.sin(relay.nn.conv2d(x, weight))))
    name = target("nn.conv2d", "abs")

    after, found = published(Partition(name, cost=True), before)

    assert [ops(f) for f in regions(after)] == [["nn.conv2d"]]
    (region,) = found["regions"]
    assert region["operators"][0]["work"] == 30 * 30 * 16 * 16 * 9
    assert (region["input_bytes"], region["output_bytes"]) == (4 * 16 * 32 * 32, 4 * 16 * 30 * 30)
    reasons = {host["op"]: host["reason"] for host in found["host_operators"]}
    assert "unsupported" in reasons["sin"] and "does not repay" in reasons["abs"]
    assert not regions(Partition(name, cost=TransferCost(launch_seconds=1))(before))


def test_an_unrelated_part_must_repay_its_own_transfers():
    product = relay.nn.dense(relay.var("x", shape=(64, 64)), relay.var("w", shape=(64, 64)))
    before = module(relay.Tuple([product, relay.abs(relay.var("big", shape=(1 << 20,)))]))
    after = Partition(target("nn.dense", "abs"), cost=True)(before)
    assert [ops(f) for f in regions(after)] == [["nn.dense"]]


def test_a_users_cost_sends_composites_back_as_plain_operators():
    tail = relay.abs(relay.negative(relay.abs(scale_relu((4,)))))
    names = ["tabled", target("abs", "negative")]
    after = Partition(names, cost=lambda region: 2.5 - len(region.operators))(module(tail))
    assert [call.op for call in calls(after)] == ["multiply", "nn.relu", None]


def test_layer_names_survive():
    span = relay.Span(relay.SourceName("block/1"), 0, 0, 0, 0)
    before = module(relay.Call(relay.op.get("abs"), [relay.var("x", shape=(4,))], span=span))
    after, found = published(Partition(target("abs")), before)
    assert found["regions"][0]["operators"][0]["layer"] == "block/1"
    assert calls(inline_regions(after))[0].layer == "block/1"


def broken(_):
    raise ValueError("no shape rule")


register_pattern_table("brittle", lambda: [("brittle.abs", is_op("abs")(wildcard()), broken)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Partition("dnln"), 'unknown back end "dnln"'),
        (lambda: AnnotateAndMerge(["ethos-u55-7"]), '"ethos-u55-7".*ethos-u55-128'),
        (lambda: Partition([3]), "3 is no name"),
        (lambda: Partition(target("abs", check=broken)), r'"test\d+" for abs.*no shape rule'),
        (lambda: Partition("brittle"), '"brittle.abs".*no shape rule'),
        (lambda: Partition(target("abs"), cost=broken), "cost failed.*no shape rule"),
        (lambda: Partition(target("abs"), cost=lambda _: float("nan")), "cost is NaN"),
        (lambda: Partition(target("abs"), cost=3), "cost is 3"),
    ],
)
def test_errors_name_their_cause(make, message):
    with pytest.raises(Error, match=message):
        make()(module(relay.abs(relay.var("x", shape=(4,)))))
