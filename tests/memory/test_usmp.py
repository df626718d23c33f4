import numpy as np
import tvm
from tvm import relay

from tests.support import module
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.support.registration import USMP_ALGORITHM


def test_the_aot_executor_runs_in_a_smaller_pool_than_with_tvms_default(tmp_path):
    # Largest first puts both ends of this chain on the floor, and the middle two above them.
    value = relay.var("x", shape=(16,))
    for length in (1536, 1024, 1024, 1536, 16):
        indices = relay.const(np.arange(length, dtype="int32") * 7)
        value = relay.annotation.stop_fusion(relay.take(value, indices, mode="wrap"))
    mod = module(value)

    def build(**config):
        with tvm.transform.PassContext(3, config={"tir.usmp.enable": True, **config}):
            library = relay.build(mod, "llvm", executor=relay.backend.Executor("aot"))
        (size,) = library.function_metadata["__tvm_main__"].workspace_sizes.values()
        return library, int(size)

    library, size = build(**{"tir.usmp.custom_algorithm": USMP_ALGORITHM})
    assert size == 4 * (1536 + 1024) < build()[1]
    library.export_library(tmp_path / "model.so")
    factory = tvm.runtime.load_module(str(tmp_path / "model.so"))
    executor = tvm.runtime.executor.AotModule(factory["default"](tvm.cpu()))
    executor.run(**(inputs := random_inputs(mod)))
    np.testing.assert_equal([executor.get_output(0).numpy()], evaluate(mod, inputs))
