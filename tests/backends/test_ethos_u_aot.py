"""Regions under TVM's AOT executor. tests/firmware runs those for a Cortex-M."""

import pytest
import tvm
from tvm import relay
from tvm.runtime.executor import AotModule

import tvm_ext
from tests.backends.networks import needs_vela
from tests.backends.quantized_models import chain
from tests.support import run
from tvm_ext import backends
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.peers import run_litert

pytestmark = needs_vela


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two regions, with an operator of the host between them."""
    network = chain(0, "int8", ["CONV_2D", "GATHER", "ADD"])
    return network.save(tmp_path_factory.mktemp("aot"))


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_the_aot_executor_gives_literts_values(model, target, tmp_path):
    mod, _ = tvm_ext.load(model)
    with tvm.transform.PassContext(opt_level=3, config={"tir.disable_vectorize": True}):
        executor = relay.backend.Executor("aot")
        library = tvm_ext.build(mod, target, backends=["ethos-u"], executor=executor)
    library.export_library(tmp_path / "m.so", cc="gcc")  # TVM's C does not declare a region
    runner = AotModule(tvm.runtime.load_module(str(tmp_path / "m.so"))["default"](tvm.cpu()))
    runner.run(**(inputs := random_inputs(mod)))
    expected = run_litert(model.read_bytes(), inputs)
    assert_close(expected, [runner.get_output(0).numpy()], rtol=0, atol=0)


def test_a_regions_function_checks_its_tensors(model):
    mod, _ = tvm_ext.load(model)
    with backends.collecting_regions() as regions:
        library = tvm_ext.build(mod, backends=["ethos-u"])
    run(library, random_inputs(mod))
    function = library.lib.get_function(regions[0].symbol, query_imports=True)
    output = tvm.nd.empty(regions[0].outputs[0].shape, "int8")
    for shape, dtype in (((1, 8, 8, 3), "int8"), ((1, 8, 8, 4), "int16"), ((256,), "int8")):
        with pytest.raises(tvm.TVMError, match=r"argument 0 of \w+ must be int8\[1, 8, 8, 4\]"):
            function(tvm.nd.empty(shape, dtype), output)


def test_a_module_partitioned_for_this_machine_gets_the_code_of_the_builds_target(model):
    mod = tvm_ext.transform.Partition("ethos-u")(tvm_ext.load(model)[0])
    executor = relay.backend.Executor("aot")
    library = tvm_ext.build(mod, "llvm -mtriple=aarch64-linux-gnu", executor=executor)
    parts = [part for part in library.lib._collect_dso_modules() if part.type_key == "llvm"]
    assert len(parts) > 2
    assert all('target triple = "aarch64' in part.get_source() for part in parts)
