"""What the tests of the back ends share."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.support import unavailable
from tvm_ext import Error, backends
from tvm_ext.support import stock

needs_dnnl = pytest.mark.usefixtures("dnnl")
needs_vela = pytest.mark.usefixtures("vela")
_rng = np.random.default_rng(0)


def require_backend(name):
    try:
        backends.find(name)
    except Error as error:
        unavailable(str(error))


def weight(*shape):
    return relay.const(_rng.uniform(-0.4, 0.4, shape).astype("float32"))


def build(mod):
    with (
        tvm.transform.PassContext(opt_level=3, config=stock.SAFE_CONFIG),
        stock.quiet_and_offline(),
    ):
        return relay.build(mod, "llvm")


def litert(content, inputs):
    """An interpreter that has run LiteRT's reference kernels, and has kept every tensor."""
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except ImportError:
        unavailable("LiteRT is not installed")
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return interpreter
