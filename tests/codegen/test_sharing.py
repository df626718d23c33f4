"""Sharing in compiled libraries: by addresses, by missing kernels, and by values."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
from tvm import relay, tir

import tvm_ext
from tests.codegen.building import PASSES, barrier, build, doubling_kernel, run_without_copies
from tests.support import case_module, cases, module, run
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.kernel_call import KernelCall
from tvm_ext.support import findings


def check_both_ways(built):
    inputs = random_inputs(built.check().mod)
    np.testing.assert_equal(run_without_copies(built, inputs), run(built.library, inputs))
    return built


@pytest.mark.parametrize("case", cases("memory"))
def test_case(case):
    check_both_ways(build(mod := case_module(case)))
    heard = {}
    with findings.listening(heard.__setitem__):
        tvm_ext.build(mod)
    assert len(heard["kernels"]) <= case["expect"]["max_kernels"]


def test_kernels_get_the_shared_addresses():
    seen = {}
    tvm.register_func(
        "tests.codegen.saw", lambda name, a, b: seen.update({name: (a.value, b.value)}), True
    )

    def probe(name, x, source_rows, rows, overwritable=()):
        source, result = tir.decl_buffer((source_rows, 16)), tir.decl_buffer((rows, 16))
        body = tir.Evaluate(tir.call_packed("tests.codegen.saw", name, source.data, result.data))
        function = tir.PrimFunc([source, result], body)
        return KernelCall(name, function, TensorType((rows, 16), "float32"), overwritable).on([x])

    x = relay.var("x", shape=(4, 16))
    a, b = probe("a", x, 4, 2), probe("b", x, 4, 3)
    joined = probe("joined", relay.concatenate([a, b], 0), 5, 6)
    tail = probe("tail", relay.split(joined, [4])[1], 2, 2)
    updated = probe("updated", relay.reshape(relay.reshape(tail, [-1]), [2, 16]), 2, 2, (0,))
    build(probe("last", updated, 2, 1)).executor().run()

    assert seen["joined"][0] == seen["a"][1] == seen["b"][1] - 2 * 64
    assert seen["tail"][0] == seen["joined"][1] + 4 * 64
    assert seen["tail"][1] == seen["updated"][0] == seen["updated"][1] == seen["last"][0]
    assert all(pointer % 64 == 0 for pair in seen.values() for pointer in pair)


def test_views_of_inputs_weights_and_outputs_need_no_kernel():
    x = relay.var("x", shape=(4, 1, 16))
    weight = relay.const(np.random.default_rng(0).random((3, 16), "float32"))
    of_input = barrier(relay.strided_slice(relay.squeeze(x, [1]), [1], [3]))
    of_weight = barrier(relay.take(weight, relay.const(2), axis=0))
    of_output = barrier(relay.split(of_input, 2)[1])
    outputs = [relay.nn.batch_flatten(relay.expand_dims(of_input, 0)), of_weight, of_output]
    built = check_both_ways(build(relay.Tuple(outputs)))
    assert built.kernel_names == ["fused_sort", "fused_sort_1", "fused_sort_2"]
    assert built.memory["arena_bytes"] == 0


def test_outputs_that_would_alias_are_copied_with_a_reason():
    x = relay.var("x", shape=(2, 16))
    y, weight = barrier(x), relay.const(np.float32([1, 2]))
    part = relay.strided_slice(barrier(-x), [1], [2])
    outputs = [x, relay.reshape(x, [-1]), y, relay.Tuple([y, relay.reshape(y, [-1])]), weight, part]
    assert sorted(check_both_ways(build(relay.Tuple(outputs))).copy_reasons) == [
        "the output is part of a larger tensor",
        *["the output views a model input"] * 2,
        *["the output views a model output"] * 2,
        "the output views a weight",
    ]


def test_producers_write_into_a_concatenated_output():
    x = relay.var("x", shape=(1, 2, 16))
    first = barrier(x)
    joined = relay.concatenate([first, relay.exp(first), relay.reshape(barrier(-x), [1, 2, 16])], 1)
    built = check_both_ways(build(relay.reshape(relay.stack([joined, relay.abs(joined)], 0), [-1])))
    assert built.copy_reasons == []
    assert not any("concatenate" in name or "stack" in name for name in built.kernel_names)


def test_unaligned_parts_are_copied():
    x = relay.var("x", shape=(10,))
    parts = relay.split(barrier(x), 2)
    joined = relay.concatenate([barrier(parts[1]), barrier(parts[0])], 0)
    built = check_both_ways(build(barrier(joined)))
    assert built.copy_reasons == ["its offset is no multiple of 64 bytes"] * 2


def test_empty_tensors():
    x, empty = relay.var("x", shape=(2, 16)), relay.var("empty", shape=(0, 16))
    nothing = relay.strided_slice(barrier(x), [1], [1])
    outputs = [
        relay.concatenate([empty, nothing], 0),
        relay.concatenate([-nothing, barrier(-x)], 0),
    ]
    built = build(relay.Tuple(outputs))
    inputs = random_inputs(built.mod)
    np.testing.assert_equal(run(built.library, inputs), [inputs["empty"], np.sort(-inputs["x"])])


def test_only_elementwise_reads_are_overwritten():
    x = relay.var("x", shape=(16, 16))
    a, b = barrier(x), barrier(-x)
    variants = [
        relay.exp(barrier(x + x)),
        relay.reverse(barrier(x * x), 1),
        relay.transpose(a) + a,
        b + relay.strided_slice(b, [0], [1]),
        relay.cast(barrier(relay.abs(x)), "float16").astype("float32"),
    ]
    built = build(relay.Tuple([barrier(v) for v in variants])).check(tolerance=1e-3)
    in_place = [buffer["node"] for buffer in built.memory["buffers"] if buffer["in_place"]]
    assert in_place == ["fused_exp", "fused_cast_cast"]


def test_two_executors_run_at_once():
    kernel = doubling_kernel((64, 256))
    value = relay.var("x", shape=(64, 256))
    for _ in range(4):
        value = kernel.on([value])
    built = build(relay.sum(value, 1))

    def work(executor, seed):
        for x in np.random.default_rng(seed).random((100, 64, 256), "float32"):
            executor.run(x=x)
            np.testing.assert_allclose(executor.get_output(0).numpy(), (16 * x + 15).sum(1), 1e-4)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [built.executor(), built.executor()], [0, 1]))


def random_graph(seed):
    """Tensors of n rows, whose length is or is not a multiple of the alignment."""
    rng = random.Random(seed)
    width = rng.choice([16, 16, 8])
    weight = relay.const(np.random.default_rng(seed).random((2, width), "float32"))
    values = [(weight, 2), (relay.var("x", shape=(4, width)), 4)]
    for _ in range(22):
        (a, rows), (b, other_rows) = rng.choice(values[-3:]), rng.choice(values)
        first = rng.randrange(rows)
        options = [
            (barrier(a), rows),
            (relay.annotation.stop_fusion(-a), rows),
            (relay.annotation.stop_fusion(a - b), rows)
            if rows == other_rows
            else (barrier(a), rows),
            (relay.reverse(a, 1), rows),
            (relay.reshape(relay.transpose(relay.expand_dims(a, 0), [1, 0, 2]), [rows, -1]), rows),
            (relay.strided_slice(a, [first], [rows]), rows - first),
            (relay.split(a, [first])[0], first) if first else (relay.copy(a), rows),
            *[(relay.concatenate(rng.sample([a, b], 2), 0), rows + other_rows)] * 2 * (rows < 6),
        ]
        values.append(rng.choice(options))
    return module(relay.Tuple([value for value, _ in [values[-1], *rng.sample(values, 3)]]))


@pytest.mark.parametrize("seed", range(9))
def test_random_graphs_give_the_same_bits_with_and_without_sharing(seed):
    mod = random_graph(seed)
    inputs = random_inputs(mod)
    expected = evaluate(mod, inputs)
    for off in ([], PASSES, [PASSES[seed % 3]]):
        np.testing.assert_equal(run_without_copies(build(mod, off=off), inputs), expected)
