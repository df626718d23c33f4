"""Building a module with code generation alone, and looking at what came out."""

import json
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relay, te
from tvm.contrib import graph_executor

from tests.support import module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import TensorType
from tvm_ext.ir.kernel_call import KernelCall
from tvm_ext.support import findings

PASSES = [f"tvm_ext.transform.{name}" for name in ("ShareViews", "ComputeInPlace", "PlanArena")]


@dataclass
class Built:
    mod: tvm.IRModule
    library: relay.backend.executor_factory.GraphExecutorFactoryModule
    memory: dict
    kernels: list
    nodes: dict

    @property
    def working_nodes(self):
        nodes = json.loads(self.library.get_graph_json())["nodes"]
        return [n for n in nodes if n["op"] == "tvm_op" and n["attrs"]["func_name"] != "__nop"]

    @property
    def kernel_names(self):
        return [node["name"] for node in self.working_nodes]

    @property
    def copy_reasons(self):
        return [copy["reason"] for copy in self.memory["copies"]]

    @property
    def llvm(self):
        return "".join(
            m.get_source() for m in [self.library.lib, *self.library.lib.imported_modules]
        )

    def executor(self):
        return graph_executor.GraphModule(self.library["default"](tvm.cpu()))

    def check(self, reference=None, tolerance=1e-4):
        """Compare with unoptimised stock TVM."""
        inputs = random_inputs(self.mod)
        expected = evaluate(self.mod if reference is None else reference, inputs)
        assert_close(expected, run(self.library, inputs), rtol=tolerance, atol=tolerance)
        return self


def build(mod, target="llvm", *, off=(), opt_level=3, instruments=(), **options):
    mod = mod if isinstance(mod, tvm.IRModule) else module(mod)
    found = {}
    context = tvm.transform.PassContext(opt_level, disabled_pass=off, instruments=instruments)
    with findings.listening(found.__setitem__), context:
        library = compile_library(mod, tvm.target.Target(target, host=target), **options)
    return Built(mod, library, found["memory"], found["kernels"], found["nodes"])


def run_without_copies(built, inputs):
    """Run twice with every input and output bound to the caller's arrays."""
    executor = built.executor()
    bound = {name: tvm.nd.array(value) for name, value in inputs.items()}
    outputs = [executor.get_output(i) for i in range(executor.get_num_outputs())]
    outputs = [tvm.nd.array(np.full(out.shape, 77, out.dtype)) for out in outputs]
    for name, array in bound.items():
        executor.set_input_zero_copy(name, array)
    for index, array in enumerate(outputs):
        executor.set_output_zero_copy(index, array)
    executor.run()
    first = [output.numpy() for output in outputs]
    executor.run()
    np.testing.assert_equal([output.numpy() for output in outputs], first)
    np.testing.assert_equal({name: array.numpy() for name, array in bound.items()}, inputs)
    return first


def barrier(x):
    """An operator that fuses with nothing and never works in place."""
    return relay.sort(x)


def doubling_kernel(shape):
    """2 * x + 1 through a workspace, in parallel; it may overwrite x."""
    x = te.placeholder(shape)
    twice = te.compute(shape, lambda *i: x[i] * 2)
    result = te.compute(shape, lambda *i: twice[i] + 1)
    schedule = te.create_schedule(result.op)
    schedule[result].parallel(result.op.axis[0])
    function = tvm.lower(schedule, [x, result])["main"]
    return KernelCall("doubling", function, TensorType(shape, "float32"), (0,), ("layer/1",))
