"""What the innermost loops look like in assembly. Nothing runs."""

import re

import pytest
from tvm import relay

import tvm_ext
from tests.arm import layers
from tests.arm.standalone import aarch64, armv7
from tests.kernels.graphs import Maker, select
from tests.quantized.onnx_layers import Layers
from tests.quantized.test_blocks import matmul
from tests.support import module
from tvm_ext.kernels.kernel import schedules_of

LOOP = re.compile(r"(?m)^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?)\s+[bct][.\w]+\s.*\1$")
SPILL = re.compile(r"stu?[rp]\s+q.*\[sp|vst.*\bsp\b|.*16-byte Spill")


def floats(_):
    make = Maker()
    y = make.input(1, 96, 14, 14)
    for inputs, outputs in ((96, 192), (192, 64)):
        y = relay.nn.relu(make.conv(y, inputs, outputs))
    return module(y)


def integers(_):
    make = layers.Layers(0)
    make.keep(make.requantize(make.convolve(make.image(1, 192, 8, 12), 48, weights=(-127, 127))))
    return make.mod


def four_bits(folder):
    m = Layers()
    matmul(m, m.input(m.floats(16, 256)), 256, 24, level=4)
    return tvm_ext.load(m.save(folder))[0]


@pytest.mark.parametrize(
    ("graph", "machine", "product", "most_per_product"),
    [
        (floats, aarch64("cortex-a76"), r"fmla\s.*\[", 1.3),
        (floats, armv7("cortex-a7"), r"vmla\.f32\s.*\[", 1.8),
        (integers, aarch64("cortex-a53"), r"smlal2?\s.*\[", 1.4),
        (integers, aarch64("cortex-a72"), r"(smull|smlal|sadalp)2?\s", 1.4),
        (integers, aarch64("cortex-a76"), r"sdot\s.*\[", 1.3),
        (integers, aarch64("neoverse-v1"), r"smmla\s", 1.7),
        (integers, armv7("cortex-a7"), r"vmlal\.s16\s.*\[", 1.8),
        (four_bits, aarch64("cortex-a76"), r"sdot\s.*\[", 2),
    ],
)
def test_loops_are_mostly_products_and_do_not_spill(
    graph, machine, product, most_per_product, tmp_path
):
    parts = tvm_ext.build(graph(tmp_path), machine.target).get_lib()._collect_dso_modules()
    text = "\n".join(part.get_source("asm") for part in parts if part.type_key == "llvm")
    loops = [re.findall(r"(?m)^\s+([a-z].*)", body) for _, body in LOOP.findall(text)]
    counts = [(sum(bool(re.match(product, line)) for line in loop), loop) for loop in loops]
    products, longest = max(counts)
    assert len(longest) < most_per_product * products
    assert not [line for count, loop in counts if count for line in loop if SPILL.match(line)]


def test_small_images_keep_their_winograd_weights_stored():
    make = Maker()
    mod, seen = module(make.conv(make.input(1, 256, 7, 7), 256, 256, 3, padding=1)), []
    select(mod, aarch64("cortex-a76").target, lambda kernel: seen.append(schedules_of(kernel)[0]))
    assert [schedule.late for schedule in seen if schedule.winograd] == [0]
