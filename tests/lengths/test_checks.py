"""`tvm-ext compile --up-to`, and the lengths at which it checks the values."""

import numpy as np
import pytest

import tvm_ext
from tests.frontend.onnx_files import floats, write
from tests.lengths import decoder
from tvm_ext.checking.lengths import inputs_at_several_lengths
from tvm_ext.checking.peers import Peer
from tvm_ext.cli import checking, standalone
from tvm_ext.cli.arguments import parse
from tvm_ext.cli.commands import compile as compile_command
from tvm_ext.cli.terminal import Terminal

BRANCHES = """merged (float[n, 2] x, float[p, 2] past, bool[1] cached) => (y) {
    y = If(cached) <
        then_branch = again () => (a) { a = Concat<axis=0>(past, x) },
        else_branch = first () => (b) { b = Neg(x) }
    >
}"""


def lengths_checked(folder, given):
    mod, _ = tvm_ext.load(decoder.decoder(folder), up_to=decoder.BOUNDS)
    feeds = list(inputs_at_several_lengths(mod, given))
    return feeds, [(*x["input_ids"].shape, x["past_key_values.key"].shape[2]) for x in feeds]


def test_the_smallest_and_each_bound_are_among_the_lengths(tmp_path):
    """The table of positions has 60 rows, so the last two bounds are not reached at once."""
    _, lengths = lengths_checked(tmp_path, {})
    assert lengths == [(2, 5, 34), (1, 1, 0), (1, 1, 1), (2, 12, 48), (2, 24, 36)]


def test_tokens_are_not_emptied_to_reach_the_bound_of_a_cache(tmp_path):
    mod, _ = tvm_ext.load(decoder.decoder(tmp_path), up_to={"batch": 1, "new": 60, "past": 60})
    counts = [inputs["input_ids"].size for inputs in inputs_at_several_lengths(mod, {})]
    assert counts[-2:] == [1, 59]


def test_given_arrays_come_first_and_lend_their_values_to_other_lengths(tmp_path):
    given = {"input_ids": np.array([[7, 8, 9]]), "attention_mask": np.ones((1, 10), "int64")}
    feeds, lengths = lengths_checked(tmp_path, given)
    assert lengths[0] == (1, 3, 7)
    assert feeds[-1]["input_ids"].tolist() == [[7, 8, 9] * 8] * 2


def compile_branches(folder, *flags):
    model, library = write(folder, BRANCHES), folder / "m.so"
    command = ["compile", model, "-o", library, "--standalone", "--up-to=n=40", "--up-to=p=9"]
    compile_command.run(parse([*map(str, command), *flags]), Terminal())


def test_each_branch_is_checked(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(checking, "_LARGE_BYTES", 100)  # some outputs then wait in a file
    compile_branches(tmp_path)
    assert "Checked against ONNX Runtime at 7 shapes: equal values." in capsys.readouterr().out


def test_a_fault_at_the_bound_alone_is_found(tmp_path, monkeypatch):
    def faulty(*arguments, run=standalone._run_once):
        return [y + (len(y) == 49) for y in run(*arguments)]

    monkeypatch.setattr(standalone, "_run_once", faulty)
    with pytest.raises(tvm_ext.Error, match="output 0 differs in 98 of 98 values"):
        compile_branches(tmp_path)
    assert not (tmp_path / "m.so").exists()


def test_without_the_models_runtime_tvm_is_the_reference(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(Peer, "run")
    compile_branches(tmp_path)
    assert "Checked against unoptimised TVM at 7 shapes: equal values." in capsys.readouterr().out


def test_arrays_past_a_bound_are_refused_before_compiling(tmp_path):
    np.save(tmp_path / "x.npy", floats(41, 2))
    with pytest.raises(tvm_ext.Error, match="pass a bound"):
        compile_branches(tmp_path, f"--input=x={tmp_path / 'x.npy'}")
