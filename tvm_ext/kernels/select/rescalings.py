"""Recognising requantization in a formula, where it is spelled out in int64.

    int32((int64(x) * mantissa + nudge) >> first) + (x >> 31) >> second, clamped and cast

The nudge holds both roundings' halves and the zero point, which only its values can tell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_ext.ir.index_map import View
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.rescaling import RESCALE, SATURATE, Rescaling
from tvm_ext.kernels.emit.steps import LITERAL, LOAD, Bounds, Step, analyse

Constants = Callable[[int], np.ndarray | None]  # an operand's values, if they are known


def with_shortcuts(formula: Formula, constants: Constants) -> Formula:
    """The formula, with a single step offered for each requantization. It gives the same bits."""
    reader, shortcuts = _Reader(formula.steps, constants), []
    needed = {len(formula.steps) - 1}
    for number, step in reversed(list(enumerate(formula.steps))):
        if number in needed:
            shortcut = reader.saturation(number) or reader.rescaling(number, None)
            shortcuts += [(number, shortcut)] if shortcut else []
            needed.update((shortcut or step).arguments)
    return replace(formula, shortcuts=tuple(shortcuts))


class _Reader:
    def __init__(self, steps: Sequence[Step], constants: Constants) -> None:
        self.steps, self.constants, self.bounds = steps, constants, analyse(steps)[0]

    def saturation(self, number: int) -> Step | None:
        """Clamps of an int32, a cast to 8 bits that loses nothing, and more clamps."""
        dtype = self.steps[number].dtype
        if dtype not in BYTE_DTYPES:
            return None
        cast = self._before_clamps(number)
        if (wide := self._operand(cast, "cast", "int32")) is None:
            return None
        clamp, source = self.bounds[number], self._before_clamps(wide)
        if source == wide or self.bounds[wide] != self.bounds[cast]:
            return None
        fused = self.rescaling(source, clamp)
        return replace(fused, dtype=dtype) if fused else Step(SATURATE, dtype, (source,), clamp)

    def rescaling(self, number: int, clamp: Bounds | None) -> Step | None:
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
        signed, mask = self._sign(sign) if sign is not None else (x, None)
        values = self._aligned(mantissa, nudge, first, second, mask)
        if values is None or signed != x or "int" not in self.steps[x].dtype:
            return None
        factors = _Factors(*values)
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
        return Step(RESCALE, "int32", tuple(named.values()), detail)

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

    def _aligned(self, *numbers: int | None) -> list[np.ndarray] | None:
        """These constants' values, or zero for None, if equal indices meet in a lane."""
        zero = np.array([0]), None
        found = [zero if n is None else self._constant(n) or zero for n in numbers]
        if len({(view, values.size) for values, view in found if view}) > 1:
            return None
        return list(np.broadcast_arrays(*(values.astype("int64") for values, _ in found)))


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

    def zero_point(self) -> int | None:
        """What the nudge carries besides the second rounding's half, if it is one small number."""
        carried = (self.nudge >> self.first) - (1 << self.second >> 1)
        points, rest = np.divmod(carried, 1 << self.second)
        alike = not rest.any() and (points == points[0]).all() and abs(points[0]) <= 255
        return int(points[0]) if alike else None

    def saturate_on_overflow(self) -> bool:
        """Whether an x that overflows when it is shifted left has a result far beyond 8 bits."""
        shifted = (self.first < 31) & (self.mantissa != 0)
        carried = np.abs(self.nudge >> self.first)
        return bool(((self.mantissa - carried) >> self.second >= 2**10)[shifted].all())
