"""External regions beside the arena, from a C code generator with a constant loader."""

import numpy as np
import pytest
import tvm
from tvm import relay, te

from tests.codegen.building import PASSES, barrier, build, run_without_copies
from tests.support import run

SHAPE = (4, 16)
WEIGHT = np.linspace(1, 2, 64, dtype="float32").reshape(SHAPE)
C_SOURCE = """
#include <tvm/runtime/packed_func.h>
static tvm::runtime::Array<tvm::runtime::NDArray> weights;
static int keep(tvm::runtime::Array<tvm::runtime::NDArray> given) { weights = given; return 0; }
static int scale(DLTensor* x, DLTensor* y) {
  for (int i = 0; i < 64; ++i)
    ((float*)y->data)[i] = ((float*)x->data)[i] * ((float*)weights[0]->data)[i];
  return 0;
}
TVM_DLL_EXPORT_TYPED_FUNC(SYMBOL, scale);
TVM_DLL_EXPORT_TYPED_FUNC(__init_SYMBOL, keep);
"""


@tvm.register_func("relay.ext.tests_codegen_llvm", override=True)
def compile_with_llvm(region):
    """Stands for the regions made by `tripled`, and checks its arguments' shapes as usual."""
    x = te.placeholder(SHAPE)
    y = te.compute(SHAPE, lambda *i: x[i] + x[i] + x[i])
    return tvm.build(te.create_schedule(y.op), [x, y], "llvm", name=region.attrs["global_symbol"])


@tvm.register_func("relay.ext.tests_codegen_c", override=True)
def compile_to_c(region):
    symbol = str(region.attrs["global_symbol"])
    create = tvm.get_global_func("runtime.CSourceModuleCreate")
    return create(C_SOURCE.replace("SYMBOL", symbol), "cc", [symbol], [f"{symbol}_const_0"])


def region(compiler, symbol, make_body):
    x = relay.var("argument", shape=SHAPE)
    attrs = {"Compiler": compiler, "Primitive": 1, "global_symbol": symbol}
    return relay.Function([x], make_body(x)).with_attr(attrs)


@pytest.mark.parametrize("off", [[], PASSES])
def test_regions_get_whole_buffers_of_their_own_shape(off):
    tripled = region("tests_codegen_llvm", "tripled", lambda x: x + x + x)
    x = relay.var("x", shape=(64,))
    of_input = tripled(relay.reshape(x, SHAPE))
    doubled = barrier(relay.concatenate([of_input, -of_input], 0))
    of_part = tripled(relay.split(doubled, 2)[1])
    outputs = [of_input, relay.reshape(tripled(of_part), [-1]), tripled(barrier(of_input))]
    built = build(relay.Tuple(outputs), off=off)

    inputs = {"x": np.random.default_rng(0).integers(-99, 99, 64).astype("float32")}
    first = 3 * inputs["x"].reshape(SHAPE)
    expected = [first, 9 * np.sort(-first).ravel(), 3 * np.sort(first)]
    np.testing.assert_equal(run(built.library, inputs), expected)
    np.testing.assert_equal(run_without_copies(built, inputs), expected)
    assert built.memory["external_bytes"] >= 2 * 256
    assert [kernel["kind"] for kernel in built.kernels].count("external") == 4


def test_a_c_region_gets_its_weights_from_the_constant_loader(tmp_path):
    scaled = region("tests_codegen_c", "scaled", lambda x: x * relay.const(WEIGHT))
    built = build(relay.abs(scaled(relay.exp(relay.var("x", shape=SHAPE)))))
    built.library.export_library(tmp_path / "model.so", options=["-std=c++17"])
    x = np.linspace(-1, 1, 64, dtype="float32").reshape(SHAPE)
    (y,) = run(tvm.runtime.load_module(str(tmp_path / "model.so")), {"x": x})
    np.testing.assert_allclose(y, np.exp(x) * WEIGHT, rtol=1e-5)
