"""Winograd's F(m x m, 3 x 3): (m + 2)^2 products for m^2 outputs, instead of 9 m^2.

A band of tiles is transformed onto the stack. For each panel of weights, one small matrix product
per point of the transformed tile follows, and then the transform back, with the epilogue.
See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016).
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tir

from tvm_ext.kernels.cpu import Cpu
from tvm_ext.kernels.emit.code import (
    Array,
    Code,
    Index,
    Tasks,
    Value,
    as_expr,
    ceil_div,
    digits_of,
    greatest,
    lanes_of,
    least,
    literal,
)
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.emit.view import Place, View
from tvm_ext.kernels.loops.contraction import Contraction, Source
from tvm_ext.kernels.loops.kernel import Arguments, Schedule, imbalance
from tvm_ext.kernels.loops.product import FLOAT
from tvm_ext.kernels.loops.tile import tiles
from tvm_ext.kernels.loops.traffic import band_sizes, memory_cycles
from tvm_ext.kernels.loops.window import Axis, Window

# Larger tiles need larger points, which cost a digit of accuracy each.
_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 0.75, -0.75, 1.5, -1.5)}


@functools.cache
def matrices(m: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(input, weight, output) transforms by Toom-Cook, with the last point at infinity."""
    points = np.array(_POINTS[m], "float64")
    others = [np.delete(points, i) for i in range(len(points))]
    rows = [np.append(np.poly(roots)[::-1], 0) for roots in others]
    scales = np.array([np.prod(p - roots) for p, roots in zip(points, others, strict=True)])

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    weight = powers(3) / np.append(scales, 1)[:, None]
    return np.vstack([*rows, np.poly(points)[::-1]]), weight, powers(m).T


def applies(c: Contraction) -> bool:
    axes = (c.window.rows, c.window.columns)
    plain = all((a.taps, a.stride, a.dilation) == (3, 1, 1) and a.outputs >= 4 for a in axes)
    return plain and c.product == FLOAT and c.groups == 1 and c.inner == c.lanes <= c.channels


def _grid(c: Contraction, m: int) -> tuple[int, int]:
    return ceil_div(c.window.rows.outputs, m), ceil_div(c.window.columns.outputs, m)


def options(cpu: Cpu, c: Contraction) -> list[tuple[float, Schedule]]:
    found = []
    for m in _POINTS if applies(c) else ():
        points, count = (m + 2) ** 2, int(np.prod(_grid(c, m)))
        weight_bytes = c.weight_bytes * points // 9
        for tile in tiles(cpu, FLOAT, count, c.vectors, overlap=True):
            sweeps, panels = ceil_div(count, tile.pixels), ceil_div(c.vectors, tile.vectors)
            for band in band_sizes(sweeps):
                size, bands = min(band * tile.pixels, count), ceil_div(sweeps, band)
                band_bytes = points * size * (c.pixel_bytes + 4 * tile.vectors * c.lanes)
                if band_bytes > cpu.stack_bytes:
                    continue
                cycles = tile.cycles * points * (c.channels + 6) * bands * band / sweeps
                cycles += memory_cycles(cpu, band_bytes, bands, weight_bytes, panels, cycles)
                cycles += bands * size * points * (2 + m / 2) * (c.chunks + c.vectors)
                cycles *= imbalance(bands * panels)
                found.append((cycles, Schedule(tile.pixels, tile.vectors, size, winograd=m)))
    return found


def _products(c: Contraction, m: int) -> Contraction:
    """The products at all points, as a contraction with a tap for each."""
    return replace(c, window=Window(Axis(1, 1, taps=(m + 2) ** 2), Axis(1, 1)))


def pack(c: Contraction, weights: np.ndarray, schedule: Schedule) -> list[np.ndarray]:
    transform = matrices(schedule.winograd)[1]
    both = np.kron(transform, transform).T.astype("float32")
    transformed = (weights.reshape(-1, 9) @ both).reshape(*weights.shape[:2], -1)
    return _products(c, schedule.winograd).pack(transformed, schedule.vectors)


def _dot(coefficients: np.ndarray, values: Sequence[Value]) -> Value:
    terms = sorted(
        ((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    total = None
    for coefficient, value in terms:
        if total is not None and coefficient == -1:
            total = tir.Sub(total, value)
            continue
        if coefficient != 1:
            value = tir.Mul(value, literal(coefficient, "float32", lanes_of(value)))
        total = value if total is None else tir.Add(value, total)
    return total


def _expand(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The input transform. The rows for points p and -p share their even and odd halves."""
    matrix, points = matrices(m)[0], _POINTS[m]
    odd = np.arange(m + 2) % 2
    results: list[Value] = []
    for i, row in enumerate(matrix):
        if 0 < i < len(points) and points[i] == -points[i - 1]:
            continue
        if (
            i + 1 < len(points)
            and points[i] == -points[i + 1]
            and np.allclose(abs(row), abs(matrix[i + 1]))
        ):
            kept = odd if np.allclose(row * odd, matrix[i + 1] * odd) else 1 - odd
            same = code.hold(_dot(row * kept, values))
            flipped = code.hold(_dot(row * (1 - kept) / points[i], values))
            results += [_dot(np.array([1, p]), [same, flipped]) for p in points[i : i + 2]]
        else:
            results.append(_dot(row, values))
            if i + 1 < len(points) and points[i] == -points[i + 1]:
                results.append(_dot(matrix[i + 1], values))
    return results


def _collapse(code: Code, m: int, values: Sequence[Value]) -> list[Value]:
    """The output transform, on the sums and differences of the values at p and -p."""
    matrix, points, values = matrices(m)[2].copy(), _POINTS[m], list(values)
    for i in range(1, len(points) - 1):
        if points[i] == -points[i + 1]:
            a, b = values[i : i + 2]
            values[i : i + 2] = code.hold(tir.Add(a, b)), code.hold(tir.Sub(a, b))
            matrix[:, i : i + 2] = matrix[:, i : i + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    return [_dot(row, values) for row in matrix]


def _plane(code: Code, points: int, shape: tuple[int, ...]) -> tuple[Array, int]:
    """Scratch for each point, and the stride between points: an odd number of cache lines."""
    stride = (ceil_div(int(np.prod(shape)), 16) | 1) * 16
    return code.scratch("float32", points * stride), stride


def emit(
    arguments: Arguments, tasks: Tasks, c: Contraction, batch: int,
    formulas: tuple[Formula, Formula], schedule: Schedule,
) -> None:  # fmt: skip
    code, m, band, pixels, lanes = (
        arguments.code,
        schedule.winograd,
        schedule.band,
        schedule.pixels,
        c.lanes,
    )
    products, grid, points = _products(c, m), _grid(c, m), (m + 2) ** 2
    count, chunks = grid[0] * grid[1], ceil_div(c.channels, lanes)
    bands, panels = ceil_div(count, band), ceil_div(c.vectors, schedule.vectors)
    inputs, input_stride = _plane(code, points, (chunks, band, lanes))
    sums_at, sum_stride = _plane(code, points, (schedule.vectors, band, lanes))
    view = View.of([(points, input_stride), (chunks * band * lanes, 1)])
    source, held = Source(inputs, view, (points, chunks, 1, band, lanes)), code.variable(-1)
    for image, number, panel in tasks.over(batch, bands, panels):
        top = code.hold(least(number * band, count - band))
        with code.when(held.load(0) != as_expr(image * bands + number)):
            code.store(held, 0, image * bands + number)
            for chunk in code.loop(chunks):
                for tile in code.loop(band):
                    corner = [code.hold(i * m) for i in digits_of(top + tile, grid)]
                    offset = code.hold((chunk * band + tile) * lanes)
                    patch = _read(arguments, c, batch, formulas[0], (image, chunk, *corner), m)
                    _transform_input(code, m, patch, inputs, offset, input_stride)
        for first, vectors in code.piece(panel, c.vectors, schedule.vectors):
            sweeps, point_size = ceil_div(band, pixels), c.depth * vectors * lanes
            start = products.panel_start(first)
            ahead = products.lookahead(
                code, arguments.packed[0], start + point_size, vectors, sweeps, always=True
            )
            for point in code.loop(points):
                for sweep in code.loop(sweeps):
                    tile = code.hold(least(sweep * pixels, band - pixels))
                    sums = products.start(code, arguments.packed, first, pixels, vectors)
                    weights = start + point * point_size
                    products.add_channels(
                        sums,
                        source,
                        (point, 0, 0, tile),
                        arguments.packed[0],
                        weights,
                        lookahead=ahead,
                    )
                    for pixel, vector, total in sums.drain(0):
                        code.store(
                            sums_at,
                            point * sum_stride + (vector * band + tile + pixel) * lanes,
                            total,
                        )
        for vector in code.loop(least(schedule.vectors, c.vectors - panel * schedule.vectors)):
            for tile in code.loop(band):
                corner = [code.hold(i * m) for i in digits_of(top + tile, grid)]
                offset = code.hold((vector * band + tile) * lanes)
                patch = _transform_output(code, m, lanes, sums_at, offset, sum_stride)
                start_at = (image, panel * schedule.vectors + vector, *corner)
                _write(arguments, c, batch, formulas[1], start_at, patch, m)


def _read(
    arguments: Arguments, c: Contraction, batch: int, data: Formula, start: Sequence[Index], m: int
) -> Array:
    """The patch under a tile, with the input transform applied along its rows."""
    code, rows, columns, side = arguments.code, c.window.rows, c.window.columns, m + 2
    image, chunk, top, left = start
    zero = literal(0, "float32", c.lanes)
    patch = code.registers(str(zero.dtype), side * side)
    for i in code.loop(side, unroll=True):
        y = as_expr(code.hold(rows.source(top + i)))
        row = code.registers(str(zero.dtype), side)
        for j in code.loop(side, unroll=True):
            code.store(row, j, zero)
        with code.when(tir.all(y >= 0, y < rows.size)):
            for j in range(side):
                x = as_expr(columns.source(left + j))
                may_miss = (
                    j < columns.before
                    or columns.source((_grid(c, m)[1] - 1) * m + j) >= columns.size
                )
                inside = greatest(least(x, columns.size - 1), 0) if may_miss else x
                value = arguments.value(
                    data, Place(c.input_shape(batch), (image, chunk, y, inside, 0), c.lanes)
                )
                code.store(
                    row, j, tir.Select(tir.EQ(x, inside), value, zero) if may_miss else value
                )
        for j, value in enumerate(_expand(code, m, [row.load(j) for j in range(side)])):
            code.store(patch, i * side + j, value)
    return patch


def _transform_input(
    code: Code, m: int, patch: Array, inputs: Array, offset: Index, stride: int
) -> None:
    side = m + 2
    for j in code.loop(side, unroll=True):
        for i, value in enumerate(
            _expand(code, m, [patch.load(i * side + j) for i in range(side)])
        ):
            code.store(inputs, offset + (i * side + j) * stride, value)


def _transform_output(
    code: Code, m: int, lanes: int, sums: Array, offset: Index, stride: int
) -> Array:
    """The output transform along the columns: m rows of m + 2 values."""
    side = m + 2
    patch = code.registers(f"float32x{lanes}", m * side)
    for j in code.loop(side, unroll=True):
        column = [
            code.hold(sums.load(offset + (i * side + j) * stride, lanes)) for i in range(side)
        ]
        for i, value in enumerate(_collapse(code, m, column)):
            code.store(patch, i * side + j, value)
    return patch


def _write(
    arguments: Arguments,
    c: Contraction,
    batch: int,
    epilogue: Formula,
    start: Sequence[Index],
    patch: Array,
    m: int,
) -> None:
    code, shape = arguments.code, c.output_shape(batch)
    image, vector, top, left = start
    for i in code.loop(m, unroll=epilogue.cost <= 5):
        with code.when(as_expr(top + i) < shape[2] if shape[2] % m else tir.const(True)):
            row = [patch.load(i * (m + 2) + j) for j in range(m + 2)]
            for j, value in enumerate(_collapse(code, m, row)):
                always = j < (shape[3] - 1) % m + 1
                with code.when(tir.const(True) if always else as_expr(left + j) < shape[3]):
                    arguments.finish(
                        epilogue,
                        Place(shape, (image, vector, top + i, left + j, 0), c.lanes),
                        value,
                    )
