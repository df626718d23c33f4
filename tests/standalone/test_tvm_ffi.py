"""Calls through `tvm_ffi`, the convention of TVM since Relax, in an environment of its own."""

import sys
from pathlib import Path

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.standalone.support import IMAGE, image, output_of
from tests.support import module, unavailable
from tvm_ext.runtime import Session

PYTHON = Path(sys.prefix, "tvm-ffi", "bin", "python")
HEAD = """
import sys, numpy as np, tvm_ffi
library = tvm_ffi.load_module(sys.argv[1])
def refusal(*arguments):
    try:
        library.main(*arguments)
    except ValueError as error:
        return str(error)
"""


@pytest.fixture
def call(tmp_path):
    if not PYTHON.exists():
        unavailable("needs ci/tvm-ffi.sh")
    return lambda path, text: output_of(PYTHON, "-I", "-c", HEAD + text, path, cwd=tmp_path)


def test_it_returns_the_outputs_or_fills_the_callers(built, call, tmp_path):
    np.savez(tmp_path / "case", image(), *Session(built.library).run({IMAGE: image()}).values())
    program = """
from concurrent.futures import ThreadPoolExecutor
x, *expected = np.load("case.npz").values()
def agrees(outputs):
    pairs = zip(map(np.from_dlpack, outputs), expected, strict=True)
    return all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)
assert agrees(library.net(x)) and agrees(library.main(tvm_ffi.from_dlpack(x)))
mine = [np.zeros_like(array) for array in expected]
assert library.net(x, *mine) is None and agrees(mine)
assert all(map(agrees, ThreadPoolExecutor(4).map(library.net, [x] * 40)))
for wrong in ([], [7], [None], [x.astype("f8")], [x[..., ::-1]], [x[..., :9].copy()]):
    print(refusal(*wrong))
print(refusal(x, mine[0][:, :5].copy(), mine[1]))
"""
    count, *kinds, shape, output = call(built.library, program).split("\n", 6)
    assert "got 0 arguments" in count
    assert all('"image:0" takes a contiguous float32[1, 3, 24, 24]' in said for said in kinds)
    assert "not [1, 3, 24, 9]" in shape and "has the shape [1, 10], not [1, 5]" in output


def test_a_lone_output_comes_back_in_its_true_shape(call, tmp_path):
    mods = [
        module(relay.var("x", shape=(n, 2), dtype="int8") > relay.const(1, "int8")) for n in (1, 3)
    ]
    built = tvm_ext.build_standalone(mods, tmp_path / "main.so")
    program = """
for rows in (3, 1):
    print(np.from_dlpack(library.main(np.arange(2 * rows, dtype="i1").reshape(-1, 2))).tolist())
"""
    lines = call(built.library, program).splitlines()
    assert lines == ["[[False, False], [True, True], [True, True]]", "[[False, False]]"]
