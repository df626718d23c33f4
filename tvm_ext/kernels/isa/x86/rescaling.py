"""Requantization: rounding, multiplying into 64 bits, and narrowing four vectors into one."""

from collections.abc import Callable, Mapping, Sequence

from tvm import tir

from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.emit.rescaling import Saturation, clamped, in_registers, pairs, saturating_add
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Step
from tvm_ext.kernels.emit.vectors import (
    Value,
    intrinsic,
    joined,
    lanes_of,
    literal,
    parts,
    pick,
    reinterpret,
    resized,
    vector_type,
)

_PACK = {4: "sse2.{}.128", 8: "avx2.{}", 16: "avx512.{}.512"}
_TO_INT32 = {4: "sse2.cvtps2dq", 8: "avx.cvt.ps2dq.256"}
_CURRENT_MODE, _DOWN = 4, 9  # AVX-512's roundings; the current one takes halves to even
_IN_HALVES: dict[str, Callable[[Value, Value], Value]] = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b,
    "right_shift": lambda a, b: a >> b,
}


def saturate(code: Code, how: Saturation, dtype: str, x: Value, lanes: int) -> Value:
    """The packs work within each 128 bits, so one permutation follows them."""

    def packed(name: str, result: str, count: int, pair: Sequence[Value]) -> Value:
        return intrinsic(f"llvm.x86.{_PACK[lanes].format(name)}", f"{result}x{count}", *pair)

    # With the zero point at the type's lower end, an unsigned pack spares the addition.
    flipped = dtype == "int8" and how.zero_point == -128
    registers = pairs(in_registers(code, x, lanes))
    words = [packed("packssdw", "int16", 2 * lanes, pair) for pair in registers]
    if how.zero_point and not flipped:
        words = [saturating_add(w, literal(how.zero_point, "int16", 2 * lanes)) for w in words]
    name = "packsswb" if dtype == "int8" and not flipped else "packuswb"
    order = [4 * part + source for source in range(4) for part in range(lanes // 4)]
    results = []
    for pair in pairs([code.hold(word) for word in words]):
        fours = reinterpret(packed(name, "int8", 4 * lanes, pair), vector_type("int32", lanes))
        results.append(reinterpret(pick([fours], order), vector_type(dtype, 4 * lanes)))
    value = joined(results)
    if flipped:
        value ^= literal(-128, dtype, lanes_of(value))
    return clamped(value, dtype, how.clamp, lanes_of(x))


def floor_of_line(code: Code, arguments: Sequence[Value]) -> Value:
    """Only AVX-512 can name an instruction's rounding."""

    def line(x: Value, slope: Value, offset: Value) -> Value:
        down = tir.const(_DOWN, "int32")
        return intrinsic("llvm.x86.avx512.vfmadd.ps.512", x.dtype, x, slope, offset, down)

    count = lanes_of(arguments[0])
    whole = [parts(code.hold(resized(x, ceil_div(count, 16) * 16)), 16) for x in arguments]
    results = [
        _to_int32(line(x, high, line(x, low, offset)), _DOWN)
        for x, high, low, offset in zip(*whole, strict=True)
    ]
    return resized(joined(results), count)


def rounded_to_int32(x: Value, lanes: int) -> Value | None:
    """With halves to even."""
    width = min(lanes_of(x), lanes)
    if width not in _PACK or lanes_of(x) % width:
        return None
    return joined([_to_int32(part, _CURRENT_MODE) for part in parts(x, width)])


def _to_int32(x: Value, mode: int) -> Value:
    lanes = lanes_of(x)
    dtype = vector_type("int32", lanes)
    if lanes < 16:
        return intrinsic(f"llvm.x86.{_TO_INT32[lanes]}", dtype, x)
    unmasked = literal(0, "int32", lanes), tir.const(-1, "int16"), tir.const(mode, "int32")
    return intrinsic("llvm.x86.avx512.mask.cvtps2dq.512", dtype, x, *unmasked)


def in_halves(steps: Sequence[Step], values: Mapping[int, Value], number: int) -> Value | None:
    """Plain int64 arithmetic on int32 values, as int32.

    x86 multiplies the even lanes of two int32 vectors into int64, so the even and the odd lanes
    are computed apart, where they lie.
    """
    lanes = lanes_of(values[number])
    if lanes % 4 or steps[number].dtype != "int64" or steps[number].op not in _IN_HALVES:
        return None
    halves: dict[int, list[Value]] = {}
    for index, step in enumerate(steps[: number + 1]):
        if index not in values or step.dtype != "int64":
            continue
        if step.op in (LITERAL, LOAD):
            halves[index] = [pick([values[index]], range(start, lanes, 2)) for start in (0, 1)]
        elif step.op == "cast" and steps[step.arguments[0]].dtype == "int32":
            both = reinterpret(values[step.arguments[0]], vector_type("int64", lanes // 2))
            halves[index] = [(both << 32) >> 32, both >> 32]
        elif step.op in _IN_HALVES and all(a in halves for a in step.arguments):
            halves[index] = list(map(_IN_HALVES[step.op], *(halves[a] for a in step.arguments)))
    if number not in halves:
        return None
    words = [reinterpret(half, vector_type("int32", lanes)) for half in halves[number]]
    return pick(words, [lane - lane % 2 + lanes * (lane % 2) for lane in range(lanes)])
