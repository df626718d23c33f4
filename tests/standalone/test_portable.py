"""Libraries with code for every x86-64 CPU."""

import platform
from pathlib import Path

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from tests.arm import layers
from tests.kernels.graphs import Maker
from tests.quantized.onnx_layers import Layers
from tests.quantized.test_blocks import GATHER, matmul
from tests.standalone.support import (
    assert_prints_the_scores,
    build_for_contract,
    link_contract,
    link_on_files,
    output_of,
    require,
)
from tests.support import module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.codegen.standalone import portable
from tvm_ext.ir.graph import constant
from tvm_ext.runtime import Session
from tvm_ext.support.target import resolve_target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def outputs_by_instruction_set(built, inputs):
    """Of each that this CPU runs."""
    found = {}
    for name in built.instruction_sets:
        try:
            session = Session(built.library, 2, instruction_set=name)
        except tvm_ext.Error as error:
            assert "this CPU lacks" in str(error)
        else:
            found[name] = list(session.run(inputs).values())
    assert "sse4.2" in found and Session(built.library).instruction_set == next(iter(found))
    return found


def test_float_weights_are_stored_once_and_read_at_every_width(tmp_path):
    make = Maker()
    halves, table = make.rng.normal(size=(2, 69, 64)).astype("float16")
    halves[0, :4] = 6e-8, -3e-5, -0.0, 65504
    halves[1, 0], table = -np.inf, constant(table.astype("float32") / 3)
    rows, ids = make.input(9, 64), relay.var("ids", shape=(5,), dtype="int32")
    wide = relay.nn.relu(make.conv(make.input(1, 16, 8, 8), 16, 40))
    outputs = [
        make.conv(make.input(1, 32, 16, 16), 32, 36, 3, padding=1),  # Winograd's
        make.conv(make.conv(wide, 40, 40, 3, groups=40), 40, 100),
        relay.nn.dense(rows, constant(halves, "float32")),
        relay.nn.dense(rows, table),
        relay.take(table, ids, axis=0),
    ]
    mod = module(relay.Tuple(outputs))
    inputs = random_inputs(mod, given={"ids": np.int32([0, 68, 17, 64, 3])})

    built = tvm_ext.build_standalone(mod, tmp_path / "m.so", portable=True)
    widest = tvm_ext.build_standalone(mod, tmp_path / "one.so", "llvm -mcpu=x86-64-v4")

    assert built.instruction_sets == ("zen5", "zen4", "avx512", "avx2", "sse4.2")
    assert built.weight_bytes < 1.1 * widest.weight_bytes
    expected = evaluate(mod, inputs)
    for outputs in outputs_by_instruction_set(built, inputs).values():
        assert_close(expected, outputs, rtol=1e-4, atol=1e-4)


def test_zen_makes_its_pairs_from_the_weights_that_all_read(tmp_path):
    make = Maker()
    weights = make.rng.normal(size=(200, 256)) * 10 ** make.rng.uniform(-2, 2, (200, 1))
    weights[7] = 0
    x = relay.var("x", shape=(100, 256))
    inputs = {"x": make.rng.normal(size=(100, 256)).astype("float32")}

    mod = module(relay.nn.dense(x, constant(weights, "float32")))
    built = tvm_ext.build_standalone(mod, tmp_path / "m.so", portable=True)

    assert built.weight_bytes < 1.1 * 4 * weights.size
    found = outputs_by_instruction_set(built, inputs)
    for [result] in found.values():
        errors = abs(result - inputs["x"] @ weights.T)
        assert (errors <= 1e-5 * abs(inputs["x"]) @ abs(weights.T)).all()
    for core in found.keys() & {"zen4", "zen5"}:
        assert not np.array_equal(found[core], found["avx512"])


def test_an_older_llvm_leaves_out_the_core_that_it_lacks(tmp_path, monkeypatch):
    known = [cpu for cpu in portable.known_cpus(resolve_target(None)) if cpu != "znver5"]
    monkeypatch.setattr(portable, "known_cpus", lambda _: known)

    built = tvm_ext.build_standalone(module(-Maker().input(2)), tmp_path / "m.so", portable=True)

    assert built.instruction_sets == ("zen4", "avx512", "avx2", "sse4.2")
    if "avx_vnni" in Path("/proc/cpuinfo").read_text():  # Zen 4's tiles would slow a Zen 5
        assert Session(built.library).instruction_set != "zen4"


def test_integers_are_exact_with_every_product(tmp_path):
    make = layers.Layers(0)
    make.keep(
        make.requantize(make.convolve(make.image(1, 32, 3, 5), 76, (1, 3), padding=(0, 1, 0, 1))),
        make.dense(make.image(5, 130, dtype="uint8"), 100),
    )
    built = tvm_ext.build_standalone(make.mod, tmp_path / "m.so", portable=True)

    assert built.instruction_sets[2:] == ("avx512vnni", "avx512", "avxvnni", "avx2", "sse4.2")
    assert built.weight_bytes < 1.5 * (76 * 32 * 3 + 100 * 130)
    for outputs in outputs_by_instruction_set(built, make.inputs).values():
        assert_close(make.expected, outputs, rtol=0, atol=0)


def test_blocks_of_a_few_bits_are_stored_once(tmp_path):
    m = Layers()
    rows, ids = m.input(m.floats(3, 256)), m.input(np.array([0, 74, 33]))
    matmul(m, rows, 256, 75, level=4)
    tied = m.op("Reshape", "w0", np.array([75, 128]))
    m.outputs.append(m.op(GATHER + "<block_size=32>", tied, ids, "w1"))
    matmul(m, rows, 256, 32, bits=8, level=4, zeros="packed")
    path = m.save(tmp_path)

    built = tvm_ext.build_standalone(tvm_ext.load(path)[0], tmp_path / "m.so", portable=True)

    assert built.weight_bytes < 1.1 * path.stat().st_size
    first, *others = outputs_by_instruction_set(built, m.inputs).values()
    for outputs in others:
        assert_close(first, outputs, rtol=1e-4, atol=1e-3)
    # The plain reference does not round the data to bytes, as accuracy level 4 does.
    for expected, found in zip(run_onnx_runtime(path, m.inputs), first, strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    require("qemu-x86_64")
    build_for_contract(folder := tmp_path_factory.mktemp("portable"), portable=True)
    return link_contract(folder, "gcc")


@pytest.mark.parametrize(
    ("cpu", "chosen"),
    [
        ("Nehalem", "sse4.2"),
        ("SandyBridge", "sse4.2"),
        ("Haswell", "avx2"),
        ("Haswell,-fma", "sse4.2"),
        ("Haswell,-xsave", "sse4.2"),  # so the system cannot have turned AVX's registers on
        ("Skylake-Server", "avx2"),  # qemu has none of its AVX-512, whatever the name promises
    ],
)
def test_the_cpus_own_features_choose(built, contract, cpu, chosen):
    command = ("qemu-x86_64", "-cpu", cpu, contract, "--once")
    assert assert_prints_the_scores(built, *command) == chosen


def test_a_cpu_that_is_too_old_gets_an_error(contract):
    said = output_of("qemu-x86_64", "-cpu", "core2duo", contract, "--once", status=1)
    assert "this CPU lacks sse4.2" in said and "--target for this CPU" in said


def test_a_library_for_one_cpu_gives_an_error_on_another(tmp_path):
    require("qemu-x86_64")
    mod = module(Maker().input(2))
    library = tvm_ext.build_standalone(mod, tmp_path / "model.so", "llvm -mcpu=haswell").library
    said = output_of("qemu-x86_64", "-cpu", "SandyBridge", link_on_files("gcc", library), status=1)
    assert "this CPU lacks avx2, which the library's code for haswell needs" in said
    assert "--portable" in said


def test_other_architectures_are_refused(tmp_path):
    target = "llvm -mtriple=armv7a-linux-gnueabihf -mattr=+neon"
    with pytest.raises(tvm_ext.Error, match="for x86-64 and AArch64"):
        tvm_ext.build_standalone(module(Maker().input(2)), tmp_path / "m.a", target, portable=True)
