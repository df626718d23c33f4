"""A layer as it is read from Relay, and what all its readers need.

Every number here is in the terms of int8: those of a uint8 tensor have 128 taken off.
"""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tvm_ext.backends.backend import Chain, Unsupported, require, static_tensor
from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.ir.source_layers import Quantization

Pads = tuple[tuple[int, int], ...]
FULL_RANGE = (-128, 127)
RANKS = range(1, 5)


class Order(enum.Enum):
    """The order of the axes in which TFLite's operator gets the tensors."""

    GIVEN = enum.auto()
    CHANNELS_LAST = enum.auto()  # where Relay has NCHW
    EITHER = enum.auto()  # that in which its first operand was made


@dataclass(frozen=True)
class Operand:
    source: Node | np.ndarray  # an array is in TFLite's order already
    quantization: Quantization | None = None  # None if the operator takes any


@dataclass(frozen=True)
class Layer:
    operator: str | None  # TFLite's name; None for a mere clip or pad
    operands: tuple[Operand, ...]
    result: Quantization | None = None  # None for that of the first operand
    options: Mapping[str, int | float] = field(default_factory=dict)
    bounds: tuple[int, int] = FULL_RANGE
    padding: Pads = ()  # for each of Relay's axes, by an operator in front of this one
    padding_value: int | None = None  # None for the zero point
    order: Order = Order.GIVEN
    dtype: str | None = None  # that it must run in


Reader = Callable[[Node, Chain], Layer]


def offset_of(dtype: str) -> int:
    return 128 if dtype == "uint8" else 0


def signed(array: np.ndarray) -> np.ndarray:
    return (array ^ 128).view("int8") if array.dtype == "uint8" else array


def require_bytes(node: Node, ranks: range = RANKS) -> None:
    is_unsigned = isinstance(node.type, TensorType) and node.type.dtype == "uint8"
    static_tensor(node, "uint8" if is_unsigned else "int8", ranks=ranks)


def follow(chain: Chain, op: str) -> Node:
    user = chain.next(op)
    if user is None or user.inputs[0] is not chain.last:
        raise Unsupported(f"its result does not go to {op} alone")
    chain.nodes.append(user)
    return user


def constant_of(node: Node, what: str) -> np.ndarray:
    require(node.kind is Kind.CONSTANT, f"{what} is no constant")
    return node.value


def quantization_of(tensor: Node, scale_node: Node, zero_node: Node) -> Quantization:
    scale, zero = constant_of(scale_node, "a scale"), constant_of(zero_node, "a zero point")
    require(scale.size == zero.size == 1, "an activation is quantized per channel")
    require(0 < scale.item() < np.inf, "a scale is not positive")
    zero_point = zero.item() - offset_of(tensor.tensor.dtype)
    require(FULL_RANGE[0] <= zero_point <= FULL_RANGE[1], "a zero point is out of range")
    return Quantization((scale.item(),), zero_point)


def scaled(tensor: Node, scale: Node, zero_point: Node) -> Operand:
    return Operand(tensor, quantization_of(tensor, scale, zero_point))


def bounds_of(clip: Node) -> tuple[int, int] | None:
    low, high = (clip.attrs[end] - offset_of(clip.tensor.dtype) for end in ("a_min", "a_max"))
    is_valid = FULL_RANGE[0] <= low <= high <= FULL_RANGE[1] and low % 1 == high % 1 == 0
    return (int(low), int(high)) if is_valid else None
