"""Small graphs, and running them through the kernels."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from tests.support import calls, module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import constant
from tvm_ext.ir.kernel_call import OP, KernelCall
from tvm_ext.kernels import Cpu, SelectKernels
from tvm_ext.support.target import resolve_target

HOST = Cpu.of(resolve_target(None))
# Every vector width that this machine can run.
TARGETS = [None, "llvm"] + (["llvm -mcpu=core-avx2"] if HOST.lanes == 16 else [])


class Maker:
    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.count = 0

    def input(self, *shape, dtype="float32"):
        self.count += 1
        return relay.var(f"x{self.count}", shape=shape, dtype=dtype)

    def weight(self, *shape):
        scale = 1.5 / np.sqrt(np.prod(shape[1:]))
        return constant(self.rng.uniform(-scale, scale, shape), "float32")

    def conv(self, x, inputs, outputs, size=1, *, groups=1, **attrs):
        size = (size, size) if isinstance(size, int) else size
        weight = self.weight(outputs, inputs // groups, *size)
        y = relay.nn.conv2d(x, weight, groups=groups, channels=outputs, kernel_size=size, **attrs)
        return relay.nn.bias_add(y, self.weight(outputs))

    def choose(self, *options):
        return options[self.rng.integers(len(options))]


def select(mod, target=None, choose=None):
    target = resolve_target(target)
    return SelectKernels(Cpu.of(target), choose)(tvm_ext.optimize(mod, target))


def kinds(mod):
    return [KernelCall.of(node).name.rsplit("_", 1)[0] for node in calls(mod, OP)]


class Checked:
    """Outputs with their values under stock TVM, to hold several builds against."""

    def __init__(self, outputs):
        self.mod = module(relay.Tuple(list(outputs)))
        self.inputs = random_inputs(self.mod)
        self.expected = evaluate(self.mod, self.inputs)

    def on(self, target=None, choose=None):
        selected = select(self.mod, target, choose)
        with tvm.transform.PassContext():
            library = compile_library(selected, resolve_target(target))
        results = run(library, self.inputs)
        assert_close(self.expected, results, rtol=1e-4, atol=1e-4)
        for alone, shared in zip(results, run_on_five_threads(library, self.inputs), strict=True):
            np.testing.assert_array_equal(alone, shared)
        return selected


def run_on_five_threads(library, inputs):
    def in_a_new_pool():  # TVM has one for each calling thread
        tvm.get_global_func("runtime.config_threadpool")(1, 5)
        assert tvm.runtime.num_threads() == 5
        return run(library, inputs)

    with mock.patch.dict(os.environ, TVM_NUM_THREADS="5"), ThreadPoolExecutor(1) as caller:
        return caller.submit(in_a_new_pool).result()
