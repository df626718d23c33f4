"""Whole graphs in standalone libraries, on buffers that end where the memory does."""

import ctypes
import mmap

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.kernels import test_convolution, test_elementwise, test_matmul
from tests.kernels.graphs import Checked, Maker
from tests.support import module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.runtime import Session
from tvm_ext.runtime.interface import MOST_AXES, TENSOR, Options
from tvm_ext.runtime.library import Library


def fenced(like, at_end):
    """An array right before, or right after, a page that faults."""
    pages = -(-like.nbytes // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = (pages - 1) * mmap.PAGESIZE - like.nbytes if at_end else mmap.PAGESIZE
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def skewed(like):
    """An array that is aligned like its elements, and no better."""
    return fenced(np.empty(like.size + 1, like.dtype), False)[1:].reshape(like.shape)


def run_on(place, path, inputs, like):
    """Through the C interface, with an arena of NaN."""
    functions = (library := Library(str(path))).functions
    arena, context = np.full(2**23, np.nan, "float32"), ctypes.c_void_p()
    assert functions["create"](Options(3, arena.ctypes.data, arena.nbytes), context, None) == 0
    sides = [list(map(place, inputs.values())), list(map(place, like))]
    for buffer, array in zip(sides[0], inputs.values(), strict=True):
        buffer[...] = array
    packed = [
        b"".join(
            TENSOR.pack(x.ctypes.data, x.nbytes, x.ndim, *x.shape, *[0] * (MOST_AXES - x.ndim))
            for x in side
        )
        for side in sides
    ]
    status = functions["run"](context, *map(ctypes.create_string_buffer, packed), None)
    library.functions["destroy"](context)
    assert status == 0
    assert all(map(np.array_equal, sides[0], inputs.values())), "an input was written"
    return sides[1]


def stock_kernels():
    """Operators that are left to TVM, with workspaces inside and outside their parallel loops."""
    make = Maker()
    x, rows = make.input(1, 4, 6, 7, 5), make.input(3, 40_000)
    boxes = relay.abs(make.input(1, 12, 6))
    counts, valid, positions = relay.vision.get_valid_counts(boxes, 0.2, -1, 1)
    return Checked(
        [
            relay.nn.conv3d(x, make.weight(4, 4, 3, 3, 3), channels=4, kernel_size=(3, 3, 3)),
            relay.cumsum(make.input(5, 7, dtype="int32"), axis=1),
            relay.nn.fast_softmax(rows),
            relay.argmax(rows, axis=1),
            relay.vision.non_max_suppression(valid, counts, positions, return_indices=False),
            relay.cast(make.input(9), "float16") * relay.const(3, "float16"),
        ]
    )


def borders():
    """Outputs that are inputs, weights, each other, or empty, and an input that is not read."""
    make = Maker()
    x, empty = make.input(3, 5), make.input(0, 4)
    y = relay.exp(x)
    parts = relay.split(y, 3)
    return Checked(
        [x, y, y, parts[1], make.weight(2, 2), empty, relay.zeros_like(make.input(2)), y > x + x]
    )


@pytest.mark.parametrize(
    "graph",
    [
        test_convolution.blocks,
        test_convolution.integer_convolutions,
        test_matmul.products,
        test_matmul.attentions,
        test_elementwise.reductions,
        stock_kernels,
        borders,
    ],
)
def test_kernels_stay_inside_the_callers_buffers(graph, tmp_path):
    checked = graph()
    path = tvm_ext.build_standalone(checked.mod, tmp_path / "m.so").library
    for place in (lambda x: fenced(x, True), lambda x: fenced(x, False), skewed):
        actual = run_on(place, path, checked.inputs, checked.expected)
        assert_close(checked.expected, actual, rtol=1e-4, atol=1e-4)


def test_sorts_are_stable_as_numpys(tmp_path):
    rng, inputs, results, expected = np.random.default_rng(0), {}, [], []
    kinds = [("float32", 1), ("float16", 0), ("float64", -1), ("int8", 2), ("int64", 1)]
    for dtype, axis in [*kinds, ("uint8", 0)]:
        x = inputs[dtype] = rng.integers(-9, 9, (4, 23, 5)).astype(dtype)
        if "float" in dtype:
            x.flat[rng.choice(x.size, 40)] = [np.nan, -np.nan, np.inf, -np.inf, -0.0] * 8
        var, rising = relay.var(dtype, shape=x.shape, dtype=dtype), np.argsort(x, axis, "stable")
        falling = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
        top = falling.take(range(3), axis)
        results += [relay.argsort(var, axis), relay.sort(var, axis, is_ascend=False)]
        results += relay.topk(var, 3, axis, dtype="int64")
        expected += [rising.astype("int32"), np.take_along_axis(x, falling, axis)]
        expected += [np.take_along_axis(x, top, axis), top]
    path = tvm_ext.build_standalone(module(relay.Tuple(results)), tmp_path / "m.so").library

    for want, got in zip(expected, Session(path, threads=3).run(inputs).values(), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_what_needs_tvms_runtime_is_refused_with_the_remedy(tmp_path):
    make = Maker()
    mod = module(make.conv(make.input(1, 16, 28, 28), 16, 32, 3))
    with pytest.raises(tvm_ext.Error, match="Leave out --backend dnnl"):
        tvm_ext.build_standalone(mod, tmp_path / "m.so", backends=["dnnl"])
    with pytest.raises(tvm_ext.Error, match="for Linux"):
        tvm_ext.build_standalone(mod, tmp_path / "m.so", "llvm -mtriple=x86_64-pc-windows-msvc")
    assert not list(tmp_path.iterdir())
