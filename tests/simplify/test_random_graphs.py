"""Random graphs that are rich in no-ops and near misses, each built beside its NumPy value."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.simplify.support import interpret, ops
from tests.support import module
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import EliminateNoOps, FoldConstants, FoldScales, Simplify

SHAPE = (2, 4, 1, 6)
INTEGERS = ("int8", "uint8", "int16", "int32", "int64")


def reshape(rng, expr, value):
    shape = [1] * rng.integers(1, 5)
    size = value.size
    for prime in (2, 3, 5, 7):
        while size % prime == 0:
            shape[rng.integers(len(shape))] *= prime
            size //= prime
    shape[0] *= size
    return relay.reshape(expr, shape), value.reshape(shape)


def transpose(rng, expr, value):
    axes = rng.permutation(value.ndim).tolist()
    return relay.transpose(expr, axes), value.transpose(axes)


def repack(rng, expr, value):
    if value.ndim == 4:
        block = int(rng.integers(1, 4))
        padded = np.pad(value, [(0, 0), (0, -value.shape[1] % block), (0, 0), (0, 0)])
        blocks = padded.reshape(len(value), -1, block, *value.shape[2:])
        return relay.layout_transform(expr, "NCHW", f"NCHW{block}c"), np.moveaxis(blocks, 2, 4)
    if value.ndim == 5:
        plain = np.moveaxis(value, 4, 2).reshape(len(value), -1, *value.shape[2:4])
        layout = f"NCHW{value.shape[4]}c"
        return relay.layout_transform(expr, layout, "NHWC"), np.moveaxis(plain, 1, 3)
    return expr, value


def split_and_join(rng, expr, value):
    axis = int(rng.integers(value.ndim))
    cuts = [cut for cut in range(1, value.shape[axis]) if rng.random() < 2 / value.shape[axis]]
    parts, pieces = relay.split(expr, cuts, axis), np.split(value, cuts, axis)
    order = rng.permutation(len(pieces)).tolist() if rng.random() < 0.4 else range(len(pieces))
    joined = relay.concatenate([parts[i] for i in order], axis - value.ndim)
    return joined, np.concatenate([pieces[i] for i in order], axis)


def pad_and_slice(rng, expr, value):
    before, after, step = int(rng.integers(2)), int(rng.integers(2)), int(rng.choice([1, 1, -1]))
    widths = [(0, 0)] * (value.ndim - 1) + [(before, after)]
    begin, end = (0, value.shape[-1]) if step == 1 else (-1, -999)
    cut = relay.strided_slice(relay.nn.pad(expr, widths), [begin], [end], [step], [value.ndim - 1])
    return cut, np.pad(value, widths)[..., begin:end:step]


def cast(rng, expr, value):
    dtype = str(rng.choice(INTEGERS if value.dtype.kind != "f" else ["float32", "float64"]))
    return relay.cast(expr, dtype), value.astype(dtype)


def arithmetic(rng, expr, value):
    op = str(rng.choice(["add", "subtract", "multiply", "maximum", "floor_divide", "divide"]))
    shape = value.shape[-1:] if rng.random() < 0.5 else ()
    operand = rng.integers("divide" in op, 3, shape).astype(value.dtype)
    if op == "divide" and value.dtype.kind != "f":
        result = np.where(value < 0, -(-value.astype(object) // operand), value // operand)
    else:
        result = getattr(np, op)(value, operand)
    return getattr(relay, op)(expr, constant(operand)), result.astype(value.dtype)


STEPS = (reshape, transpose, transpose, repack, repack, split_and_join, pad_and_slice, cast)


def random_graph(seed, dtype):
    rng = np.random.default_rng(seed)
    data, weight = rng.integers(-100, 100, (2, *SHAPE)).astype(dtype)
    var = relay.var(f"x{seed}", shape=SHAPE, dtype=dtype)
    made = [(constant(weight), weight), (var, data)]
    for _ in range(14):
        source = made[-1] if rng.random() < 0.8 else made[rng.integers(len(made))]
        step = arithmetic if rng.random() < 0.25 else STEPS[rng.integers(len(STEPS))]
        made.append(step(rng, *source))
    exprs, values = zip(*made[1::7], strict=True)
    return list(exprs), list(values), {var.name_hint: data}


def assert_all_equal(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
def test_random_graphs_keep_their_values_and_reach_a_fixed_point(dtype, seeds=range(40)):
    removed = 0
    for seed in seeds:
        exprs, values, inputs = random_graph(seed, dtype)
        before = module(relay.Tuple(exprs))
        for transform in (EliminateNoOps(), FoldConstants(), FoldScales(), Simplify()):
            after = transform(before)
            assert_all_equal(interpret(after, inputs), values)
        tvm.ir.assert_structural_equal(Simplify()(after), after)
        removed += len(ops(before)) - len(ops(after))
    assert removed > 3 * len(seeds)


def test_simplified_random_graphs_compile_to_numpys_values():
    graphs = [random_graph(seed, ("float32", "int8")[seed % 2]) for seed in range(100, 130)]
    after = Simplify()(module(relay.Tuple([expr for exprs, _, _ in graphs for expr in exprs])))

    got = evaluate(after, {name: data for *_, inputs in graphs for name, data in inputs.items()})

    assert_all_equal(got, [value for _, values, _ in graphs for value in values])
