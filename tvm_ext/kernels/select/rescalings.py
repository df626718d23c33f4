"""Recognising requantization in a formula, where it is spelled out in int64.

    int32((int64(x) * mantissa + nudge) >> first) + (x >> 31) >> second, clamped and cast

The nudge holds both roundings' halves and the zero point, which only its values can tell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tvm_ext.ir.index_map import View
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.rescaling import FLOOR, RESCALE, SATURATE, Rescaling, Saturation
from tvm_ext.kernels.emit.steps import ANCHOR, LITERAL, LOAD, Bounds, Step, analyse
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.select.float_rescalings import Lanes, float_factors

Constants = Callable[[int], np.ndarray | None]  # an operand's values, if they are known
Reach = Callable[[View], np.ndarray | None]  # bounds |anchor| for each element of such a constant
_ZERO: tuple[np.ndarray, View | None] = np.array([0]), None
_WIDENING = ("cast", "add", "subtract")


def with_shortcuts(formula: Formula, constants: Constants, cpu: Cpu) -> Formula:
    """The formula, with a single step offered for each requantization. It gives the same bits."""
    reader, shortcuts = _Reader(formula.steps, constants), []
    rescales, midway = RESCALE in cpu.shortcuts, cpu.saturates_midway
    needed = {len(formula.steps) - 1}
    for number, step in reversed(list(enumerate(formula.steps))):
        if number in needed and SATURATE in cpu.shortcuts:
            shortcut = (
                reader.saturation(number, rescales) if midway or reader.ends(number) else None
            )
            if not shortcut and rescales and (found := reader.rescaling(number, None)):
                shortcut = found.step
            shortcuts += [(number, shortcut)] if shortcut else []
            needed.update((shortcut or step).arguments)
    return replace(formula, shortcuts=tuple(shortcuts))


def in_floats(
    formula: Formula, constants: Constants, add: Callable[[np.ndarray], int], reach: Reach | None
) -> Formula | None:
    """The formula with its requantizations to 8 bits in float32; None if none can be. Same bits.

    `add` makes an operand of some values.
    """
    reader, steps, moved = _Reader(formula.steps, constants), list[Step](), list[int]()

    def step(op: str, dtype: str, *arguments: int, detail: object = None) -> int:
        steps.append(Step(op, dtype, arguments, detail))
        return len(steps) - 1

    def given(values: np.ndarray, view: View | None = None) -> int:
        if view is None:
            return step(LITERAL, str(values.dtype), detail=values.tobytes())
        return step(LOAD, str(values.dtype), detail=(add(values), view))

    for number, old in enumerate(formula.steps):
        found = reader.clamped_rescaling(number) if reader.is_last_clamp(number) else None
        lanes = found and reader.lanes(found, reach)
        if not found or not lanes or not (factors := float_factors(lanes)):
            arguments = (moved[a] for a in old.arguments)
            moved.append(step(old.op, old.dtype, *arguments, detail=old.detail))
            continue
        x = step("cast", "float32", moved[found.step.arguments[0]])
        high, low, offset = (given(values, found.view) for values in factors[:3])
        if not np.array_equal(factors[2], factors[3]):
            is_negative = step("less", "bool", x, given(np.zeros(1, "float32")))
            offset = step("where", "float32", is_negative, given(factors[3], found.view), offset)
        result = step(FLOOR, "int32", x, high, low, offset)
        low_end, high_end = (bound + lanes.zero_point for bound in lanes.clamp)
        for op, term in (("add", lanes.zero_point), ("maximum", low_end), ("minimum", high_end)):
            if term or op != "add":
                result = step(op, "int32", result, given(np.array([term], "int32")))
        moved.append(step("cast", old.dtype, result))
    if not any(new.op == FLOOR for new in steps):
        return None
    return replace(Formula.of(steps, moved[-1]), spelled=tuple(formula.operators))


class _Found(NamedTuple):
    step: Step
    factors: "_Factors"
    view: View | None  # of those of its constants that are no literals


class _Reader:
    def __init__(self, steps: Sequence[Step], constants: Constants) -> None:
        self.steps, self.constants, self.bounds = steps, constants, analyse(steps)[0]

    def ends(self, number: int) -> bool:
        """Whether the result is this step, at most widened and moved by a zero point."""
        later = [step for step in self.steps[number + 1 :] if step.op != LITERAL]
        return all(step.op in _WIDENING and "int" in step.dtype for step in later) and all(
            a >= number or self._is_literal(a) for step in later for a in step.arguments
        )

    def is_last_clamp(self, number: int) -> bool:
        users = [step for step in self.steps if number in step.arguments]
        return not users or any(step.op not in ("minimum", "maximum") for step in users)

    def saturation(self, number: int, with_rescaling: bool) -> Step | None:
        dtype = self.steps[number].dtype
        if with_rescaling and (found := self.clamped_rescaling(number)):
            return replace(found.step, dtype=dtype)
        if (source := self._clamped(number)) is None:
            return None
        x, added = self._split(source, "add", self._is_literal)
        zero_point = 0 if added is None else self.steps[added].number
        x, zero_point = (x, zero_point) if abs(zero_point) < 256 else (source, 0)
        return Step(SATURATE, dtype, (x,), Saturation(zero_point, self.bounds[number]))

    def clamped_rescaling(self, number: int) -> _Found | None:
        source = self._clamped(number)
        return None if source is None else self.rescaling(source, self.bounds[number])

    def _clamped(self, number: int) -> int | None:
        """The int32 before clamps, a cast to 8 bits that loses nothing, and more clamps."""
        if self.steps[number].dtype not in BYTE_DTYPES:
            return None
        cast = self._before_clamps(number)
        if (wide := self._operand(cast, "cast", "int32")) is None:
            return None
        source = self._before_clamps(wide)
        return source if source != wide and self.bounds[wide] == self.bounds[cast] else None

    def lanes(self, found: _Found, reach: Reach | None) -> Lanes:
        """A clamped rescaling as plain data."""
        how, f, x = found.step.detail, found.factors, found.step.arguments[0]
        least, greatest = (np.full(f.first.shape, bound) for bound in self.bounds[x])
        sums, bias = self._split(x, "add", self._is_constant)
        offsets = None if bias is None else self._constant(bias)
        centre, view = offsets or _ZERO
        if reach and found.view and self.steps[sums].op == ANCHOR and view in (None, found.view):
            sizes = reach(found.view)
            if sizes is not None and (np.abs(centre + 0 * sizes) + sizes < 2**31).all():
                least, greatest = centre - sizes, centre + sizes
        shift, is_masked = f.first + f.second, "mask" in how.names
        carried = f.zero_point(f.nudge != 0) or 0  # lanes that pad a block have none
        nudge, zero_point = f.nudge - (carried << shift), how.zero_point
        zero_point += carried * ("nudge" in how.names)
        negative = nudge + ((f.mask if is_masked else -1) << f.first) * how.away
        clamp = how.clamp[0] - zero_point, how.clamp[1] - zero_point
        matters = (least < 0) & (nudge >> shift > clamp[0])
        negative = np.where(matters, negative, nudge)
        return Lanes(f.mantissa, shift, nudge, negative, least, greatest, clamp, zero_point)

    def rescaling(self, number: int, clamp: Bounds | None) -> _Found | None:
        if self.steps[number].dtype != "int32":
            return None
        number, offset = self._split(number, "add", self._is_literal)
        number, second = self._split(number, "right_shift", self._is_constant)
        number, sign = self._split(number, "add", lambda n: self._sign(n) is not None)
        if (wide := self._operand(number, "cast", "int64")) is None:
            return None
        nudged, first = self._split(wide, "right_shift", self._is_constant)
        product, nudge = self._split(nudged, "add", self._is_constant)
        widened, mantissa = self._split(product, "multiply", self._is_constant)
        if first is None or nudge is None or mantissa is None:
            return None
        x = self._uncast(widened)
        signed, mask = (None if sign is None else self._sign(sign)) or (x, None)
        aligned = self._aligned(mantissa, nudge, first, second, mask)
        if aligned is None or signed != x or "int" not in self.steps[x].dtype:
            return None
        factors = _Factors(*aligned[0])
        added = 0 if offset is None else self.steps[offset].number
        if self.steps[x].dtype == "int64" or not factors.round_half_up() or abs(added) > 255:
            return None
        reach = max(-self.bounds[x][0], self.bounds[x][1] + 1) << 31 - factors.least_first
        if reach > 2**31 and not (clamp and factors.saturate_on_overflow()):
            return None
        carried = factors.zero_point()
        zero_point = added + (carried or 0)
        # Where negative results are clamped, it does not matter how they round.
        away = sign is not None and not (clamp and carried is not None and clamp[0] >= zero_point)
        optional = {"second": second, "mask": mask, "nudge": nudge if carried is None else None}
        named = {"x": x, "mantissa": mantissa, "first": first}
        named |= {name: number for name, number in optional.items() if number is not None}
        detail = Rescaling(tuple(named), zero_point, away, reach <= 2**31, clamp)
        return _Found(Step(RESCALE, "int32", tuple(named.values()), detail), factors, aligned[1])

    def _split(
        self, number: int, op: str, is_second: Callable[[int], bool]
    ) -> tuple[int, int | None]:
        """The two arguments if the step is this operation on such a second; else the step."""
        step = self.steps[number]
        if step.op == op:
            orders = [step.arguments, *[step.arguments[::-1]] * (op != "right_shift")]
            for first, second in orders:
                if is_second(second):
                    return first, second
        return number, None

    def _operand(self, number: int, op: str, dtype: str) -> int | None:
        step = self.steps[number]
        fits = step.op == op and self.steps[step.arguments[0]].dtype == dtype
        return step.arguments[0] if fits else None

    def _before_clamps(self, number: int) -> int:
        while (op := self.steps[number].op) in ("minimum", "maximum"):
            number, bound = self._split(number, op, self._is_literal)
            if bound is None:
                break
        return number

    def _uncast(self, number: int) -> int:
        """The step before the casts that widen an integer."""
        while (step := self.steps[number]).op == "cast":
            source = self.steps[step.arguments[0]].dtype
            if "int" not in source or not np.can_cast(source, step.dtype):
                break
            (number,) = step.arguments
        return number

    def _sign(self, number: int) -> tuple[int, int | None] | None:
        """For `x >> 31`, or that under a mask: x and the mask."""
        number, mask = self._split(number, "bitwise_and", self._is_constant)
        x, amount = self._split(number, "right_shift", self._is_literal)
        return (
            (self._uncast(x), mask)
            if amount is not None and self.steps[amount].number == 31
            else None
        )

    def _is_literal(self, number: int) -> bool:
        return self.steps[number].op == LITERAL

    def _is_constant(self, number: int) -> bool:
        return self._constant(number) is not None

    def _constant(self, number: int) -> tuple[np.ndarray, View | None] | None:
        step = self.steps[self._uncast(number)]
        if step.op == LITERAL:
            return np.array([step.number]), None
        values = self.constants(step.detail[0]) if step.op == LOAD else None
        return None if values is None else (values.reshape(-1), step.detail[1])

    def _aligned(self, *numbers: int | None) -> tuple[list[np.ndarray], View | None] | None:
        """These constants' values, or zero for None, if equal indices meet in a lane."""
        found = [_ZERO if n is None else self._constant(n) or _ZERO for n in numbers]
        if len({(view, values.size) for values, view in found if view}) > 1:
            return None
        arrays = np.broadcast_arrays(*(values.astype("int64") for values, _ in found))
        return list(arrays), next((view for _, view in found if view), None)


@dataclass(frozen=True)
class _Factors:
    """A requantization's constants, lane by lane. Lanes that pad a block may hold zeros."""

    mantissa: np.ndarray
    nudge: np.ndarray
    first: np.ndarray
    second: np.ndarray
    mask: np.ndarray

    @property
    def least_first(self) -> int:
        return int(self.first[self.mantissa != 0].min(initial=31))

    def round_half_up(self) -> bool:
        """Whether all are in range, and the nudge's low bits are the first rounding's half."""
        ranges = [(self.mantissa, 2**31 - 1), (self.first, 31), (self.second, 31), (-self.mask, 1)]
        if any(((values < 0) | (values > most)).any() for values, most in ranges):
            return False
        halved = self.nudge % (1 << self.first) * 2 == 1 << self.first
        return bool((halved | (self.mantissa == 0)).all())

    def zero_point(self, lanes: np.ndarray | slice = slice(None)) -> int | None:
        """What the nudge carries besides the second rounding's half, if it is one small number."""
        carried = (self.nudge >> self.first) - (1 << self.second >> 1)
        points, rest = np.divmod(carried[lanes], 1 << self.second[lanes])
        alike = not rest.any() and len(np.unique(points)) == 1 and abs(points[0]) <= 255
        return int(points[0]) if alike else None

    def saturate_on_overflow(self) -> bool:
        """Whether an x that overflows when it is shifted left has a result far beyond 8 bits."""
        shifted = (self.first < 31) & (self.mantissa != 0)
        carried = np.abs(self.nudge >> self.first)
        return bool(((self.mantissa - carried) >> self.second >= 2**10)[shifted].all())
