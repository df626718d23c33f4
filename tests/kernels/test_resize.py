import functools

import pytest
from tvm import relay

from tests.kernels.graphs import TARGETS, Checked, Maker, kinds, select
from tests.support import calls, module

MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
ROUNDINGS = ("", "round", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
RESIZES = ("image.resize2d", "nn.upsampling")


@pytest.mark.parametrize("seed", range(3))
def test_random_resizes_give_tvms_values(seed):
    make, outputs = Maker(seed), []
    for mode in MODES:
        for method in ("linear", "nearest_neighbor"):
            old, new = ([make.choose(*sizes) for _ in "HW"] for sizes in ([1, 4, 7], [2, 8, 21]))
            channels = make.choose(1, 3, 5, 19)
            layout, shape = make.choose(
                ("NCHW", (2, channels, *old)),
                ("NHWC", (2, *old, channels)),
                ("NCHW8c", (1, 2, *old, 8)),
            )
            dtype = "float32" if method == "linear" else make.choose("float32", "uint8")
            x, rounding = make.input(*shape, dtype=dtype), make.choose(*ROUNDINGS)
            outputs.append(relay.image.resize2d(x, new, None, layout, method, mode, rounding))
    selected = Checked(outputs).on(TARGETS[seed % len(TARGETS)])
    assert kinds(selected).count("resize") >= 8


@pytest.mark.parametrize("target", TARGETS)
def test_rows_that_a_thread_keeps_belong_to_their_plane(target):
    make, outputs = Maker(), []
    for rows, method in ((1, "linear"), (2, "linear"), (5, "linear"), (2, "nearest_neighbor")):
        x = relay.nn.relu(make.input(2, 7, rows, 9))
        outputs.append(relay.image.resize2d(x, (61, 75), method=method) + make.input(7, 1, 1))
    assert kinds(Checked(outputs).on(target)).count("resize") == 4


@functools.cache
def pyramid():
    make = Maker(3)
    low = make.conv(make.input(1, 8, 5, 6), 8, 24)
    up = relay.nn.upsampling(low, 2, 2, method="bilinear", align_corners=True)
    skip = make.conv(make.input(1, 8, 10, 12), 8, 16, 3, padding=1)
    merged = relay.nn.relu(make.conv(up, 24, 16) + skip)
    return Checked([make.conv(relay.nn.upsampling(merged, 2, 3), 16, 16, 3)])


@pytest.mark.parametrize("target", TARGETS)
def test_an_upsampling_takes_its_consumers_along(target):
    selected = pyramid().on(target)
    assert kinds(selected).count("resize") == 2 and not calls(selected, *RESIZES, "add", "nn.relu")


def test_a_pointwise_convolution_runs_on_the_smaller_image():
    def order(size):
        make = Maker()
        mod = module(make.conv(relay.image.resize2d(make.input(1, 16, 8, 8), size), 16, 16))
        return [kind for kind in kinds(select(mod)) if kind != "elementwise"]

    assert order((16, 16)) == ["pointwise", "resize"]
    assert order((4, 4)) == ["resize", "pointwise"]


def test_cubic_resizing_stays_tvms():
    mod = module(relay.image.resize2d(Maker().input(1, 4, 8, 8), (9, 9), method="cubic"))
    assert len(calls(select(mod), *RESIZES)) == 1
