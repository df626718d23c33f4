import numpy as np
import pytest
from tvm import relay

from tests.simplify.support import STAYS, Examples, assert_same_bits
from tvm_ext.ir.graph import constant
from tvm_ext.simplify import Simplify

x = relay.var("x", shape=(4, 6))
row = relay.var("row", shape=(6,))
byte = relay.var("byte", shape=(4, 6), dtype="int8")
word = relay.var("word", shape=(4, 6), dtype="int32")
large = word * constant(2**24 + 1, "int32")
relu = relay.nn.relu


def casts(data, *dtypes):
    for dtype in dtypes:
        data = relay.cast(data, dtype)
    return data


def floats(value, shape=()):
    return constant(np.full(shape, value, "float32"))


def fixed_point(data, multiplier, nudge):
    wide = casts(data, "int64") * constant(multiplier, "int64") + constant(nudge, "int64")
    return casts(relay.right_shift(wide, constant(0, "int64")), "int32")


EXAMPLES = Examples(
    Simplify(),
    {
        "widening casts": (casts(byte, "int16", "int32", "float32"), ["cast"]),
        "widening, then back": (casts(x, "float64", "float32"), []),
        "cast that drops the sign": (casts(byte, "uint8", "int32"), STAYS),
        "cast that widens without the sign": (casts(byte, "uint16", "int32"), STAYS),
        "cast that narrows": (casts(large, "int16", "int32"), STAYS),
        "cast that rounds": (casts(large, "float32", "int64"), STAYS),
        "cast to bool": (casts(byte, "bool", "int8"), STAYS),
        "times one": (floats(1, (6,)) * (x / floats(1)), []),
        "plus zero": (word + constant(0, "int32") - constant(np.zeros(6, "int32")), []),
        "zero minus": (floats(0) - x, STAYS),
        "one over": (floats(1) / x, STAYS),
        "times mostly ones": (x * constant([1, 1, 1, 1, 1, 2], "float32"), STAYS),
        "times ones that broadcast": (row * floats(1, (4, 6)), STAYS),
        "times zero": (x * floats(0), STAYS),
        "zero point of zero": (casts(byte, "int16") - constant(0, "int16"), STAYS),
        "neutral requantization": (fixed_point(word, 1, 0), STAYS),
        "idle clip": (relay.clip(byte, -128, 127), []),
        "idle clip of a widened value": (relay.clip(casts(byte, "int32"), -128, 127), ["cast"]),
        "tight clip": (relay.clip(byte, -127, 127), STAYS),
        "clip before a narrowing cast": (casts(relay.clip(large, -128, 127), "int8"), STAYS),
        "relu twice": (relu(relu(x)), ["nn.relu"]),
        "relu of relu6": (relu(relay.clip(x, 0, 6)), ["clip"]),
        "clip of relu": (relay.clip(relu(x), 0, 0.5), STAYS),
        "explicit broadcast": (x + relay.broadcast_to(row, (4, 6)), ["add"]),
        "needed broadcast": (row + relay.broadcast_to(row, (4, 6)), STAYS),
        "large fill": (
            relay.tile(x, (99, 1)) - relay.full(floats(2), (396, 6), "float32"),
            ["tile", "subtract"],
        ),
        "fill that converts": (
            word - relay.full(relay.sum(x), (4, 6), "int32"),
            ["sum", "cast", "subtract"],
        ),
        "large ones": (relay.tile(x, (99, 1)) * relay.ones((396, 6), "float32"), ["tile"]),
        "reshape_like": (relay.reshape_like(x, relay.transpose(x)), ["reshape"]),
        "cast_like": (relay.cast_like(byte, relay.exp(x)), ["cast"]),
        "broadcast_to_like": (relay.broadcast_to_like(row, relay.exp(x)), ["broadcast_to"]),
        "slice_like": (relay.slice_like(x, relay.transpose(x), [1]), ["strided_slice"]),
        "collapse_sum_like": (relay.collapse_sum_like(x, relay.exp(row)), ["collapse_sum_to"]),
        "zeros_like": (relay.zeros_like(relay.exp(x)) - x, ["subtract"]),
        "ones_like": (relay.ones_like(relay.exp(x)) - x, ["subtract"]),
        "full_like": (relay.full_like(relay.exp(x), floats(3)) - x, ["subtract"]),
    },
)


@pytest.mark.parametrize("name", EXAMPLES.names)
def test_idle_arithmetic_goes_and_near_miss_stays(name):
    EXAMPLES.check_structure(name)
    before, after = EXAMPLES.values(name)
    assert_same_bits(after, before)
