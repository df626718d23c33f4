"""Multiplying by element: inputs are loaded as whole vectors, and each lane meets the weights."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.indices import ceil_div
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    element_type,
    intrinsic,
    lanes_of,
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
    spread_cycles: float = 0  # for each pixel, if the instruction has no form by element

    def cycles(self, pixels: int, vectors: float, waiting_cycles: float) -> float:
        loads = ceil_div(pixels, self.pixels_per_load) / self.steps_per_load
        limit = max(
            pixels * vectors / self.products_per_cycle,
            (loads + vectors) / self.loads_per_cycle,
            self.latency_cycles,
            waiting_cycles,
        )
        limit += self.pixel_cycles * loads + self.spread_cycles * pixels
        return limit + self.vector_cycles * vectors + self.loop_cycles

    def ending_cycles(self, pixels: int, vectors: float) -> float:
        groups = ceil_div(pixels, LANES) + (pixels % LANES == 3)  # three take two stores
        return 16 * self.loop_cycles + vectors * (
            4 * self.vector_cycles + groups * self.group_cycles
        )


@dataclass(frozen=True)
class ByElement(Product):
    """fmla. A subclass with other instructions overrides `accumulate` or `add_step`."""

    broadcasts_freely = False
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
            self.add_vector(sums, vector, spread, sums.code.hold(weights(vector)))

    def add_vector(self, sums: Sums, vector: int, spread: dict[int, Value], weights: Value) -> None:
        for pixel, inputs in spread.items():
            slot = pixel * sums.vectors + vector
            total = self.accumulate(sums.registers.load(slot), inputs, weights)
            sums.code.store(sums.registers, slot, total)

    def spread(self, vector: Value, start: int) -> Value:
        return pick([vector], [start] * LANES)


@dataclass(frozen=True)
class Integers(ByElement):
    """Four channels a step. Unless `fitted` says otherwise, all read the weights that sdot does."""

    call: Instructions = field(kw_only=True)
    portable: bool = field(kw_only=True)  # whether `fitted` must keep that arrangement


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


def _kept_whole(loaded: Value) -> Value:
    """Behind a fence, which costs nothing. LLVM would split a load that has unused lanes."""
    words = lanes_of(loaded) * np.dtype(element_type(loaded)).itemsize // 4
    if words == 1:
        return loaded
    floats = reinterpret(loaded, vector_type("float32", words))
    return reinterpret(intrinsic("llvm.arithmetic.fence", floats.dtype, floats), loaded.dtype)
