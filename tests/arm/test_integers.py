"""NEON's integer kernels under qemu, bit for bit against NumPy."""

import dataclasses

import numpy as np
import pytest
import tvm

import tvm_ext
from testbed import arm
from tests.arm import layers
from tests.kernels.graphs import Maker, kinds
from tvm_ext.codegen import compile_library
from tvm_ext.ir.graph import Graph, Kind
from tvm_ext.kernels import Cpu, SelectKernels
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.support.target import resolve_target

PLAIN, DOT_PRODUCT, I8MM = map(arm.target_of, ("cortex-a53", "cortex-a76", "neoverse-v1"))


def select(graph, target, choose=None, *, portable=False):
    cpu = dataclasses.replace(Cpu.of(resolve_target(target)), portable=portable)
    return SelectKernels(cpu, choose)(tvm_ext.optimize(graph.mod, target))


@pytest.fixture
def check(emulate, tmp_path):
    def run(graph, target, choose=None, *, portable=False):
        selected, library = select(graph, target, choose, portable=portable), tmp_path / "model.so"
        with tvm.transform.PassContext():
            built = compile_library(selected, resolve_target(target))
        built.export_library(library, cc=arm.COMPILER)
        actual = emulate(library, target, graph.inputs, graph.expected)
        for expected, values in zip(graph.expected, actual, strict=True):
            np.testing.assert_array_equal(values, expected)
        return selected

    return run


def any_schedule(seed):
    make = Maker(seed)
    return lambda kernel: make.choose(*schedules_of(kernel))


@pytest.mark.parametrize(
    ("target", "portable"),
    [(PLAIN, False), (PLAIN, True), (DOT_PRODUCT, False), (I8MM, False), (I8MM, True)],
)
def test_products(check, target, portable):
    check(layers.products(), target, any_schedule(1) if portable else None, portable=portable)


@pytest.mark.parametrize(("target", "seed"), [(PLAIN, 0), (DOT_PRODUCT, 1)])
def test_depthwise(check, target, seed):
    found = kinds(check(layers.windows(seed), target))
    assert found.count("depthwise") == 4
    assert any(kind.startswith("conv2d_depthwise") for kind in found)


def test_pairs_of_products_never_overflow_int16(check):
    make = layers.Layers(2)
    x = make.image(1, 20, 3, 7)
    x.values[..., :2] = -128
    for weights in ((-127, 127), (-127, -126), (-128, -127)):
        make.keep(make.convolve(x, 12, weights=weights))
    make.keep(make.requantize(make.convolve(x, 8, (3, 3), padding=(1,) * 4, weights=(-127, 127))))
    check(make, arm.target_of("cortex-a72"))


def test_requantization_rounds_as_litert_does(check):
    check(layers.roundings(), DOT_PRODUCT)


def test_portable_panels_are_the_same_bytes_for_every_core():
    make = layers.Layers(0)
    make.keep(make.convolve(make.image(1, 40, 6, 8), 24, (3, 3)))

    def panels(target):
        def choose(kernel):
            return next((s for s in schedules_of(kernel) if s.vectors == 2), None)

        nodes = Graph(select(make, target, choose, portable=True)["main"].body).nodes
        return max((node.value.tobytes() for node in nodes if node.kind is Kind.CONSTANT), key=len)

    assert panels(PLAIN) == panels(DOT_PRODUCT) == panels(I8MM)
    assert len(panels(PLAIN)) == 24 * 40 * 9
