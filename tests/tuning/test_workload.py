"""The names in records are a format: these tests pin them."""

import json
from pathlib import Path

import pytest
from tvm import relay

from tests.support import module
from tests.tuning.networks import TARGET, convolution, dense, tasks, weights
from tvm_ext.kernels.kernel import Kernel
from tvm_ext.kernels.library.lookup import Lookup
from tvm_ext.kernels.library.resize import Resampling
from tvm_ext.support.target import resolve_target
from tvm_ext.tuning.kernel_job import Timing, time_schedules
from tvm_ext.tuning.search import Search
from tvm_ext.tuning.workload import cpu_name, model_name

HASWELL = resolve_target("llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
WORKLOADS = Path(__file__).with_name("workloads_v1.json")


def inverted_residual():
    x = relay.var("x", shape=(1, 16, 28, 28))
    y = relay.nn.relu(relay.nn.conv2d(x, weights(64, 16, 1, 1)))
    y = relay.nn.conv2d(y, weights(64, 1, 3, 3), strides=2, padding=1, groups=64, channels=64)
    return module(relay.nn.conv2d(relay.nn.relu(y), weights(32, 64, 1, 1)))


def attention():
    query, key, value = (relay.var(name, shape=(2, 32, 16)) for name in "qkv")
    scores = relay.nn.softmax(relay.nn.batch_matmul(query, key))
    return module(relay.nn.batch_matmul(scores, relay.transpose(value, (0, 2, 1))))


NETWORKS = {
    "convolution": convolution,
    "dense": dense,
    "int8 dense": lambda: dense(dtype="int8"),
    "inverted residual": inverted_residual,
    "attention": attention,
}


def names_in(mod):
    return {"model": model_name(mod), "workloads": [t.space.workload for t in tasks(mod, HASWELL)]}


@pytest.mark.parametrize("name", NETWORKS)
def test_names_are_those_of_version_1(name):
    assert names_in(NETWORKS[name]()) == json.loads(WORKLOADS.read_text())[name]


def test_cpu_names():
    arm = resolve_target("llvm -mtriple=aarch64-linux-gnu -mattr=+neon,+dotprod")
    assert cpu_name(HASWELL) == "x86_64 haswell"
    assert cpu_name(arm) == "aarch64 generic +dotprod +neon"


def subclasses(base):
    ours = (kind for kind in base.__subclasses__() if kind.__module__.startswith("tvm_ext."))
    return [kind for child in ours for kind in (child, *subclasses(child))]


def test_every_kernel_with_a_choice_can_be_tuned():
    found = [task for network in NETWORKS.values() for task in tasks(network())]
    with_choices = {kind for kind in subclasses(Kernel) if "schedules" in vars(kind)}
    with_choices -= {Lookup, Resampling}  # have one schedule at most
    assert {type(task.problem.kernel) for task in found} == with_choices

    search = Search([task.space for task in found])
    for task in found:
        (proposed,) = search.propose(task.space, 1)
        untuned, schedule = task.schedules[task.untuned], task.schedules[proposed]
        *_, timing = time_schedules(task.problem, untuned, [schedule], str(TARGET), None)
        assert isinstance(timing, Timing) and timing.schedule == schedule != untuned
