"""Images that overflow the L2 cache, which a small cache makes of small ones."""

from dataclasses import replace

import pytest
from tvm import relay

from tests.kernels.graphs import TARGETS, Checked, Maker, select
from tests.kernels.test_convolution import integer_conv
from tests.support import calls, module
from tvm_ext.ir.kernel_call import OP, KernelCall
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.kernel import schedules_of


def with_l2(monkeypatch, size_bytes):
    usual = Cpu.of
    monkeypatch.setattr(Cpu, "of", lambda target: replace(usual(target), l2_bytes=size_bytes))


def having(**fields):
    def choose(kernel):
        return next((s for s in schedules_of(kernel) if fields.items() <= vars(s).items()), None)

    return choose


@pytest.mark.parametrize(("target", "side"), [*zip(TARGETS, (4, 0, 3), strict=False), (None, 0)])
def test_values_stay(monkeypatch, target, side):
    with_l2(monkeypatch, 2048)
    make = Maker(side)
    x = make.conv(make.input(2, 3, 9, 23), 3, 40)
    gated = relay.nn.relu(x * make.weight(40, 1, 1)) + make.input(9, 1)
    outputs = [
        make.conv(gated, 40, 56, 3, padding=1),
        make.conv(x, 40, 24, (1, 3), strides=(1, 2), dilation=(1, 2), padding=(0, 3)),
        make.conv(x, 40, 24),
        integer_conv(make, make.input(1, 32, 8, 12, dtype="uint8"), 3, (16, 32, 3, 3)),
    ]
    Checked(outputs).on(target, having(winograd=side, rows=0, paired=0))


@pytest.mark.parametrize(("taps", "side"), [(1, 0), (3, 0), (3, 4)])
@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_large_input_is_prefetched(monkeypatch, taps, side, is_large):
    with_l2(monkeypatch, 2**14 if is_large else 2**20)
    make = Maker()
    x = make.conv(make.input(1, 3, 18, 18), 3, 32)
    mod = module(make.conv(x, 32, 32, taps))
    nodes = calls(select(mod, choose=having(winograd=side, rows=0, paired=0)), OP)
    body = KernelCall.of(nodes[1]).function.script()
    fetches = [line for line in body.splitlines() if "prefetch" in line and "(p0" in line]
    assert bool(fetches) == is_large
