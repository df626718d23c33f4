"""The multiply-add step of a register tile, at the heart of convolutions and matrix products."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from tvm import tir

from tvm_ext.kernels.emit.code import Array, Code
from tvm_ext.kernels.emit.indices import Index
from tvm_ext.kernels.emit.steps import Bounds
from tvm_ext.kernels.emit.sums import Sums
from tvm_ext.kernels.emit.vectors import (
    Value,
    convert,
    lanes_of,
    literal,
    parts,
    reinterpret,
    splat,
    vector_type,
)

Loader = Callable[[Index], Value]
StepLoader = Callable[[int, Index], Value]  # by step and vector


@dataclass(frozen=True)
class Run:
    """Where the inputs of some steps lie. An instruction set may load several at once."""

    array: Array
    start: Index
    pixel_stride: int
    offsets: Sequence[int]  # of each step

    def load(self, step: int, pixel: Index, elements: int) -> Value:
        return self.array.load(
            self.start + self.offsets[step] + pixel * self.pixel_stride, elements
        )


@dataclass(frozen=True)
class StepCost:
    """What one step of a register tile takes, with its operands in the L1 cache."""

    products_per_cycle: float
    loads_per_cycle: float
    latency_cycles: float  # before a sum can be added to again
    pixel_cycles: float  # these three come on top of the tightest limit above
    vector_cycles: float
    loop_cycles: float

    def cycles(self, pixels: int, vectors: float, waiting_cycles: float) -> float:
        """`waiting_cycles` is what the step's weights need to arrive from further away."""
        products = pixels * vectors / self.products_per_cycle
        loads = (pixels + vectors) / self.loads_per_cycle
        limit = max(products, loads, self.latency_cycles, waiting_cycles)
        return limit + self.pixel_cycles * pixels + self.vector_cycles * vectors + self.loop_cycles

    def ending_cycles(self, pixels: int, vectors: float) -> float:
        """To start and finish a tile, as far as that depends on its shape."""
        return 0


@dataclass(frozen=True)
class Product:
    """A plain multiply and add, for which LLVM picks the instructions.

    A subclass replaces the instruction in `accumulate`, the whole step in `multiply_add` and
    `most_pixels`, or several steps in `multiply_run`. Integer products are exact: none saturates.
    """

    has_risks: ClassVar[bool] = False  # whether `multiply_run` is exact for some weights only
    most_steps: ClassVar[int] = 0  # that its sums can hold, if they are narrower than int32
    skips_padding: ClassVar[bool] = False  # whether that is worth a tile's copy for each edge
    broadcasts_freely: ClassVar[bool] = True  # an input from memory, as part of the instruction
    hides_weights: ClassVar[bool] = False  # from LLVM, which would hoist a short reduction's
    folds: ClassVar[bool] = False  # the half-empty last vector of a result into half the steps
    most_runs_per_line: ClassVar[float] = math.inf  # of a panel that is worth prefetching

    cost: StepCost
    data: str = "float32"
    weight: str = "float32"
    depth: int = 1  # input channels that one instruction sums into each lane
    shift: int = 0  # added to the inputs so that they fit `data`; the sums start corrected
    spare_registers: int = 1  # for the input, and for a product if adding is a second instruction
    run_steps: int = 1  # that the innermost loop takes at once

    @property
    def total(self) -> str:
        return "float32" if self.data == "float32" else "int32"

    @property
    def loads_single_pixels(self) -> bool:
        """Whether neighbouring taps load the very same values."""
        return True

    def encode(self, value: Value) -> Value:
        return encoded(value, self.data, self.shift)

    def fitted(self, pixels: int, steps: int, pixel_stride: int) -> "Product":
        """The variant for rows of this many pixels, whose inputs lie this far apart.

        `steps` counts those of one tap that come in even runs. The variant may `arrange` otherwise.
        """
        return self

    def proven_by(self, steps: np.ndarray, lanes: int) -> "Product":
        """The fastest variant for weights like these, given as (tap, step, output, depth)."""
        return self

    def risky_runs(self, steps: np.ndarray) -> np.ndarray:
        """For each (tap, run, output), whether some input could make `multiply_run` inexact."""
        raise NotImplementedError

    def variants(self, code: Code, risk: Value | None) -> Iterator["Product"]:
        """The product for a run, in a branch for each value of its risk."""
        yield self

    def arrange(self, steps: np.ndarray) -> np.ndarray:
        """A panel's weights, given as (tap, step, output, depth), in the order they are read."""
        return steps

    def sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        return Sums(code, self.total, lanes, pixels, vectors)

    def last_sums(self, code: Code, lanes: int, pixels: int, vectors: int) -> Sums:
        """For a tile that is known to hold the result's last vector."""
        return self.sums(code, lanes, pixels, vectors)

    def ending_registers(self, steps: int, vectors: int) -> int:
        """To keep free for an epilogue's constants, beside a reduction of this many steps."""
        return 0

    def beside_totals(self) -> "Product":
        """The variant for sums that are added to a second tile every few steps."""
        return self

    def holds_totals(self, registers: int, steps: int, pixels: int, vectors: int) -> bool:
        """Whether a tile suits that, if it happens after this many steps."""
        return True

    def most_pixels(self, registers: int, vectors: int) -> int:
        """The height of the tallest tile of this width."""
        # LLVM loads the inputs of a still taller tile early, and spills.
        return min((registers - vectors - self.spare_registers) // vectors, registers * 5 // 8)

    def multiply_run(
        self, sums: Sums, inputs: Run, weights: StepLoader, pixels: range | None = None
    ) -> None:
        """Up to `run_steps` steps, on inputs that are in memory."""
        for step in range(len(inputs.offsets)):
            load = partial(inputs.load, step, elements=self.depth)
            self.multiply_add(sums, load, partial(weights, step), pixels)

    def multiply_vectors(self, sums: Sums, inputs: Loader, weights: StepLoader, steps: int) -> None:
        """Up to `run_steps` steps, on one vector for each pixel that holds all its inputs."""
        for step in range(steps):
            self.multiply_add(
                sums, partial(_of_step, inputs, self.depth, step), partial(weights, step)
            )

    def multiply_add(
        self, sums: Sums, inputs: Loader, weights: Loader, pixels: range | None = None
    ) -> None:
        """One step of the reduction: each pixel's `depth` inputs times each vector of weights."""
        code, pixels = sums.code, pixels or range(sums.pixels)
        held = code.registers(vector_type(self.weight, sums.lanes * self.depth), sums.vectors)
        for vector in code.loop(sums.vectors, unroll=True):
            code.store(held, vector, weights(vector))
        for pixel in code.loop(pixels.stop, pixels.start, unroll=True):
            word = inputs(pixel) if self.depth == 1 else reinterpret(inputs(pixel), "int32")
            spread = code.hold(splat(word, sums.lanes))
            for vector in code.loop(sums.vectors, unroll=True):
                slot = pixel * sums.vectors + vector
                total = self.accumulate(sums.registers.load(slot), spread, held.load(vector))
                code.store(sums.registers, slot, total)

    def accumulate(self, total: Value, spread: Value, weights: Value) -> Value:
        """Each lane of `spread` holds the same `depth` inputs; several make one int32."""
        return tir.Add(tir.Mul(convert(spread, self.total), convert(weights, self.total)), total)


def _of_step(inputs: Loader, depth: int, step: int, pixel: Index) -> Value:
    return parts(inputs(pixel), depth)[step]


def encoded(value: Value, dtype: str, shift: int) -> Value:
    """An input as an instruction takes it."""
    if shift:
        value = convert(value, "int32") + literal(shift, "int32", lanes_of(value))
    return convert(value, dtype)


def fit_bytes(inputs: Bounds, weights: Bounds) -> bool:
    """Whether the weights are int8, and the inputs fit eight bits after a shift."""
    return inputs[1] - inputs[0] < 256 and weights[0] >= -128 and weights[1] < 128
