"""Modes and edges of the standard's operators that its own tests do not reach."""

import itertools

import numpy as np
import pytest

import tvm_ext
from testbed.interpreter import interpret
from tests.frontend.onnx_files import (
    assert_lines_match,
    floats,
    run_standards_reference,
    write_lines,
)

MODES = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")


def test_nearest_resize_picks_the_runtimes_pixels(tmp_path):
    factors = [1 / 3, 0.2, 0.8, 0.6, 5 / 3, 1.1, 1.01]
    weights = {f"s{n}": np.float32([factor, factors[n - 1]]) for n, factor in enumerate(factors)}
    weights |= {"same": np.float32([1.01, 1.01]), "sizes": np.int64([20, 14])}
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    lines = [
        f'Resize<coordinate_transformation_mode="{mode}", nearest_mode="{rounding}">(x, "", {to})'
        for mode, rounding in itertools.product(MODES, roundings)
        for to in (*list(weights)[:-1], '"", sizes')
    ]
    x = np.arange(900, dtype="float32").reshape(30, 30)
    assert_lines_match(tmp_path, lines, {"x": x}, run=interpret, **weights)


def test_resizing_integers_gives_the_runtimes_bits(tmp_path):
    lines = [
        'Resize<mode="linear">(bytes, "", first)',
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(signed, "", last)',
        'Resize<mode="linear", antialias=1>(bytes, "", last)',
        'Resize<mode="cubic", antialias=1, exclude_outside=1>(bytes, "", first)',
    ]
    noise = np.random.default_rng(0).integers(0, 256, (1, 9, 8, 7), "uint8")
    noise[:, :4] = 255  # where weights that sum to nearly 1 lose a step
    scales = {"first": np.float32([1, 1, 1.7, 0.6]), "last": np.float32([1, 0.7, 2.3, 1])}
    assert_lines_match(tmp_path, lines, {"bytes": noise, "signed": noise.view("int8")}, **scales)


def test_a_range_of_floats_adds_step_by_step(tmp_path):
    numbers = {"one": 1, "far": 1100, "small": 0.01, "tenth": 0.1, "near": 0.7}
    lines = ["Range(one, far, small)", "Range(tenth, near, tenth)", "Neg(x)"]
    weights = {name: np.float32(number) for name, number in numbers.items()}
    assert_lines_match(tmp_path, lines, {"x": floats(1)}, run=interpret, **weights)


def test_windows_at_their_edges(tmp_path):
    lines = [
        "ConvTranspose<strides=[3, 2], output_shape=[14, 12]>(x, w, b)",  # past the natural 12, 11
        'ConvTranspose<strides=[3, 2], output_shape=[9, 12], auto_pad="SAME_UPPER">(x, w, b)',
        'ConvTranspose<strides=[4, 2], auto_pad="SAME_LOWER">(x, w)',  # a stride past the kernel
        "AveragePool<kernel_shape=[5, 3], strides=[2, 2], count_include_pad=1>(x)",  # none fits
        'MaxPool<kernel_shape=[1, 3], strides=[4, 2], auto_pad="SAME_UPPER", dilations=[2, 1]>(x)',
        "AveragePool<kernel_shape=[2, 2], strides=[2, 3], dilations=[2, 1], pads=[1, 1, 0, 0],"
        " ceil_mode=1, count_include_pad=1>(x)",
        "2:MaxPool<kernel_shape=[2, 3], pads=[1, 1, 0, 1], storage_order=1>(x)",
        "Conv<pads=[1, 0, 0, 0, 1, 0, 0, 0], strides=[2, 1, 1, 1]>(deep, w4)",
    ]
    inputs = {"x": floats(2, 2, 4, 5).round(1), "deep": floats(1, 2, 3, 2, 2, 2)}
    weights = {"w": floats(2, 2, 3, 3), "b": floats(2), "w4": floats(2, 2, 2, 1, 1, 2)}
    assert_lines_match(tmp_path, lines, inputs, **weights)


def test_an_output_shape_that_no_input_reaches_is_refused(tmp_path):
    line = "ConvTranspose<strides=[2], output_shape=[11]>(x, w)"
    path, _ = write_lines(tmp_path, [line], {"x": floats(1, 1, 4)}, w=floats(1, 1, 3))
    with pytest.raises(tvm_ext.Error, match="a stride or more past"):
        tvm_ext.load(path)


def test_a_pool_on_which_the_runtime_and_the_standard_disagree_is_refused(tmp_path):
    line = "AveragePool<kernel_shape=[5], strides=[3], dilations=[2], ceil_mode=1, "
    path, _ = write_lines(tmp_path, [f"{line}count_include_pad=1>(x)"], {"x": floats(1, 1, 32)})
    with pytest.raises(tvm_ext.Error, match="a dilated partial window"):
        tvm_ext.load(path)


def test_grid_sample(tmp_path):
    lines = [
        f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>({operands})'
        for mode, operands in (
            ("nearest", "cube, deep"),
            ("linear", "x, grid"),
            ("cubic", "x, grid"),
        )
        for padding, aligned in itertools.product(("zeros", "border", "reflection"), (0, 1))
    ]
    inputs = {"x": floats(2, 2, 4, 5), "grid": floats(2, 3, 3, 2) * 3}
    inputs |= {"cube": floats(1, 2, 1, 3, 5), "deep": (floats(1, 2, 3, 4, 3) * 2).round(1)}
    assert_lines_match(tmp_path, lines, inputs, run=interpret)


def test_small_corners(tmp_path):
    lines = [
        "AffineGrid(theta, size)",  # on a batch of one
        "Slice(n, two, largest, zero, back)",
        "Shrink<lambd=1.5, bias=1.5>(n)",
        "2:TopK(n, zero)",
    ]
    weights = {"size": [1, 1, 2, 3], "two": [2], "largest": [2**63 - 1], "zero": [0], "back": [-1]}
    inputs = {"theta": floats(1, 2, 3), "n": np.int32([-4, -1, 2, 5])}
    assert_lines_match(tmp_path, lines, inputs, run=interpret, **weights)


def test_compiled_coordinates_round_as_the_runtimes(tmp_path):
    """The points lie halfway between pixels, but for their last bit."""
    lines = [f'GridSample<mode="nearest", align_corners={flag}>(x, grid)' for flag in (0, 1)]
    halves = np.r_[np.arange(47) * 2 / 47, (np.arange(46) + 0.5) * 2 / 46] - 1
    grid = np.stack([halves, 0 * halves], 1).astype("float32")[None, None]
    assert_lines_match(tmp_path, lines, {"x": floats(1, 1, 1, 47), "grid": grid})


def test_regions(tmp_path):
    align = "RoiAlign<output_height=2, output_width=3"
    lines = [
        f"{align}>(x, boxes, images)",
        f"{align}, sampling_ratio=2, spatial_scale=0.5>(x, boxes, images)",
        f'{align}, coordinate_transformation_mode="output_half_pixel">(x, boxes, images)',
        "MaxRoiPool<pooled_shape=[7, 3], spatial_scale=0.9>(x, numbered)",
    ]
    boxes = np.float32([[1, 2, 7, 6], [2.2, 3.1, 2.6, 3.5], [-40, -3, 50, 30], [3, 3, 3, 5]])
    images = np.int64([0, 1, 1, 0])
    inputs = {"x": floats(2, 2, 8, 9), "boxes": boxes, "images": images}
    assert_lines_match(tmp_path, lines, inputs | {"numbered": np.c_[np.float32(images), boxes]})
    largest = [f'{align}, mode="max", sampling_ratio={n}>(x, boxes, images)' for n in (0, 2)]
    assert_lines_match(tmp_path, largest, inputs, run=interpret)


def test_signals_and_matrices(tmp_path):
    lines = [
        "STFT(x, three, window)",
        "MelWeightMatrix(three, forty, rate, low, high)",
        "Det(squares)",
        "ms.Inverse(turned)",
        'TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=2, max_skip_count=1,'
        " ngram_counts=[0, 1], pool_int64s=[2, 1, 2, 0, 0], ngram_indexes=[2, 0, 1],"
        " weights=[0.5, 2.0, 3.0]>(tokens)",
    ]
    squares = np.float32([[[0, 1, 2], [3, 0, 4], [5, 6, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 7]]])
    inputs = {"x": floats(2, 20, 1), "squares": squares, "turned": squares[0, 1:, 1:].copy()}
    inputs["tokens"] = np.int32([[1, 2, 0, 2, 0], [0, 0, 0, 1, 2]])
    weights = {"three": 3, "forty": 40, "rate": 8000, "window": floats(7)}
    weights |= {"low": np.float32(20), "high": np.float32(4000)}
    assert_lines_match(tmp_path, lines, inputs, run=interpret, **weights)


@pytest.mark.parametrize("when", ["constant", "at run time"])
def test_packed_blocks(when, tmp_path):
    sizes = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
    sizes |= {"iq4_nl": 18, "mxfp4": 17} | ({"q6_k": 210} if when == "constant" else {})
    rng, lines, blocks = np.random.default_rng(0), [], {}
    for name, size in sizes.items():
        blocks[name] = rng.integers(0, 256, 2 * size, "uint8") & ~np.uint8(4)  # scales stay finite
        shape = [2, 256 if size > 36 else 32]
        lines.append(
            f'DequantizePacked<format="gguf:{name}", shape={shape}, output_dtype=1>({name})'
        )
    inputs, weights = ({}, blocks) if when == "constant" else (blocks, {})
    assert_lines_match(
        tmp_path, lines, inputs, 29, reference=run_standards_reference, run=interpret, **weights
    )


def test_a_scattered_mean_of_integers_does_not_overflow(tmp_path):
    ends = np.iinfo("int64")
    inputs = {"x": np.int64([ends.max, ends.min, -3, 9]), "at": np.int64([0, 0, 1, 2])}
    inputs["new"] = np.int64([ends.max, ends.max - 1, ends.min, -4])
    lines = ['ScatterElements<reduction="mean">(x, at, new)']
    assert_lines_match(tmp_path, lines, inputs, 29, reference=run_standards_reference)
