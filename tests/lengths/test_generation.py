"""Decoders: caches that are fed back or kept, branches, and inputs that do not fit."""

import subprocess
import sys

import numpy as np
import pytest

import tvm_ext
from testbed.shared_files import ROOT
from tests.frontend.onnx_files import floats, write
from tests.lengths import decoder
from tests.lengths.decoder import CACHES, empty_caches, step_inputs
from tests.lengths.support import (
    assert_matches_at_all,
    assert_same,
    compiled,
    on_the_vm,
    peer,
    run_poisoned,
)
from tvm_ext.runtime import Session


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = decoder.decoder(tmp_path_factory.mktemp("decoder"))
    return model, *compiled(model, decoder.BOUNDS)


def conversation(model, batch, lengths):
    """(inputs, the caches before, ONNX Runtime's outputs) of each step."""
    rng, reference, caches, past = np.random.default_rng(batch), peer(model), empty_caches(batch), 0
    for new in lengths:
        inputs = step_inputs(rng, batch, past, new)
        expected = reference(inputs | caches)
        yield inputs, caches, expected
        caches, past = {to: expected[name] for name, to in CACHES.items()}, past + new


@pytest.mark.parametrize(
    ("batch", "lengths"), [(1, [21, 1, 1, 4, 5, 1]), (2, [1, 1, 3, 24, 1, 17])]
)
def test_prompts_and_steps_with_caches_fed_back_or_kept(built, batch, lengths):
    model, library, _ = built
    steps = list(conversation(model, batch, lengths))
    assert_matches_at_all(model, library, [inputs | caches for inputs, caches, _ in steps])
    session = Session(library, 2, state=CACHES)
    for number, (inputs, caches, expected) in [*enumerate(steps)] * 2:
        assert_same(expected, session.run(inputs if number else inputs | caches, with_state=True))


def test_attention_is_fused_no_cache_is_copied_and_the_embedding_is_stored_once(built):
    model, _, report = built
    names = [step["name"] for step in report["kernels"]]
    assert [sum(name.startswith(kind) for name in names) for kind in ("attention", "lookup")] == [
        1,
        1,
    ]
    assert not [name for name in names if name.startswith("copy") or "softmax" in name]
    assert (
        report["memory"]["weight_bytes"] < model.stat().st_size + 2 * decoder.WORDS * decoder.WIDTH
    )


@pytest.mark.parametrize(
    ("past", "new", "changed", "message"),
    [
        (0, 25, {}, r"new up to 24"),
        (49, 1, {}, r"past up to 48"),
        (40, 21, {}, r"must not be negative, and is -1"),
        (3, 2, {"attention_mask": np.ones((1, 4), "int64")}, r'"attention_mask" has the shape'),
        (3, 2, {"position_ids": np.ones((2, 2), "int64")}, r'"position_ids" has the shape'),
    ],
)
def test_inputs_that_do_not_fit_get_an_error_and_write_nothing(built, past, new, changed, message):
    library, cache = built[1], floats(1, decoder.GROUPS, past, decoder.DEPTH)
    inputs = step_inputs(np.random.default_rng(0), 1, past, new) | changed
    inputs |= dict.fromkeys(CACHES.values(), cache)
    with pytest.raises(tvm_ext.Error, match=message):
        Session(library).run(inputs)
    error, outputs = run_poisoned(library, inputs, dict.fromkeys(["logits", *CACHES], (9999,)))
    assert error and all(np.isnan(output).all() for output in outputs.values())


def test_the_example_prints_onnx_runtimes_tokens(built, tmp_path):
    model, library, _ = built
    words = [f"w{number}" for number in range(decoder.WORDS)]
    tokenizers = pytest.importorskip("tokenizers", "1.0")
    vocabulary = tokenizers.models.WordLevel(dict(map(reversed, enumerate(words))), "w0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = [ROOT / "examples/generate.py", library, tmp_path / "tokenizer.json", "w5 w7 w9"]
    printed = subprocess.check_output([sys.executable, *command, "--tokens=6"], text=True)

    tokens, reference = [0, 5, 7, 0, 0], peer(model)  # the chat's markers are unknown words
    for _ in range(6):
        inputs = step_inputs(np.random.default_rng(0), 1, 0, len(tokens)) | empty_caches(1)
        tokens.append(reference(inputs | {"input_ids": [tokens]})["logits"][0, -1].argmax())
    assert printed.split() == [words[token] for token in tokens[5:]]


MERGED = """merged (float[n, 4] x, float[p, 4] past, bool[1] cached) => (y, present) {
    y, present = If(cached) <
        then_branch = again () => (a, b) { b = Concat<axis=0>(past, x)  a = Gather(past, last) },
        else_branch = first () => (c, d) { d = Neg(x)  c = Mul(x, x) }
    >
}"""


def test_only_the_branch_that_a_flag_takes_runs(tmp_path):
    model = write(tmp_path, MERGED, last=[-1])
    feeds = [
        {"x": floats(n, 4), "past": floats(p, 4), "cached": np.array([flag])}
        for n, p, flag in [(3, 0, False), (1, 3, True), (2, 5, False), (4, 1, True)]
    ]
    library, _ = compiled(model, {"n": 4, "p": 9})
    assert_matches_at_all(model, library, feeds)
    with pytest.raises(tvm_ext.Error, match="must not be negative"):
        Session(library).run(feeds[0] | {"cached": [True]})
    machine = on_the_vm(model)
    for inputs in feeds:
        assert_same(peer(model)(inputs), machine(inputs))


def test_a_length_chooses_a_branch(tmp_path):
    text = MERGED.replace(", bool[1] cached", "").replace(
        "y, present = If", "count = Size(past)  cached = Greater(count, zero)  y, present = If"
    )
    model = write(tmp_path, text, last=[-1], zero=0)
    feeds = [{"x": floats(2, 4), "past": floats(p, 4)} for p in (0, 1, 9, 0)]
    assert_matches_at_all(model, compiled(model, {"n": 4, "p": 9})[0], feeds)
