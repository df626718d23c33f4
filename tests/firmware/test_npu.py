"""Libraries that call Arm's driver, run under qemu with a double of it."""

import dataclasses

import pytest
import tvm
from tvm import relay

import tvm_ext
from testbed import firmware
from testbed.firmware import M55, Npu
from tests.backends.networks import needs_vela
from tests.backends.quantized_models import Network, chain, random_network, side_by_side
from tests.firmware.support import build
from tests.support import shared
from tvm_ext import backends
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_litert

pytestmark = needs_vela
DRIVER = {"ethosu_reserve_driver", "ethosu_invoke_v3", "ethosu_release_driver"}
DEDICATED = "ethos-u65-256 --system-config Ethos_U65_High_End --memory-mode Dedicated_Sram"


def two_regions(folder):
    """With an operator of the host between them, and a tensor that outlives the first."""
    network = Network(0, "int8")
    for name in ("CONV_2D", "GATHER", "ADD"):
        network.add(name)
    network.last = network.earlier[0]
    network.add("SIN of floats")
    return network.finished().save(folder)


def run_in_its_sections(built):
    built.run_like_litert(npu := Npu(built.regions))
    assert sorted(call.region for call in npu.calls) == sorted([*range(len(built.regions))] * 2)
    sections = built.sections()
    for call in npu.calls:
        (weights, _), *memories = call.bases
        assert call.stream in sections[".weights"]
        assert weights in sections[".weights"]
        for address, size_bytes in memories:
            assert sections[".arena"].start <= address <= sections[".arena"].stop - size_bytes
    return npu


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return build(two_regions(folder), folder, backend="ethos-u55-128")


def test_regions_and_host_operators_share_one_arena(mixed):
    assert len(run_in_its_sections(mixed).calls) == 4
    assert (
        DRIVER
        <= mixed.needed_symbols()
        <= DRIVER | {"memcpy", "memmove", "memset", "sinf", "roundf"}
    )


@pytest.mark.parametrize("name", ["tiny_kws_int8", "tflm_dtln"])
def test_a_trained_model_needs_little_more_ram_than_vela_says(name, tmp_path):
    built = build(shared(f"models/{name}.tflite"), tmp_path, backend="ethos-u55-128")
    run_in_its_sections(built)
    (region,) = built.regions
    assert 0 < built.standalone.footprint.ram_bytes - region.sram_bytes < 1024


@pytest.mark.parametrize(
    ("seed", "dtype", "backend"), [(3, "int16", DEDICATED), (5, "uint8", "ethos-u85-256")]
)
def test_random_models(seed, dtype, backend, tmp_path):
    built = build(random_network(seed, dtype, 12).save(tmp_path), tmp_path, backend=backend)
    npu = run_in_its_sections(built)
    assert npu.calls
    if backend == DEDICATED:
        assert any(call.bases[2][1] and call.bases[2][0] != call.bases[1][0] for call in npu.calls)


def test_a_result_and_its_reshape_are_one_output_of_the_npu(tmp_path):
    network = side_by_side(0, "int8", ["RESHAPE", "SQUEEZE", "SIN of floats"])
    network.last = network.earlier[2]
    network.add("GATHER")
    built = build(network.finished().save(tmp_path), tmp_path, backend="ethos-u")
    run_in_its_sections(built)
    assert [port.index for port in built.regions[0].outputs] == [0, 0, 0]


def test_a_region_with_more_tensors_than_the_npu_has_bases(tmp_path):
    network = Network(0, "int8")
    for _ in range(4):
        other = network.input((1, 8, 8, 4), "int8", network.grid())
        network.last = network.rescaling("ADD", network.last, other, options="Add")
    built = build(network.save(tmp_path), tmp_path, backend="ethos-u")
    assert [len(call.bases) for call in run_in_its_sections(built).calls] == [8, 8]


@pytest.mark.parametrize("statuses", [(-1,), (0, -2), (1,)])
def test_a_failure_of_the_driver_ends_the_run_and_the_next_one_works(mixed, statuses):
    (error,) = mixed.run_like_litert(npu := Npu(mixed.regions, statuses)).errors
    assert f"driver failed with status {-abs(statuses[-1])}" in error
    assert len(npu.calls) == len(statuses) + 2


def test_a_driver_for_several_kinds_of_npu_hands_out_no_handle(mixed):
    assert not mixed.run_like_litert(Npu(mixed.regions), "-DETHOSU_MULTI_VARIANT").errors


def test_the_double_refuses_another_stream(mixed):
    first, second = mixed.regions
    spoiled = dataclasses.replace(second, compiled=second.compiled.replace(b"COP1", b"COP2"))
    with pytest.raises(AssertionError, match="no file of Vela's has this stream"):
        mixed.run_like_litert(Npu([first, spoiled]))


AOT_HEADER = """
struct tvmgen_default_inputs { void *t0; };
struct tvmgen_default_outputs { void *output; };
int32_t tvmgen_default_run(struct tvmgen_default_inputs *, struct tvmgen_default_outputs *);
"""
AOT_MAIN = """
#include <stdint.h>
#include <stdio.h>
#include "tvmgen_default.h"
int main(void) {
  static char input[256], output[32];
  fread(input, 1, sizeof input, fopen("input.bin", "rb"));
  int status = tvmgen_default_run(&(struct tvmgen_default_inputs){input},
                                  &(struct tvmgen_default_outputs){output});
  fwrite(output, 1, sizeof output, fopen("output.bin", "wb"));
  return status;
}
"""


def test_the_aot_executors_c_calls_the_driver(tmp_path):
    path = chain(0, "int8", ["CONV_2D", "GATHER", "ADD"]).save(tmp_path)
    mod, _ = tvm_ext.load(path)
    with (
        backends.collecting_regions() as regions,
        tvm.transform.PassContext(opt_level=3, config={"tir.disable_vectorize": True}),
    ):
        library = tvm_ext.build(
            mod,
            "c -mcpu=cortex-m55",
            executor=relay.backend.Executor("aot", {"interface-api": "c", "unpacked-api": True}),
            runtime=relay.backend.Runtime("crt"),
            backends=["ethos-u"],
        )
    parts = library.lib._collect_dso_modules()
    assert {part.type_key for part in parts} == {"c"}
    (tmp_path / "tvmgen_default.h").write_text(AOT_HEADER)
    texts = [part.get_source() for part in parts]
    sources = [tmp_path / f"{number}.c" for number in range(len(texts) + 1)]
    for source, text in zip(sources, [AOT_MAIN, *texts], strict=True):
        source.write_text(text)
    includes = [f"-I{folder}" for folder in tvm._ffi.libinfo.find_include_path()]
    firmware.link(M55, tmp_path, *includes, *sources, firmware.DRIVER_DOUBLE)
    (array,) = (inputs := random_inputs(mod)).values()
    array.tofile(tmp_path / "input.bin")
    firmware.emulate(M55, tmp_path, npu := Npu(regions))
    assert [call.region for call in npu.calls] == [0, 1]
    assert (tmp_path / "output.bin").read_bytes() == run_litert(path.read_bytes(), inputs)[
        0
    ].tobytes()
