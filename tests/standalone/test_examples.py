"""The programs in examples/, built and run as their comments say, on a trained model."""

import re
import sys

import numpy as np
import pytest

from testbed.shared_files import ROOT
from tests.standalone.support import keeping_sources, output_of
from tests.support import shared
from tvm_ext.checking.peers import run_peer
from tvm_ext.cli.arguments import parse
from tvm_ext.cli.main import run_command
from tvm_ext.codegen.standalone.system import LINUX
from tvm_ext.codegen.standalone.toolchain import link

EXAMPLES = ROOT / "examples"
NAMES = ("first", "second", "third")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the library, some images, and LiteRT's scores for each."""
    model, folder = shared("models/tiny_resnet_f32.tflite"), tmp_path_factory.mktemp("examples")
    flags = ["-o", str(folder / "model.a"), "--standalone", "--cc", keeping_sources(folder)]
    assert run_command(parse(["compile", str(model), *flags, "--no-check"])) == 0
    link(["gcc"], LINUX, [folder / "model.a"], folder / "model.so")
    for seed, name in enumerate(NAMES):
        blocks = np.random.default_rng(seed).uniform(0, 255, (1, 4, 4, 3)).astype("float32")
        image = blocks.repeat(8, 1).repeat(8, 2)
        image.tofile(folder / f"{name}.bin")
        np.save(folder / name, image)
        np.save(folder / f"{name}_scores", run_peer(model, {"image": image})[1][0])
    return folder


def assert_classified(folder, printed):
    found = sorted(re.findall(r"(\w+)\.\w+: class (\d+), score (\S+)", printed))
    assert [name for name, *_ in found] == list(NAMES)
    for name, label, score in found:
        scores = np.load(folder / f"{name}_scores.npy")
        assert (int(label), float(score)) == (
            scores.argmax(),
            pytest.approx(scores.max(), abs=1e-3),
        )


@pytest.mark.parametrize("sanitizers", ["", "address,undefined", "thread"])
def test_the_c_program(folder, sanitizers):
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    # The runtime's source comes first, so it replaces the archive's object, which has no checks.
    checked = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-D_GNU_SOURCE"]
    flags = [*checked, *folder.glob("*.c")] if sanitizers else strict
    libraries = ("model.a", "-lm", "-lpthread")
    output_of("gcc", *flags, "-I.", EXAMPLES / "classify.c", *libraries, "-o", "run", cwd=folder)

    command = ("setarch", "-R", "./run", *(f"{name}.bin" for name in NAMES))
    assert_classified(folder, output_of(*command, cwd=folder))
    assert "cannot read" in output_of(*command, "missing.bin", cwd=folder, status=1)


def test_the_python_program(folder):
    images = (folder / f"{name}.npy" for name in NAMES)
    program = (sys.executable, EXAMPLES / "classify.py", folder / "model.so")
    assert_classified(folder, output_of(*program, *images))
