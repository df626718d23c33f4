import subprocess

import pytest

from testbed import arm
from tests.support import unavailable


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if not arm.is_installed():
        unavailable(f"needs {arm.NEEDS}")
    return arm.build_driver(tmp_path_factory.mktemp("driver") / "driver")


@pytest.fixture
def emulate(driver, tmp_path):
    def run(library, target, inputs, like):
        arm.write_inputs(tmp_path, inputs)
        qemu = arm.qemu(target.rpartition("=")[2])
        subprocess.check_call([*qemu, driver, library, "1", *inputs], cwd=tmp_path)
        return arm.read_outputs(tmp_path, like)

    return run
