"""Programs and libraries of the interface's first version, with those of today.

version_1/ holds what `build_standalone(doubling(), "model.so", "llvm")` wrote on x86-64 with
glibc 2.36. Never write it again: a new version gets a folder of its own.
"""

import platform
import shutil

import numpy as np
import pytest
from tvm import relay

import tvm_ext
from testbed import arm
from tests.standalone.support import HERE, link_on_files, named, output_of
from tests.support import module
from tvm_ext.runtime import Session, interface

STORED = HERE / "version_1"
X = np.int32([[1, -2], [30, 4], [5, 600]])
needs_its_machine = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is for x86-64")


def doubling():
    def with_rows(rows):
        x = relay.var("x", shape=(rows, 2), dtype="int32")
        return named(module(relay.Tuple([x + x, relay.sum(x, axis=0)])), "twice", "sums")

    return [with_rows(1), with_rows(3)]


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("today")
    tvm_ext.build_standalone(doubling(), folder / "model.so")
    return folder


@pytest.mark.parametrize("old", ["model.h", pytest.param("model.so", marks=needs_its_machine)])
def test_an_old_header_or_library_works_with_the_other_of_today(today, tmp_path, old):
    for name in ("model.h", "model.so"):
        shutil.copy((STORED if name == old else today) / name, tmp_path)
    arm.write_inputs(tmp_path, {"x": X})

    output_of(link_on_files("gcc", tmp_path / "model.so"), cwd=tmp_path)

    twice, sums = arm.read_outputs(tmp_path, [X, X[0]])
    assert (twice.tolist(), sums.tolist()) == ((2 * X).tolist(), [36, 602])


def test_the_types_are_those_of_the_version(today):
    def types(folder):
        text = (folder / "model.h").read_text()
        shared = text[text.index("#ifndef TVM_EXT_INTERFACE") : text.index("#elif")] + "#endif"
        return output_of("gcc", "-E", "-P", "-dD", "-x", "c", "-", input=shared).split()

    assert types(today) == types(STORED), "models of one version must link into one program"


@needs_its_machine
def test_a_session_runs_an_old_library():
    session = Session(STORED / "model.so", state={"twice": "x"})

    assert session.inputs == {"x": ("int32", (None, 2), (3, 2))}
    assert session.run({"x": X})["sums"].tolist() == [36, 602]
    assert session.run({})["sums"].tolist() == [72, 1204]


def test_a_library_of_a_later_version_is_refused(today, monkeypatch):
    monkeypatch.setattr(interface, "VERSION", interface.VERSION - 1)
    with pytest.raises(tvm_ext.Error, match="a newer tvm_ext built this library"):
        Session(today / "model.so")
