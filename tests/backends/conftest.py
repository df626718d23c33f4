import pytest

from tests.backends.networks import require_backend


@pytest.fixture
def dnnl():
    require_backend("dnnl")


@pytest.fixture
def vela():
    require_backend("ethos-u")
