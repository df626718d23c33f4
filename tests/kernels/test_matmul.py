import functools

import numpy as np
import pytest
from tvm import relay

from tests.kernels.graphs import HOST, TARGETS, Checked, Maker, kinds
from tests.support import calls
from tvm_ext.ir.graph import constant
from tvm_ext.kernels.kernel import schedules_of

HEAVY = ("nn.dense", "nn.matmul", "nn.batch_matmul", "nn.softmax")


@functools.cache
def products():
    make, nn = Maker(0), relay.nn
    x = make.input(37, 48)
    hidden = nn.dense(x, make.weight(100, 48)) + make.weight(100)
    gelu = hidden * (relay.erf(hidden) + relay.const(1.0))
    return Checked(
        [
            nn.dense(gelu, make.weight(48, 100)) + x,
            nn.dense(make.input(1, 130), make.weight(3, 130)),
            nn.dense(make.input(6, 20), make.weight(33, 20)),
            nn.dense(make.input(5, 7), make.input(19, 7)),
            nn.matmul(make.input(9, 6), make.weight(9, 35), transpose_a=True),
            nn.batch_matmul(make.input(3, 17, 8), make.input(3, 21, 8)),
            nn.batch_matmul(
                make.input(3, 8, 5), make.input(1, 8, 32), transpose_a=True, transpose_b=False
            ),
            nn.batch_matmul(make.input(2, 4, 16), make.weight(1, 18, 16)),
            nn.batch_matmul(make.input(1, 4, 16), make.weight(2, 18, 16)),
            nn.dense(
                relay.reshape(relay.transpose(make.input(2, 3, 5, 16), (0, 2, 1, 3)), (10, 48)),
                make.weight(16, 48),
            ),
        ]
    )


@pytest.mark.parametrize("target", TARGETS)
def test_products_of_odd_sizes(target):
    selected = products().on(target)
    assert not calls(selected, *HEAVY, "transpose", "erf")


def attention(make, tokens, mask, heads=3, depth=16):
    x = make.input(tokens, 40)

    def split(order):
        projected = relay.nn.dense(x, make.weight(heads * depth, 40))
        return relay.transpose(relay.reshape(projected, (tokens, heads, depth)), order)

    scores = relay.nn.batch_matmul(split((1, 0, 2)), split((1, 0, 2)) * relay.const(2.0))
    scores = relay.reshape(scores, (1, heads, tokens, tokens)) + make.input(*mask)
    weights = relay.reshape(relay.nn.softmax(scores), (heads, tokens, tokens))
    mixed = relay.nn.batch_matmul(weights, split((1, 2, 0)))
    merged = relay.reshape(relay.transpose(mixed, (1, 0, 2)), (tokens, heads * depth))
    return relay.nn.dense(merged, make.weight(40, heads * depth))


@functools.cache
def attentions():
    make = Maker(1)
    return Checked([attention(make, 53, (1, 1, 1, 53)), attention(make, 32, (32, 32), depth=32)])


@pytest.mark.parametrize("target", TARGETS)
def test_attention_is_one_kernel_and_its_transposes_vanish(target):
    selected = attentions().on(target)
    assert sorted(kinds(selected)) == ["attention"] * 2 + ["dense"] * 8
    assert not calls(selected, *HEAVY, "transpose")


def test_too_few_tokens_for_a_vector_still_work():
    tokens = HOST.lanes - 1
    assert "attention" not in kinds(Checked([attention(Maker(2), tokens, (tokens,))]).on())


@pytest.mark.parametrize("graph", [products, attentions])
def test_any_legal_schedule_gives_the_same_values(graph):
    make = Maker(3)
    graph().on(choose=lambda kernel: make.choose(*schedules_of(kernel)))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_factor_on_the_keys_does_not_part_attention(shape):
    make, scale = Maker(), constant(np.full(shape, 0.3), "float32")
    scores = relay.nn.batch_matmul(make.input(2, 20, 16) * scale, make.input(2, 9, 16) * scale)
    mixed = relay.nn.batch_matmul(relay.nn.softmax(scores), make.input(2, 9, 16), transpose_b=False)
    assert kinds(Checked([mixed]).on()) == ["attention"]
