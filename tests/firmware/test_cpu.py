"""Libraries for a Cortex-M alone, linked by GNU's tools and run under qemu."""

import re
from dataclasses import replace
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from tvm import relay

import tvm_ext
from testbed import firmware
from testbed.firmware import M3, M4, M7, M55
from tests.backends.quantized_models import chain
from tests.firmware.support import build
from tests.frontend.tflite_files import schema
from tests.standalone.support import output_of
from tests.support import module, shared
from tvm_ext.cli.linking import find_linker
from tvm_ext.support.target import resolve_target

LIBC_STACK_BYTES = 128  # of memcpy, or of arithmetic that the CPU lacks
MOST_RAM_KIB = {"tiny_ad_int8": 4, "tiny_kws_int8": 28, "tiny_resnet_int8": 72, "tiny_vww_int8": 48}


def with_logits(name, folder):
    """Softmax saturates on noise and would hide a fault, so its input is an output too."""
    model = schema.ModelT.InitFromPackedBuf(shared(f"models/{name}.tflite").read_bytes(), 0)
    graph, builder = model.subgraphs[0], flatbuffers.Builder()
    graph.outputs, model.signatureDefs = [*graph.outputs, graph.operators[-1].inputs[0]], None
    builder.Finish(model.Pack(builder), b"TFL3")
    (path := folder / "model.tflite").write_bytes(builder.Output())
    return path


@pytest.mark.parametrize(
    ("name", "board"),
    [
        *((f"tiny_{task}_int8", M55) for task in ("ad", "kws", "resnet", "vww")),
        ("tiny_kws_int8", M4),
        ("tiny_ad_int8", M7),
    ],
    ids=lambda value: getattr(value, "cpu", value),
)
def test_mlperf_tiny_gives_literts_bits_in_the_memory_that_is_printed(name, board, tmp_path, capfd):
    built = build(with_logits(name, tmp_path), tmp_path, board)
    assert "Warning" not in capfd.readouterr().err
    ran, used = built.run_like_litert(), built.standalone.footprint

    totals = output_of("arm-none-eabi-size", "-t", built.standalone.library).splitlines()[-1]
    text, data, bss = map(int, totals.split()[:3])
    assert (used.flash_bytes, used.ram_bytes) == (text + data, data + bss)
    assert used.ram_bytes <= 1024 * MOST_RAM_KIB[name]
    assert 0.8 * used.stack_bytes <= ran.stack_bytes <= used.stack_bytes + LIBC_STACK_BYTES
    assert built.needed_symbols() <= {"memcpy", "memmove", "memset", "round"}


@pytest.mark.parametrize(
    "board", [M3, M4, replace(M4, triple="arm-none-eabihf")], ids=["no FPU", "FPU", "short triple"]
)
def test_floats_and_doubles_reach_libm_and_libgcc_in_the_right_registers(board, tmp_path):
    network = chain(0, "int8", ["FULLY_CONNECTED", "SIN of floats"])
    built = build(network.save(tmp_path), tmp_path, board)
    built.run_like_litert()
    assert "sinf" in built.needed_symbols()


@pytest.mark.parametrize(
    ("triple", "lacking", "registers"), [("eabihf", "mve", r"q\d"), ("eabi", "fpregs", r"[qds]\d+")]
)
def test_a_part_that_the_chip_lacks_is_not_used(triple, lacking, registers, tmp_path):
    def uses_it(target):
        mod = module(relay.nn.softmax(relay.var("x", shape=(3, 40))))
        tvm_ext.build_standalone(mod, tmp_path / "m.a", target)
        code = output_of("arm-none-eabi-objdump", "-d", "--no-show-raw-insn", tmp_path / "m.a")
        return re.search(rf"\t{registers},", code)

    target = f"llvm -mtriple=thumb-none-{triple} -mcpu=cortex-m55"
    assert uses_it(target)
    assert not uses_it(f"{target} -mattr=-{lacking}")


def test_a_float_model(tmp_path):
    build(shared("models/tiny_resnet_f32.tflite"), tmp_path).run_like_litert(tolerance=1e-4)


DIRTY_AND_UNALIGNED = """
#include <string.h>
#include "model.h"
void *model_default_arena(void) {
  static char mine[MODEL_ARENA_BYTES(1) + 1];
  return (char *)memset(mine, 0xA5, sizeof mine) + 1;
}
"""


def test_a_users_arena_takes_the_place_of_the_librarys(tmp_path):
    x = relay.var("x", shape=(4096,))
    mod = module(relay.exp(x) / relay.sum(relay.exp(x) + x))
    used = tvm_ext.build_standalone(mod, tmp_path / "model.a", M4.target)
    (tmp_path / "mine.c").write_text(DIRTY_AND_UNALIGNED)
    values = np.linspace(-1, 1, 4096, dtype="float32")
    (got,) = firmware.run(M4, tmp_path, [values], None, "mine.c").arrays([values])
    np.testing.assert_allclose(got, np.exp(values) / (np.exp(values) + values).sum(), rtol=1e-4)
    assert used.footprint.ram_bytes >= used.arena_bytes
    assert ".arena" not in output_of("arm-none-eabi-size", "-A", tmp_path / "firmware.elf")


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("m.so", M55.target, "Name a .a file"),
        ("m.a", "llvm -mtriple=thumbv7em-none-eabihf", "names no CPU"),
        ("m.a", "llvm -mtriple=thumbv7m-none-eabihf -mcpu=cortex-m3", 'End its triple in "eabi"'),
        ("m.a", "llvm -mcpu=cortex-m55", "needs a triple"),
        ("m.a", "c -mcpu=cortex-m55", "Choose such an llvm target"),
    ],
)
def test_what_cannot_be_firmware_is_refused(name, target, message, tmp_path):
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.build_standalone(module(-relay.var("x", shape=(2,))), tmp_path / name, target)
    assert not list(tmp_path.iterdir())


def test_a_shared_library_is_refused_with_the_way_to_a_static_one():
    with pytest.raises(tvm_ext.Error, match="Add --standalone"):
        find_linker(resolve_target(M55.target), None, Path("model.so"))
