"""The instructions for CPUs that this machine may not be able to run."""

import re

import pytest
from tvm import relay

import tvm_ext
from tests.kernels.graphs import Maker
from tests.kernels.test_convolution import integer_conv
from tests.support import module


def assembly(body, cpu):
    library = tvm_ext.build(module(body), f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}").get_lib()
    return "".join(part.get_source("asm") for part in (library, *library.imported_modules))


@pytest.mark.parametrize(("cpu", "register"), [("haswell", "ymm"), ("skylake-avx512", "zmm")])
def test_float_sums_stay_in_full_width_registers(cpu, register):
    make = Maker()
    text = assembly(relay.nn.dense(make.input(56, 256), make.weight(192, 256)), cpu)
    multiplies = re.findall(r"vfmadd\w+ps\s.*", text)
    assert len(multiplies) >= 12
    assert all(register in line and "%rsp" not in line for line in multiplies)


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("haswell", "vpmaddwd.*ymm"),
        ("cascadelake", "vpdpbusd\\s.*zmm"),
        ("alderlake", "vpdpbusd\\s.*ymm"),
    ],
)
def test_int8_uses_the_widest_exact_instruction(cpu, instruction):
    make = Maker()
    text = assembly(
        integer_conv(make, make.input(1, 32, 8, 8, dtype="int8"), 3, (32, 32, 3, 3)), cpu
    )
    assert re.search(instruction, text)
    assert not re.search("vpmaddubsw|vpdpbusds", text)
