import pytest

from testbed import firmware
from tests.backends.conftest import vela  # noqa: F401
from tests.standalone.support import require


@pytest.fixture(autouse=True, scope="session")
def _toolchain():
    require(*firmware.PROGRAMS)
