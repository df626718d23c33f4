"""What the tests of the back ends share."""

import numpy as np
import pytest
import tvm
from tvm import relay

from tests.support import unavailable
from tvm_ext import Error, backends
from tvm_ext.base import stock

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


def build(mod, level=3):
    with (
        tvm.transform.PassContext(opt_level=level, config=stock.SAFE_CONFIG),
        stock.quiet_and_offline(),
    ):
        return relay.build(mod, "llvm")
