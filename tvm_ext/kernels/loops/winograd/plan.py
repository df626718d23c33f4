"""Where Winograd's algorithm applies, what each of its forms costs, and their weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tvm_ext.ir.passes import is_disabled
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.indices import Index, ceil_div, digits_of
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.kernel import Schedule, imbalance
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.loops.toom_cook import gain, matrices
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles

SWITCH = "Winograd"  # in `disabled_pass`, this keeps every weight at its own size
_SIDES = 2, 3, 4  # larger tiles would have five times the error
_INT16 = (-(2**15) + 1, 2**15 - 1)
# For a vector of transformed weights, most of them to store it.
_SPREADING_CYCLES = {"int32": 3.5, "float32": 5}
IN_REGISTERS = 2  # a schedule's `late`, if no transformed weight is stored at all
_SPREADING_REGISTERS = 7
_AVOIDABLY_LATE = 1.3  # the stack was slower than stored weights in each layer that was timed


def applies(c: Contraction) -> bool:
    """Whether a convolution of floats has this form."""
    return _has_form(c) and c.product.data == "float32"


def _has_form(c: Contraction) -> bool:
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in c.window)
    return plain and c.groups == 1 and c.inner == c.lanes <= c.channels


@dataclass(frozen=True)
class Plan:
    contraction: Contraction  # with the product for transformed values
    sides: tuple[int, ...]  # of the tiles that may be used
    may_grow: bool = False  # whether the library may hold transformed weights

    @staticmethod
    def of(cpu: Cpu, c: Contraction, data: Formula, weights: Callable[[], np.ndarray]) -> "Plan":
        if not _has_form(c):
            return Plan(c, ())
        if c.product.data == "float32":
            return Plan(c, _SIDES, may_grow=not is_disabled(SWITCH))
        product, (low, high) = cpu.integer_product(_INT16, _INT16), data.bounds()
        wide = replace(c, product=product, narrow="" if c.stored == product.weight else c.stored)
        return Plan(wide, _exact_sides((min(low, 0), max(high, 0)), weights()))

    def is_late(self, schedule: Schedule) -> bool:
        """Whether the weights are transformed at run time, rather than stored so."""
        return self.contraction.stored != "float32" or bool(schedule.late)

    def forms(self) -> list[Schedule]:
        timings = (0,) if self.contraction.stored != "float32" else (0, 1)[not self.may_grow :]
        return [Schedule(winograd=side, late=late) for side in self.sides for late in timings]


def _exact_sides(inputs: Bounds, weights: np.ndarray) -> tuple[int, ...]:
    """Those whose transforms fit int16, and whose multiple of any result can be divided again."""
    rows, (low, high) = weights.reshape(len(weights), -1), inputs
    above, below = (part(rows, 0).sum(1, dtype="int64") for part in (np.maximum, np.minimum))
    reach = int(np.maximum(above * high + below * low, -(above * low + below * high)).max())
    sizes = max(-low, high), max(-int(rows.min()), int(rows.max()))

    def is_exact(m: int) -> bool:
        growths = (np.abs(matrix).sum(1).max() ** 2 for matrix in matrices(m, True))
        fits = all(size * growth <= _INT16[1] for size, growth in zip(sizes, growths, strict=False))
        return fits and reach < 2 ** (31 - doublings_of(m))

    return tuple(filter(is_exact, _SIDES))


def doublings_of(m: int) -> int:
    """The factors of two in the gain of both axes."""
    return 2 * ((gain(m) & -gain(m)).bit_length() - 1)


def tile_grid(c: Contraction, m: int) -> tuple[int, int]:
    return ceil_div(c.window.rows.outputs, m), ceil_div(c.window.columns.outputs, m)


def tile_corner(code: Code, c: Contraction, m: int, tile: Index) -> list[Index]:
    """The first output row and column of the tile with this number."""
    return [code.hold(n * m) for n in digits_of(tile, tile_grid(c, m))]


def at_points(c: Contraction, m: int) -> Contraction:
    """The products at all points, as a contraction with a tap for each."""
    return replace(c, window=Window((Axis(1, 1, taps=(m + 2) ** 2), Axis(1, 1))), narrow="")


def options(cpu: Cpu, plan: Plan) -> list[tuple[float, Schedule]]:
    """The schedules that fit, with their modelled cycles."""
    found = [option for form in plan.forms() for option in _in_bands(cpu, plan, form)]
    if plan.contraction.product.data == "float32" and plan.contraction.product.broadcasts_freely:
        found += [option for m in plan.sides for option in _in_registers(cpu, plan.contraction, m)]
    return found


def _transform_cycles(cpu: Cpu, c: Contraction, m: int) -> float:
    """Of one tile's inputs and outputs."""
    registers = c.chunks * np.dtype(c.product.data).itemsize / 4 + c.vectors
    return (m + 2) ** 2 * (4 + m) * cpu.core.transform_cycles * registers


def _in_bands(cpu: Cpu, plan: Plan, form: Schedule) -> Iterator[tuple[float, Schedule]]:
    c, m, is_late = plan.contraction, form.winograd, plan.is_late(form)
    points, count, steps = (m + 2) ** 2, math.prod(tile_grid(c, m)), c.steps // 9
    transformed_bytes, tile_cycles = at_points(c, m).weight_bytes, _transform_cycles(cpu, c, m)
    weight_bytes = c.weight_bytes if is_late else transformed_bytes
    spreading_cycles = is_late * points * steps * c.vectors * _SPREADING_CYCLES[c.product.total]
    for tile in tiles(cpu, c.product, count, c.vectors, steps, overlap=True):
        sweeps, panels = ceil_div(count, tile.pixels), ceil_div(c.vectors, tile.vectors)
        row_bytes = is_late * transformed_bytes * tile.vectors // c.vectors // (m + 2)
        for band in band_sizes(sweeps):
            size, bands = min(band * tile.pixels, count), ceil_div(sweeps, band)
            band_bytes = points * size * (c.pixel_bytes + 4 * tile.vectors * c.lanes) + row_bytes
            if band_bytes > cpu.stack_bytes:
                continue
            cycles = tile.cycles * points * (1 + 6 / steps) * bands * band / sweeps
            cycles += memory_cycles(cpu, band_bytes, bands, weight_bytes, panels, cycles)
            cycles += bands * (size * tile_cycles + spreading_cycles)
            cycles *= imbalance(bands * panels)
            cycles *= _AVOIDABLY_LATE if form.late and plan.may_grow else 1
            yield cycles, Schedule(tile.pixels, tile.vectors, size, m, late=form.late)


def _in_registers(cpu: Cpu, c: Contraction, m: int) -> Iterator[tuple[float, Schedule]]:
    points, count = (m + 2) ** 2, math.prod(tile_grid(c, m))
    band_bytes = points * count * (c.pixel_bytes + 4 * c.lanes)
    if (m + 2) * count + _SPREADING_REGISTERS <= cpu.registers and band_bytes <= cpu.stack_bytes:
        cycles = points * c.steps // 9 * c.vectors * (count + 2) / 2
        cycles += memory_cycles(cpu, band_bytes, 1, c.weight_bytes, c.vectors, cycles)
        cycles += count * _transform_cycles(cpu, c, m)
        yield cycles, Schedule(count, 1, count, m, late=IN_REGISTERS)


def pack(plan: Plan, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
    """Panel by panel, since the transformed weights are up to four times as large."""
    c = plan.contraction
    if plan.is_late(schedule):
        return c.pack(weights, schedule.vectors)
    transform, products = matrices(schedule.winograd)[1], at_points(c, schedule.winograd)
    both = np.kron(transform, transform).astype("float32")
    packed = np.empty(products.stored_size, "float32")
    for first, count in c.stored_panels(schedule.vectors):
        panel = c.units(weights, first, count)[:, : c.depth]
        by_tap = panel.reshape(*panel.shape[:2], 9).T.reshape(9, -1)
        room = packed[products.panel_start(first) :][: len(both) * by_tap.shape[1]]
        np.matmul(both, by_tap, out=room.reshape(len(both), -1))
    return [packed]
