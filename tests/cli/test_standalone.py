"""`compile --standalone`, and the other commands on what it writes."""

from pathlib import Path

import numpy as np
import pytest

from tests.cli import models
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.peers import run_onnx_runtime
from tvm_ext.cli.library import Library
from tvm_ext.runtime import Session


def test_compile_run_and_bench(cli, model):
    compiled = cli("compile", model, "-o", "m.so", "--standalone", "--name", "detector")
    assert "Checked against ONNX Runtime" in compiled.out and "Wrote m.h." in compiled.out
    assert "detector_run(" in Path("m.h").read_text()

    np.savez("in.npz", **models.arrays())
    assert "shifted float32[1, 16, 1, 1]" in cli("run", "m.so", "in.npz", "-o", "out.npz").out
    saved = dict(np.load("out.npz"))
    assert list(saved) == ["shifted", "b"]
    expected = run_onnx_runtime(model, models.arrays())
    assert_close(expected, list(saved.values()), rtol=1e-4, atol=1e-5)
    assert "Latency, median" in cli("bench", "m.so", "--seconds", "0.01").out
    cli("bench", "m.so", "--report", "r.html").fails_with("Give --report the model")


def test_wrong_values_in_an_archive_leave_both_files_as_they_were(cli, monkeypatch):
    models.write_relay(Path("m.rly"))
    for name in ("m.a", "m.h"):
        Path(name).write_text("earlier")
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *given: {n: y + 1 for n, y in run(*given).items()})

    cli("compile", "m.rly", "-o", "m.a", "--standalone").fails_with("Nothing was written")

    assert Path("m.a").read_text() == Path("m.h").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "m.so", "--name", "x"], "--name needs --standalone"),
        (["-o", "m.tar", "--standalone"], "a .so or a .a"),
        (["-o", "m.so", "--standalone", "--name", "2x"], "a letter first"),
        (["-o", "m.so", "--standalone", "--name", "timer"], "Choose another"),
        (["-o", "m.so", "--standalone", "--cc", "no-such-cc"], "a C compiler"),
    ],
)
def test_wrong_flags(cli, model, flags, words):
    cli("compile", model, *flags).fails_with(words)


def test_the_stamp_of_a_library_for_tvms_runtime_names_the_outputs(library):
    stamp = Library.load(library).graph["metadata"]["tvm_ext"]
    assert stamp["outputs"] == ["shifted", "b"]


def test_listed_shapes_are_each_checked(cli):
    model = models.write_onnx(Path("m.onnx"), batch="batch")
    shapes = [word for n in (1, 3, 1) for word in ("--shape", f"{models.IMAGE}={n},3,8,8")]
    fix = ("--fix", f"{models.OFFSET}=0.25")

    cli("compile", model, "-o", "m.so", *shapes).fails_with("two shapes", "--standalone")
    unpaired = ("--shape", f"{models.OFFSET}=1", "--shape", f"{models.OFFSET}=2", "--standalone")
    cli("compile", model, "-o", "m.so", *shapes, *unpaired).fails_with("cannot be paired")
    compiled = cli("compile", model, "-o", "m.so", "--standalone", *shapes, *fix)

    assert "Checked against ONNX Runtime at 2 shapes" in compiled.out
    assert f'Inputs: "{models.IMAGE}" float32[up to 3, 3, 8, 8].' in compiled.out
    cli("bench", "m.so").fails_with("several shapes", "--input")
    np.save("x.npy", np.ones((3, 3, 8, 8), "float32"))
    assert "b float32[3, 16, 6, 6]" in cli("run", "m.so", "x.npy").out


def test_each_instruction_set_that_runs_here_is_checked(cli, monkeypatch):
    models.write_relay(Path("m.rly"))
    cli("compile", "m.rly", "-o", "m.so", "--portable").fails_with("needs --standalone")
    run = Session.run

    def wrong_on_the_oldest(session, inputs):
        is_oldest = session.instruction_set == session.instruction_sets[-1]
        return {name: y + is_oldest for name, y in run(session, inputs).items()}

    command = ("compile", "m.rly", "-o", "m.so", "--standalone", "--portable")
    assert "This CPU runs the code for" in cli(*command).out
    monkeypatch.setattr(Session, "run", wrong_on_the_oldest)
    cli(*command).fails_with("Nothing was written")
