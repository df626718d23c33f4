"""TIR values of any number of lanes."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import tvm
from tvm import tir

Value: TypeAlias = tir.PrimExpr


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{'uint1' if dtype == 'bool' else dtype}x{lanes}"


def dtype_of(value: Value) -> str:
    """Each reading of a field is a foreign call, so the value's Python object keeps this one."""
    if "dtype" not in (fields := vars(value)):
        fields["dtype"] = str(value.dtype)
    return fields["dtype"]


def element_type(value: Value) -> str:
    return dtype_of(value).partition("x")[0]


def lanes_of(value: Value) -> int:
    return lanes_in(dtype_of(value))


def lanes_in(dtype: str) -> int:
    return int(dtype.partition("x")[2] or 1)


def splat(value: Value, lanes: int) -> Value:
    return value if lanes_of(value) == lanes else tir.Broadcast(value, lanes)


def literal(number: float, dtype: str, lanes: int) -> Value:
    return splat(tir.const(number, dtype), lanes)


def convert(value: Value, dtype: str) -> Value:
    if element_type(value) == dtype:
        return value
    return tir.Cast(vector_type(dtype, lanes_of(value)), value)


def reinterpret(value: Value, dtype: str) -> Value:
    return tir.Call(dtype, "tir.reinterpret", [value])


def pick(vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
    """These lanes of the vectors laid end to end."""
    copies = -(-len(lanes) // sum(map(lanes_of, vectors)))  # TVM's result is no longer than these
    return tir.Shuffle(list(vectors) * copies, _lane_numbers(tuple(map(int, lanes))))


@functools.lru_cache(maxsize=1024)
def _lane_numbers(lanes: tuple[int, ...]) -> tvm.ir.Array:
    return tvm.runtime.convert([tir.IntImm("int32", lane) for lane in lanes])


def joined(vectors: Sequence[Value]) -> Value:
    """The vectors end to end."""
    return vectors[0] if len(vectors) == 1 else pick(vectors, range(sum(map(lanes_of, vectors))))


def parts(value: Value, lanes: int) -> list[Value]:
    """A vector cut into pieces of this many lanes."""
    starts = range(0, lanes_of(value), lanes)
    return [value] if len(starts) == 1 else [pick([value], range(s, s + lanes)) for s in starts]


def resized(value: Value, lanes: int, fill: float = 0) -> Value:
    """The first lanes of a vector, or the vector with more lanes that hold `fill`."""
    have = lanes_of(value)
    if have >= lanes:
        return value if have == lanes else pick([value], range(lanes))
    filler = literal(fill, element_type(value), lanes)
    return pick([value, filler], [min(lane, have) for lane in range(lanes)])


def intrinsic(name: str, dtype: str, *arguments: Value) -> Value:
    return tir.call_llvm_pure_intrin(dtype, name, tir.const(len(arguments), "uint32"), *arguments)
