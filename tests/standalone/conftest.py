import pytest

import tvm_ext
from tests.standalone.support import network


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return tvm_ext.build_standalone(network(), tmp_path_factory.mktemp("built") / "libnet.so")
