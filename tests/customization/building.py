"""A small network with an operator to customise, built both ways."""

import numpy as np
import tvm
from tvm import relay

import tvm_ext
from tests.support import module, run
from tvm_ext.checking.inputs import random_inputs


def weight(*shape, seed=0):
    return relay.const(np.random.default_rng(seed).uniform(0.1, 1, shape).astype("float32") - 0.5)


def network():
    y = relay.var("x", shape=(1, 8, 6, 6))
    y = relay.nn.conv2d(y, weight(16, 8, 3, 3), kernel_size=3, channels=16)
    norm = [
        weight(16, seed=1),
        weight(16, seed=2),
        weight(16, seed=3),
        relay.const(np.ones(16, "f")),
    ]
    y = relay.nn.relu(relay.nn.batch_norm(y, *norm)[0])
    y = relay.reshape(relay.nn.max_pool2d(y, 2, 2), (4, 16))
    y = relay.nn.dense(y, relay.transpose(weight(16, 8, seed=4)))
    return module(relay.nn.softmax(relay.tanh(relay.nn.bias_add(y, weight(8, seed=5)))))


def yours(reasons):
    return [reason for reason in reasons if reason and ": your " in reason]


def like_stock(mod, target="llvm", *, level=3, config=None, **options):
    """Check the values against `relay.build`'s. Returns the library, and each reason for TVM."""
    inputs, report = random_inputs(mod), tvm_ext.Report()
    with tvm.transform.PassContext(opt_level=level, config=config, instruments=[report]):
        ours = tvm_ext.build(mod, target, **options)
    with tvm.transform.PassContext(opt_level=level, config=config):
        theirs = relay.build(mod, target, **options)
    for got, want in zip(run(ours, inputs), run(theirs, inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    return ours, {kernel["reason"] for kernel in report.to_dict()["kernels"]}
