"""Multiplying by element: inputs are loaded as whole vectors, and each lane meets the weights."""

import string
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index, ceil_div
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    element_type,
    intrinsic,
    lanes_of,
    literal,
    parts,
    pick,
    reinterpret,
    vector_type,
)
from tvm_ext.kernels.isa.neon.instructions import LANES, VECTOR_BYTES, Instructions
from tvm_ext.kernels.isa.product import Loader, Product, Run, StepCost, StepLoader

_LONGEST_UNROLLED = 12  # instructions for each sum
# No instruction, but the sum must be ready before it, and later loads stay after it.
_FENCE = string.Template("""
define <4 x $kind> @tvm_ext_fence_$kind(<4 x $kind> %sum) {
  %same = call <4 x $kind> asm sideeffect "", "=w,0"(<4 x $kind> %sum)
  ret <4 x $kind> %same
}
""")
Element = tuple[Value, int]  # a loaded vector, and where in it a pixel's inputs start


@dataclass(frozen=True)
class ElementCost(StepCost):
    """`pixel_cycles` is charged for each load of inputs, rather than for each pixel."""

    group_cycles: float  # to finish four pixels of one vector, beyond what each costs alone
    pixels_per_load: int = 1  # side by side, in one step
    steps_per_load: int = 1

    def cycles(self, pixels: int, vectors: int, waiting_cycles: float) -> float:
        loads = ceil_div(pixels, self.pixels_per_load) / self.steps_per_load
        limit = max(
            pixels * vectors / self.products_per_cycle,
            (loads + vectors) / self.loads_per_cycle,
            self.latency_cycles,
            waiting_cycles,
        )
        return limit + self.pixel_cycles * loads + self.vector_cycles * vectors + self.loop_cycles

    def ending_cycles(self, pixels: int, vectors: int) -> float:
        groups = ceil_div(pixels, LANES) + (pixels % LANES == 3)  # three take two stores
        return 16 * self.loop_cycles + vectors * (
            4 * self.vector_cycles + groups * self.group_cycles
        )


@dataclass(frozen=True)
class ByElement(Product):
    """fmla. A subclass with other instructions overrides `accumulate` or `add_step`."""

    hides_weights = True
    most_runs_per_line = 6
    instructions_per_step: ClassVar[float] = 1  # for each sum

    cost: ElementCost
    run_steps: int = 4
    fenced: bool = field(default=False, kw_only=True)  # no step's loads start before the last ends

    @property
    def loads_single_pixels(self) -> bool:
        return self.data == "float32" or self.cost.pixels_per_load == 1

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> Product:
        """Where pixels are neighbours in memory, one load serves several."""
        elements = VECTOR_BYTES // np.dtype(self.data).itemsize
        side_by_side = max(elements // pixel_stride, 1)
        in_depth = elements // self.depth // side_by_side
        cost = replace(self.cost, pixels_per_load=side_by_side, steps_per_load=min(in_depth, steps))
        return replace(self, cost=cost)

    def ending_registers(self, steps: int, vectors: int) -> int:
        """LLVM unrolls a short reduction whole, and would rather spill its sums than constants."""
        if steps * self.instructions_per_step > _LONGEST_UNROLLED:
            return 0
        return vectors + 2 if self.data == "float32" else 2 * vectors + 2

    def beside_totals(self) -> Product:
        return replace(self, fenced=True)

    def holds_totals(self, registers: int, steps: int, pixels: int, vectors: int) -> bool:
        """After many steps, the totals can afford to wait on the stack."""
        is_long = steps * self.instructions_per_step > 2 * _LONGEST_UNROLLED
        return is_long or (2 * pixels + 1) * vectors + pixels < registers

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Sums, weights and all of a step's inputs are in registers at once."""
        free, share = registers - vectors - self.spare_registers, self.cost.pixels_per_load
        return max(
            p for p in range(registers) if p == 0 or p * vectors + ceil_div(p, share) <= free
        )

    def multiply_add(
        self, sums: Sums, inputs: Loader, weights: Loader, pixels: range | None = None
    ) -> None:
        elements = {p: (sums.code.hold(inputs(p)), 0) for p in pixels or range(sums.pixels)}
        self.add_step(sums, elements, weights)

    def multiply_vectors(self, sums: Sums, inputs: Loader, weights: StepLoader, steps: int) -> None:
        loaded = [sums.code.hold(inputs(pixel)) for pixel in range(sums.pixels)]
        for step in range(steps):
            elements = {pixel: (vector, step * self.depth) for pixel, vector in enumerate(loaded)}
            self.add_step(sums, elements, partial(weights, step))

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        for step, elements in enumerate(self.load(sums, inputs, pixels)):
            self.add_step(sums, elements, partial(weights, step))
            self.end_step(sums)

    def end_step(self, sums: Sums) -> None:
        if not self.fenced:
            return
        code, kind = sums.code, "float" if sums.dtype == "float32" else "i32"
        code.define(_FENCE.substitute(kind=kind))
        for slot in code.loop(sums.pixels * sums.vectors, unroll=True):
            total = sums.registers.load(slot)
            fenced = tir.call_pure_extern(total.dtype, f"tvm_ext_fence_{kind}", total)
            code.store(sums.registers, slot, fenced)

    def load(self, sums: Sums, inputs: Run, pixels: range | None) -> Iterator[dict[int, Element]]:
        """Each step's inputs by pixel. A vector is loaded when a step first needs it."""
        pixels = pixels or range(sums.pixels)
        steps = [{p: step + p * inputs.pixel_stride for p in pixels} for step in inputs.offsets]
        most = VECTOR_BYTES // np.dtype(self.data).itemsize
        covers = cover([offset for step in steps for offset in step.values()], self.depth, most)
        loaded: dict[range, Value] = {}
        for step in steps:
            for span in (covers[offset] for offset in step.values()):
                if span not in loaded:
                    vector = inputs.array.load(inputs.start + span.start, len(span))
                    loaded[span] = sums.code.hold(_kept_whole(vector))
            yield {p: (loaded[covers[at]], at - covers[at].start) for p, at in step.items()}

    def add_step(self, sums: Sums, elements: dict[int, Element], weights: Loader) -> None:
        spread = {pixel: self.spread(*element) for pixel, element in elements.items()}
        for vector in range(sums.vectors):
            _add(sums, vector, spread, sums.code.hold(weights(vector)), self.accumulate)

    def spread(self, vector: Value, start: int) -> Value:
        return pick([vector], [start] * LANES)


@dataclass(frozen=True)
class _Integers(ByElement):
    """Four channels a step. Unless `fitted` says otherwise, all read the weights that sdot does."""

    call: Instructions = field(kw_only=True)
    portable: bool = field(kw_only=True)  # whether `fitted` must keep that arrangement


@dataclass(frozen=True)
class Sdot(_Integers):
    matrix_cost: ElementCost | None = field(kw_only=True)  # of smmla, if the CPU has it

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> Product:
        if self.matrix_cost is None or pixels < 2 or steps < 2:
            return super().fitted(pixels, steps, pixel_stride)
        own = {**vars(self), "cost": self.matrix_cost, "matrix_cost": None, "run_steps": 8}
        return _Smmla(**own).fitted(pixels, steps, pixel_stride)

    def spread(self, vector: Value, start: int) -> Value:
        return reinterpret(pick([_words(vector)], [start // 4] * LANES), "int8x16")

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return self.call("sdot", total.dtype, total, weights, spread)


class _Smmla(Sdot):
    """Two pixels times two outputs over eight channels, so it takes two steps at once."""

    instructions_per_step = 0.5

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Pairs of pixels are zipped from the inputs of both steps, and weights come in twos."""
        free = registers - 3 - 2 * self.portable
        each_pair = 2 * vectors + (1 if self.cost.pixels_per_load > 1 else 3)
        return free // each_pair * 2

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        """A vector holds eight channels of two outputs. An odd last step stays as it is."""
        if self.portable:
            return steps
        taps, count, outputs, depth = steps.shape
        even = count - count % 2
        pairs = steps[:, :even].reshape(taps, -1, 2, outputs, depth).transpose(0, 1, 3, 2, 4)
        return np.concatenate([pairs.reshape(taps, even, outputs, depth), steps[:, even:]], axis=1)

    def sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return _PairedSums(code, pixels, vectors)

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        assert pixels in (None, range(sums.pixels)), "integer inputs hold their padding"
        steps, count = self.load(sums, inputs, None), len(inputs.offsets)
        for step in range(0, count, 2):
            first = next(steps)
            second = next(steps, first)  # if there is none, its weights are zero
            rows = {
                pair: sums.code.hold(_gathered([s[p] for p in both for s in (first, second)]))
                for pair, both in enumerate(_pairs(sums.pixels))
            }
            for half, column in enumerate(self._columns(sums, weights, step, step + 1 < count)):
                for pair, row in rows.items():
                    slot = 2 * pair * sums.vectors + half
                    total = self.call("smmla", "int32x4", sums.registers.load(slot), row, column)
                    sums.code.store(sums.registers, slot, total)
            self.end_step(sums)

    def _columns(self, sums: Sums, weights: StepLoader, step: int, whole: bool) -> Iterator[Value]:
        """The weights of each two outputs, for this step and the next."""
        code = sums.code
        for vector in range(sums.vectors):
            if whole and not self.portable:
                for half in (2 * vector, 2 * vector + 1):
                    later, place = divmod(half, sums.vectors)
                    yield code.hold(weights(step + later, place))
                continue
            second = weights(step + 1, vector) if whole else literal(0, "int8", VECTOR_BYTES)
            both = [code.hold(_words(part)) for part in (weights(step, vector), second)]
            for zipped in ((0, 4, 1, 5), (2, 6, 3, 7)):
                yield code.hold(reinterpret(pick(both, zipped), "int8x16"))


class _PairedSums(Sums):
    """Each register holds two outputs of two pixels, until the sums are settled."""

    def __init__(self, code: Code, pixels: int, vectors: int) -> None:
        super().__init__(code, "int32", LANES, pixels + pixels % 2, vectors)
        self.pixels = pixels

    def start(self, value: Callable[[Index], Value | None] | None = None) -> Sums:
        for vector in range(self.vectors):
            initial = value(vector) if value else None
            initial = self.code.hold(literal(0, "int32", LANES) if initial is None else initial)
            for pair in range(ceil_div(self.pixels, 2)):
                for half, lanes in enumerate(((0, 1, 0, 1), (2, 3, 2, 3))):
                    slot = 2 * (pair * self.vectors + vector) + half
                    self.code.store(self.registers, slot, pick([initial], lanes))
        return self

    def settled(self) -> Array:
        settled = self.code.registers("int32x4", self.pixels * self.vectors)
        for pixel in range(self.pixels):
            for vector in range(self.vectors):
                slot = 2 * (pixel // 2 * self.vectors + vector)
                halves = [self.registers.load(slot + half) for half in (0, 1)]
                lanes = [lane + 2 * (pixel % 2) for lane in (0, 1, 4, 5)]
                self.code.store(settled, pixel * self.vectors + vector, pick(halves, lanes))
        return settled


@dataclass(frozen=True)
class Smlal(_Integers):
    """On int16 inputs. Weights may be int8, and are then widened in registers."""

    instructions_per_step = 4

    by_channel: bool = field(default=False, kw_only=True)  # a vector's weights are transposed

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> Product:
        arranged = replace(self, by_channel=not self.portable)
        return ByElement.fitted(arranged, pixels, steps, pixel_stride)

    def most_pixels(self, registers: int, vectors: int) -> int:
        """Only one vector's weights are in registers, but they take several."""
        free, share = registers - self.spare_registers, self.cost.pixels_per_load
        return max(
            p for p in range(registers) if p == 0 or p * vectors + ceil_div(p, share) <= free
        )

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        if not self.by_channel:
            return steps
        return steps.reshape(-1, LANES, self.depth).transpose(0, 2, 1).reshape(steps.shape)

    def add_step(self, sums: Sums, elements: dict[int, Element], weights: Loader) -> None:
        for vector in range(sums.vectors):
            stored = weights(vector)
            if not self.by_channel:
                stored = pick([stored], transposed(range(LANES)))
            halves = [sums.code.hold(convert(half, "int16")) for half in parts(stored, 2 * LANES)]
            for channel, column in enumerate(c for half in halves for c in parts(half, LANES)):
                spread = {p: self.spread(v, start + channel) for p, (v, start) in elements.items()}
                _add(sums, vector, spread, column, self.accumulate)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        return tir.Add(total, self.call("smull", total.dtype, weights, spread))


def transposed(pixels: Sequence[int]) -> list[int]:
    """The lanes that turn these pixels of four channels into four channels of these pixels."""
    return [pixel * LANES + channel for channel in range(LANES) for pixel in pixels]


def cover(offsets: Sequence[int], depth: int, most: int) -> dict[int, range]:
    """For `depth` elements at each offset, a load of a power of two up to `most` that holds them.

    No load reaches before the first offset or past the last one's elements.
    """
    waiting, covers = sorted(set(offsets)), {}
    first, end = waiting[0], waiting[-1] + depth
    for offset in waiting:
        if offset in covers:
            continue
        best: list[int] = []
        for size in (
            most >> halvings for halvings in reversed(range((most // depth).bit_length()))
        ):
            start = min(offset, end - size)
            held = [
                o for o in range(start, start + size, depth) if o in waiting and o not in covers
            ]
            if start >= first and offset in held and len(held) > len(best):
                best, span = held, range(start, start + size)
        covers.update(dict.fromkeys(best, span))
    return covers


def _add(
    sums: Sums, vector: int, spread: dict[int, Value], weights: Value,
    accumulate: Callable[[Value, Value, Value], Value],
) -> None:  # fmt: skip
    for pixel, inputs in spread.items():
        slot = pixel * sums.vectors + vector
        sums.code.store(
            sums.registers, slot, accumulate(sums.registers.load(slot), inputs, weights)
        )


def _kept_whole(loaded: Value) -> Value:
    """Behind a fence, which costs nothing. LLVM would split a load that has unused lanes."""
    words = lanes_of(loaded) * np.dtype(element_type(loaded)).itemsize // 4
    if words == 1:
        return loaded
    floats = reinterpret(loaded, vector_type("float32", words))
    return reinterpret(intrinsic("llvm.arithmetic.fence", floats.dtype, floats), loaded.dtype)


def _words(vector: Value) -> Value:
    return reinterpret(vector, vector_type("int32", lanes_of(vector) // 4))


def _pairs(pixels: int) -> list[tuple[int, int]]:
    return [(pixel, min(pixel + 1, pixels - 1)) for pixel in range(0, pixels, 2)]


def _gathered(elements: Sequence[Element]) -> Value:
    """One vector from four bytes of each."""
    sources = {id(vector): _words(vector) for vector, _ in elements}
    starts = dict(zip(sources, np.cumsum([0, *map(lanes_of, sources.values())]), strict=False))
    lanes = [starts[id(vector)] + start // 4 for vector, start in elements]
    return reinterpret(pick(list(sources.values()), lanes), "int8x16")
