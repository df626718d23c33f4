"""A build packs a convolution's weight once, from the model's own array."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from testbed.interpreter import interpret
from tests.support import calls, module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.ir.graph import constant
from tvm_ext.ir.late_weights import with_packed_weight
from tvm_ext.layout import PackLayouts

CONVOLUTION = "nn.contrib_conv2d_NCHWc"


def layers(kernel_layout):
    x = relay.var("x", shape=(1, 3, 7, 5))
    for inputs, outputs, taps in (3, 16, (1, 1)), (16, 32, (3, 2)), (32, 16, (1, 1)):
        extents = dict(zip("OIHW", (outputs, inputs, *taps), strict=True))
        values = np.random.default_rng(inputs).uniform(-1, 1, [extents[a] for a in kernel_layout])
        x = relay.nn.conv2d(x, constant(values, "float32"), kernel_layout=kernel_layout)
        x = relay.nn.relu(x)
    return module(x)


@pytest.mark.parametrize("kernel_layout", ["OIHW", "OHWI", "HWIO"])
def test_a_late_weight_is_the_models_array_and_packs_to_the_usual_one(kernel_layout):
    before = layers(kernel_layout)
    late = calls(PackLayouts(4, late_weights=True)(before), CONVOLUTION)[1:]
    usual = calls(PackLayouts(4)(before), CONVOLUTION)[1:]
    for call, written, expected in zip(late, calls(before, "nn.conv2d")[1:], usual, strict=True):
        assert np.shares_memory(call.inputs[1].value, written.inputs[1].value)
        for_tvm = with_packed_weight(call, [expected.inputs[0].expr, call.inputs[1].expr])
        tvm.ir.assert_structural_equal(for_tvm, expected.expr)


@tvm.instrument.pass_instrument
class Watcher:
    def __init__(self):
        self.weight_ranks = set()

    def run_after_pass(self, mod, info):
        if info.name.endswith("PackLayouts"):
            self.weight_ranks |= {len(call.inputs[1].shape) for call in calls(mod, CONVOLUTION)}


def test_an_instrument_sees_packed_weights_and_the_library_is_the_same():
    mod, watcher, libraries = layers("OIHW"), Watcher(), []
    for instruments in [], [watcher]:
        with tvm.transform.PassContext(3, instruments=instruments):
            libraries.append(tvm_ext.build(mod))
    assert watcher.weight_ranks == {6}
    late, usual = ({n: a.numpy().tobytes() for n, a in x.get_params().items()} for x in libraries)
    assert late == usual
    inputs = random_inputs(mod)
    assert_close(interpret(mod, inputs), run(libraries[0], inputs), rtol=1e-4, atol=1e-4)


def test_without_our_kernels_tvm_gets_packed_weights():
    mod = layers("OIHW")
    with tvm.transform.PassContext(3, disabled_pass=["tvm_ext.transform.SelectKernels"]):
        library = tvm_ext.build(mod)
    inputs = random_inputs(mod)
    assert_close(interpret(mod, inputs), run(library, inputs), rtol=1e-4, atol=1e-4)
