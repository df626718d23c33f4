"""We offload what Vela offloads from the same file, at its cost, for the user's memory system."""

import numpy as np
import pytest
import tvm
from tvm import relay

import tvm_ext
from testbed import vela_parity
from tests.backends.networks import needs_vela
from tests.backends.quantized_models import (
    LAYERS,
    chain,
    random_network,
    rare_operators,
    side_by_side,
)
from tests.frontend.tflite_files import spanning_inputs
from tests.support import calls, run, shared
from tvm_ext import backends
from tvm_ext.backends.ethos_u import review, vela
from tvm_ext.backends.ethos_u.system import System
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.peers import run_litert
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.graph import Graph, constant, with_body
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import typed
from tvm_ext.ir.source_layers import intact_layers
from tvm_ext.runtime import Session

pytestmark = needs_vela
BOARD = """
[System_Config.Board]
core_clock=200e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale={}

[Memory_Mode.Mine]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0
"""


def assert_parity(path, backend):
    theirs = vela_parity.of_vela(path, backend)
    ours, regions = vela_parity.of_ours(tvm_ext.load(path)[0], backend)
    assert regions
    assert not ours.shortfalls(theirs), (ours, theirs)
    return regions


def kept(mod):
    return [layer.operator for layer, _ in intact_layers(mod["main"], Graph(mod["main"].body))]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_every_layer_keeps_its_source_through_import(dtype, tmp_path):
    network = side_by_side(0, dtype, [name for name in LAYERS if "floats" not in name])
    assert len(kept(tvm_ext.load(network.save(tmp_path))[0])) == len(network.graph.operators) > 45


@pytest.mark.parametrize(
    ("seed", "dtype", "backend"),
    [
        (9, "int8", "ethos-u55-128"),
        (7, "uint8", "ethos-u85-512"),
        (2, "int16", "ethos-u65-256"),
        (154, "uint8", "ethos-u55-128"),  # whose SRAM is Vela's only with the latest regions
    ],
)
def test_random_models_are_as_whole_and_as_cheap_as_velas(seed, dtype, backend, tmp_path):
    assert_parity(random_network(seed, dtype, 14).save(tmp_path), backend)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("tiny_ad_int8", "ethos-u65-512"),
        ("tiny_kws_int8", "ethos-u85-128"),
        ("tiny_resnet_int8", "ethos-u55-32 --optimise Size"),
        ("tiny_vww_int8", "ethos-u55-256 --memory-mode Sram_Only"),
        ("tflm_person_detect", "ethos-u85-1024"),
    ],
)
def test_trained_models_are_as_whole_and_as_cheap_as_velas(name, backend):
    assert len(assert_parity(shared(f"models/{name}.tflite"), backend)) == 1


def test_the_rest_of_velas_list_is_one_region_with_the_hosts_values(tmp_path):
    network = rare_operators()
    (region,) = assert_parity(path := network.save(tmp_path), "ethos-u85-256")
    assert len(region.operators) == len(network.graph.operators)
    mod, _ = tvm_ext.load(path)
    inputs = spanning_inputs(mod, np.random.default_rng(0))
    got = run(tvm_ext.build(mod, backends=["ethos-u85-256"]), inputs)
    assert_close(evaluate(mod, inputs), got, rtol=0, atol=0)


def test_an_lstm_is_one_operator_of_a_region():
    (region,) = assert_parity(shared("models/tflm_dtln.tflite"), "ethos-u")
    assert region.operators.count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 2


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("int8", ["HARD_SWISH", "SPLIT", "RESHAPE", "RESHAPE", "TRANSPOSE"]),
        ("uint8", ["LOGISTIC", "SLICE"]),
        ("int16", ["CONCATENATION", "ADD"]),
    ],
)
def test_a_region_has_the_bits_of_its_file_on_the_host_and_in_litert(dtype, names, tmp_path):
    path = chain(1, dtype, ["CONV_2D", *names]).save(tmp_path)
    mod, _ = tvm_ext.load(path)
    with backends.collecting_regions() as regions:
        library = tvm_ext.build(mod, backends=["ethos-u"])
    (region,) = regions
    assert list(region.operators) == kept(mod)
    assert {port.dtype for port in (*region.inputs, *region.outputs)} == {dtype}
    inputs = spanning_inputs(mod, np.random.default_rng(0))
    expected = run_litert(path.read_bytes(), inputs)
    assert_close(expected, run_litert(region.source, inputs), rtol=0, atol=0)
    assert_close(expected, run(library, inputs), rtol=0, atol=0)


def test_a_standalone_library_for_this_machine_computes_its_regions_itself(tmp_path):
    path = chain(0, "int8", ["CONV_2D", "GATHER", "ADD"]).save(tmp_path)
    mod, _ = tvm_ext.load(path)
    with backends.collecting_regions() as regions:
        tvm_ext.build_standalone(mod, tmp_path / "m.so", backends=["ethos-u"])
    inputs = spanning_inputs(mod, np.random.default_rng(0))
    outputs = list(Session(tmp_path / "m.so").run(inputs).values())
    assert_close(run_litert(path.read_bytes(), inputs), outputs, rtol=0, atol=0)
    assert len(regions) == 2


def test_a_layer_that_the_user_has_changed_is_not_taken_from_the_file(tmp_path):
    mod, _ = tvm_ext.load(chain(0, "int8", ["CONV_2D", "TANH"]).save(tmp_path))
    assert kept(tvm.ir.load_json(tvm.ir.save_json(mod))) == ["CONV_2D", "TANH"]
    weight = calls(mod, "qnn.conv2d")[0].inputs[1]
    body = rewrite(
        Graph(mod["main"].body),
        lambda node, _: constant(weight.value // 2) if node.expr.same_as(weight.expr) else None,
    )
    assert kept(typed(tvm.IRModule.from_expr(with_body(mod["main"], body)))) == ["TANH"]


def test_an_operator_that_vela_fails_on_goes_to_the_host_alone(tmp_path, monkeypatch):
    def fussy(content, system, compile_model=vela.compile_model):
        if b"TANH" in content:
            raise vela.Failure(system, 1, "no luck")
        return compile_model(content, system)

    monkeypatch.setattr(review.vela, "compile_model", fussy)
    mod, _ = tvm_ext.load(chain(0, "int8", ["ABS", "TANH"]).save(tmp_path))
    figures, (region,) = vela_parity.of_ours(mod, "ethos-u")
    assert (figures.host_operators, region.operators) == (1, ("ABS",))


def test_without_partition_no_layer_stays_sealed(tmp_path):
    mod, _ = tvm_ext.load(chain(0, "int8", ["ABS"]).save(tmp_path))
    with tvm.transform.PassContext(disabled_pass=["tvm_ext.transform.Partition"]):
        optimized = tvm_ext.optimize(mod, backends=["ethos-u"])
    assert not any(isinstance(call.expr.op, relay.Function) for call in calls(optimized))


def test_the_memory_system_is_the_users(tmp_path):
    mod, _ = tvm_ext.load(shared("models/tiny_kws_int8.tflite"))
    board = tmp_path / "my board.ini"

    def compiled(backend):
        return vela_parity.of_ours(mod, backend)[1][0]

    board.write_text(BOARD.format(0.5))
    fast = compiled(f"ethos-u --config '{board}'")
    board.write_text(BOARD.format(0.01))
    small = compiled(f"ethos-u --config '{board}' --optimise Size")
    assert (fast.system_config, fast.memory_mode, small.optimise) == ("Board", "Mine", "Size")
    assert small.cycles > 2 * fast.cycles
    assert small.sram_bytes < fast.sram_bytes

    flags = "--system-config Ethos_U65_High_End --memory-mode Dedicated_Sram"
    cached = compiled(f"ethos-u65-256 {flags} --arena-cache-size 9000")
    assert 0 < cached.sram_bytes <= cached.arena_cache_size == 9000 < cached.dram_bytes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--memory-mode Big", r"no section \[Memory_Mode.Big\].*one of Sram_Only"),
        ("--system-config X", r"no section \[System_Config.X\].*Ethos_U65_High_End"),
        ("--config absent.ini", "cannot read Vela's configuration .*absent.ini"),
        ("--config board.txt", "only .ini files"),
        ("--arena-cache-size=-1", "no number of bytes"),
        ("--optimise Speed", "invalid choice.*Performance"),
        ("--output-dir x", "unrecognized arguments: --output-dir x. Write it as"),
        ("--config 'a", "Close its quotes"),
    ],
)
def test_a_wrong_option_is_named(flags, message):
    with pytest.raises(tvm_ext.Error, match=message):
        System.parse(f"ethos-u {flags}")
