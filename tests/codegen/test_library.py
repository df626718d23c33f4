"""The library as a stand-in for that of `relay.build`."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tvm
from tvm import relay, te, tir
from tvm.contrib.debugger import debug_executor

from tests.codegen.building import PASSES, barrier, build, doubling_kernel
from tests.support import module, run, unavailable
from tvm_ext import Error
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.codegen import code_of
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.kernel_call import KernelCall

X = relay.var("x", shape=(8, 128))
UNARY = [relay.exp, relay.abs, relay.negative, relay.floor, relay.sigmoid, relay.ceil, relay.tanh]


def weight(*shape, seed=0):
    return relay.const(np.random.default_rng(seed).uniform(0.1, 1, shape).astype("float32"))


@pytest.fixture(scope="module")
def many_kernels():
    """Enough distinct kernels for several LLVM modules."""
    kernel, value = doubling_kernel((8, 128)), X
    for unary in UNARY:
        value = kernel.on([unary(value)])
    return relay.sum(value + weight(8, 128), 1)


def many_kernels_in_numpy(x):
    for unary in (
        np.exp,
        abs,
        np.negative,
        np.floor,
        lambda v: 1 / (1 + np.exp(-v)),
        np.ceil,
        np.tanh,
    ):
        x = 2 * unary(x) + 1
    return (x + weight(8, 128).data.numpy()).sum(1)


def test_an_exported_library_runs_with_tvm_alone(many_kernels, tmp_path):
    built = build(many_kernels)
    assert code_of(built.library).imported_modules
    x = random_inputs(built.mod)["x"]
    np.save(tmp_path / "x.npy", x)
    built.library.export_library(tmp_path / "model.so")
    script = (
        "import numpy, sys, tvm\n"
        "m = tvm.runtime.load_module('./model.so')['default'](tvm.cpu())\n"
        "m['set_input']('x', tvm.nd.array(numpy.load('x.npy'))); m['run']()\n"
        "numpy.save('y.npy', m['get_output'](0).numpy()); assert 'tvm_ext' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for result in (np.load(tmp_path / "y.npy"), *run(built.library, {"x": x})):
        np.testing.assert_allclose(result, many_kernels_in_numpy(x), rtol=1e-5)


def test_a_library_links_for_aarch64(many_kernels, tmp_path):
    if not shutil.which("aarch64-linux-gnu-g++"):
        unavailable("aarch64-linux-gnu-g++ is not installed")
    built = build(many_kernels, "llvm -mtriple=aarch64-linux-gnu -mattr=+neon")
    built.library.export_library(tmp_path / "model.so", cc="aarch64-linux-gnu-g++")
    assert (tmp_path / "model.so").read_bytes()[18] == 183  # ELF's e_machine


def test_a_system_library_registers_its_functions(many_kernels):
    runtime = relay.backend.Runtime("cpp", {"system-lib": True})
    built = build(many_kernels, runtime=runtime, mod_name="mine")
    assert built.library.lib.get_function("__tvm_is_system_module")()
    assert {node["attrs"]["func_name"][:12] for node in built.working_nodes} == {"tvmgen_mine_"}


def test_each_distinct_kernel_is_compiled_once_and_allocates_nothing(many_kernels):
    value = many_kernels
    for seed in range(3):
        image = relay.broadcast_to(relay.mean(value), (1, 8, 12, 12))
        value = relay.nn.conv2d(barrier(image), weight(8, 8, 3, 3, seed=seed), padding=1)
    built = build(value)
    for name, calls in (("doubling", 7), ("fused_nn_conv2d", 3)):
        assert sum(kernel.startswith(name) for kernel in built.kernel_names) == calls
        assert len(re.findall(f"^define .*@{name}", built.llvm, re.MULTILINE)) == 1
    assert "AllocWorkspace" not in built.llvm
    assert sum(buffer["kind"] == "workspace" for buffer in built.memory["buffers"]) >= 10
    sizes = built.library.function_metadata["__tvm_main__"].workspace_sizes
    assert [int(size) for size in sizes.values()] == [built.memory["arena_bytes"]]


def test_inputs_keep_their_names_and_order_even_if_unused():
    names = ["unused", "p0", 'größe "1":0', "arena"]
    unused, *used = (relay.var(name, shape=(4,)) for name in names)
    body = (used[0] - used[1]) * used[2] + weight(4)
    built = build(tvm.IRModule.from_expr(relay.Function([unused, *used], body)))
    inputs = random_inputs(built.mod)
    _, a, b, c = inputs.values()
    np.testing.assert_allclose(run(built.library, inputs), [(a - b) * c + weight(4).data.numpy()])
    assert [built.executor().get_input_index(name) for name in names] == [0, 1, 2, 3]


def test_equal_weights_are_stored_once():
    zeros = [relay.const(np.full(128, zero, "float32")) for zero in (0.0, -0.0)]
    value = X
    for constant in (weight(128), weight(128), weight(128, seed=1), *zeros):
        value = barrier(value + constant)
    assert len(build(value).check().library.get_params()) == 4


def test_the_library_copies_only_the_weights_that_the_user_holds():
    constant, param, made = (weight(128, seed=seed) for seed in range(3))
    source = module(X + constant)
    built = build(X + constant + param + made, source=source, params={"w": param.data})
    inputs = random_inputs(built.mod)
    before = run(built.library, inputs)
    for held in (constant, param):
        held.data.copyfrom(np.zeros(128, "float32"))
    np.testing.assert_equal(run(built.library, inputs), before)
    assert built.library.get_params()["p2"].same_as(made.data)
    assert built.library.ir_mod is source


def test_float_and_vector_lets_compile():
    source, result = tir.decl_buffer((8,)), tir.decl_buffer((8,))
    scalar, vector = tir.Var("scalar", "float32"), tir.Var("vector", "float32x8")
    mask, inner, lanes = (
        tir.Var("mask", "uint1x8"),
        tir.Var("inner", "float32x8"),
        tir.Ramp(0, 1, 8),
    )
    squared = tir.Let(inner, vector + tir.Broadcast(scalar, 8), inner * inner)
    body = tir.BufferStore(result, tir.Select(mask, squared, vector), [lanes])
    body = tir.LetStmt(mask, vector > tir.Broadcast(0.0, 8), body)
    body = tir.LetStmt(scalar, source[0], tir.LetStmt(vector, source[lanes], body))
    kernel = KernelCall("lets", tir.PrimFunc([source, result], body), TensorType((8,), "float32"))
    x = np.linspace(-1, 1, 8, dtype="float32")
    (y,) = run(build(kernel.on([relay.var("x", shape=(8,))])).library, {"x": x})
    np.testing.assert_allclose(y, np.where(x > 0, (x + x[0]) ** 2, x), rtol=1e-6)


def test_integer_division_by_a_tensor_compiles():
    divisors = np.int8([3, -3, 7, -50])
    built = build(
        relay.floor_divide(relay.var("x", shape=(2, 4), dtype="int8"), relay.const(divisors))
    )
    inputs = random_inputs(built.mod)
    np.testing.assert_equal(run(built.library, inputs), [inputs["x"] // divisors])


def test_an_error_in_a_kernel_reaches_the_caller():
    x = te.placeholder((4,))
    y = te.extern((4,), [x], lambda *_: tir.call_packed("no.such.function"), dtype="float32")
    function = tvm.lower(te.create_schedule(y.op), [x, y])["main"]
    call = KernelCall("failing", function, TensorType((4,), "float32"))
    with pytest.raises(tvm.TVMError, match=r"no\.such\.function"):
        build(call.on([relay.var("x", shape=(4,))])).executor().run()


def test_stock_operators_of_many_kinds():
    image = relay.var("image", shape=(1, 6, 6, 4))
    ints = relay.var("ints", shape=(2, 32), dtype="int8")
    scale, zero = relay.const(0.1), relay.const(3)
    statistics = (weight(4, seed=seed) for seed in range(4))
    inner = relay.var("inner", shape=(8, 128))
    composite = relay.Function([inner], relay.exp(inner) + inner).with_attr("Composite", "mine")
    outputs = [
        relay.nn.batch_norm(image, *statistics, axis=3)[0],
        relay.qnn.op.dequantize(
            relay.qnn.op.requantize(ints, scale, zero, scale, zero), scale, zero
        ),
        relay.nn.softmax(relay.nn.dropout(X)),
        relay.nn.layer_norm(X, weight(128), weight(128, seed=1)),
        relay.logical_not(relay.annotation.stop_fusion(relay.greater(X, relay.const(0.0)))),
        relay.cumsum(X, 1),
        relay.argsort(X),
        relay.max(X),
        relay.zeros((0, 3), "float32"),
        relay.Tuple([]),
        relay.concatenate(relay.split(X, 2, axis=1), 0),
        relay.cast(X, "float16") * relay.const(2, "float16"),
    ]
    kernel = weight(2, 2, 3, 4)
    nhwc = relay.nn.conv2d_transpose(image, kernel, data_layout="NHWC", kernel_layout="HWOI")
    nchw = relay.nn.conv2d_transpose(
        relay.transpose(image, [0, 3, 1, 2]), relay.transpose(kernel, [3, 2, 0, 1])
    )
    reference = module(
        relay.Tuple([*outputs, relay.exp(X) + X, relay.transpose(nchw, [0, 2, 3, 1])])
    )
    build(relay.Tuple([*outputs, composite(X), nhwc])).check(reference, 1e-3)


def test_bfloat16_operators():
    narrow = relay.annotation.stop_fusion(relay.cast(X, "bfloat16"))
    build(relay.cast(relay.annotation.stop_fusion(narrow + narrow), "float32")).check()


def test_8_bit_convolution_does_not_saturate():
    x = relay.var("x", shape=(1, 16, 4, 4), dtype="uint8")
    kernel = relay.const(np.full((16, 16, 1, 1), 127, "int8"))
    built = build(relay.nn.conv2d(x, kernel, out_dtype="int32"), "llvm -mcpu=core-avx2")
    assert "pmadd.ub" not in built.llvm
    build(built.mod, "llvm -mcpu=cascadelake")  # stock's kernel aborts LLVM here


def test_an_operator_without_a_kernel_is_named():
    x = relay.var("x", shape=(4, 4, 1, 2))
    conv = relay.nn.conv2d(x, weight(2, 2, 1, 1), data_layout="HWNC")
    with pytest.raises(Error, match=r"TVM cannot compile nn\.conv2d"):
        build(conv)


@pytest.fixture(scope="module")
def branching():
    a = barrier(X)
    parts = [barrier(relay.exp(barrier(a))), barrier(relay.reshape(barrier(a), [16, 64]))]
    return module(relay.sum(barrier(relay.concatenate([relay.reshape(p, [-1]) for p in parts], 0))))


def test_each_pass_can_be_turned_off(branching):
    everything = build(branching).check()
    assert everything.copy_reasons == []
    assert everything.memory["arena_bytes"] == everything.memory["lower_bound_bytes"]
    no_views, not_in_place, no_arena = (build(branching, off=[name]).check() for name in PASSES)
    assert set(no_views.copy_reasons) == {"ShareViews is off"}
    assert set(not_in_place.copy_reasons) == {"ComputeInPlace is off"}
    assert not any(buffer["in_place"] for buffer in not_in_place.memory["buffers"])
    for built, storages in ((everything, 1), (no_arena, 3)):
        homes = {b["storage"] for b in built.memory["buffers"] if b["home"] == "arena"}
        assert len(homes) == storages


@pytest.mark.parametrize(("opt_level", "expected"), [(0, []), (1, []), (2, PASSES)])
def test_instruments_see_the_passes_that_the_level_allows(branching, opt_level, expected):
    seen = []

    @tvm.instrument.pass_instrument
    class Recorder:
        def run_before_pass(self, _, info):
            seen.append(info.name)

    build(branching, opt_level=opt_level, instruments=[Recorder()]).check()
    assert [name for name in seen if name in PASSES] == expected


def test_the_limit_names_the_peak_and_its_tensors():
    body = relay.sum(doubling_kernel((8, 128)).on([barrier(X)]))
    assert build(body, memory_limit_bytes=8192).memory["peak"]["node"] == "doubling"
    message = r'8,192 bytes.*=8,191.*at doubling \(layer "layer/1"\).*fused_sort with 4,096'
    with pytest.raises(Error, match=message):
        build(body, memory_limit_bytes=8191)


def test_the_debug_executor_times_each_node(many_kernels, tmp_path):
    built = build(many_kernels)
    library = built.library
    executor = debug_executor.create(library.graph_json, library.lib, tvm.cpu(), str(tmp_path))
    executor.set_input(**library.params, **random_inputs(built.mod))
    times = executor.run_individual(1)
    assert all(times[built.nodes[kernel["name"]]][0] > 0 for kernel in built.kernels)
    assert len(executor.profile().calls) == len(built.kernels)


@pytest.mark.parametrize("asked, levels", [("", {"2", None}), (" -opt-level=1", {"1"})])
def test_only_our_kernels_leave_llvms_highest_level(many_kernels, asked, levels):
    library = build(many_kernels, f"llvm -mtriple=x86_64-linux-gnu{asked}").library
    targets = [m["_get_target_string"]() for m in code_of(library)._collect_dso_modules()]
    assert {(re.findall(r"-opt-level=(\d)", target) or [None])[0] for target in targets} == levels


def test_llvms_lowest_level_gives_a_library_that_runs(many_kernels, tmp_path):
    built = build(many_kernels, "llvm -opt-level=0")
    built.library.export_library(tmp_path / "model.so")
    x = random_inputs(built.mod)["x"]
    np.testing.assert_allclose(run(built.library, {"x": x})[0], many_kernels_in_numpy(x), rtol=1e-4)
