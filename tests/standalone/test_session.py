"""`Session`, on one small library."""

import os
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from tvm import relay

import tvm_ext
from tests.standalone.support import BEST, IMAGE, SCORES, image, network, output_of
from tests.support import module
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.runtime import Session


def same(a, b):
    return list(a) == list(b) and all(np.array_equal(a[name], b[name]) for name in a)


def test_outputs_have_the_models_names_order_and_values(built):
    session = Session(built.library)
    outputs = session.run({IMAGE: image()})

    assert list(outputs) == list(session.outputs) == [SCORES, BEST]
    expected = evaluate(network(), {IMAGE: image()})
    assert_close(expected, list(outputs.values()), rtol=1e-4, atol=1e-5)
    assert session.inputs[IMAGE] == ("float32", (1, 3, 24, 24), (1, 3, 24, 24))


def test_the_bits_do_not_depend_on_the_threads_nor_on_the_inputs_memory(built):
    expected = Session(built.library, threads=1).run({IMAGE: image()})
    for threads in (2, 3, 7, 64):
        assert same(expected, Session(built.library, threads=threads).run({IMAGE: image()}))
    odd = np.frombuffer(b"?" + image().tobytes(), "float32", offset=1).reshape(1, 3, 24, 24)
    for form in (odd, np.asfortranarray(image()), image().astype(">f4"), image().tolist()):
        assert same(expected, Session(built.library).run({IMAGE: form}))


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, r'"image:0" is missing.*float32\[1, 3, 24, 24\]'),
        ({IMAGE: image(), "\x1b": 1}, r'no input "\\x1b"'),
        ([image()], "dict of arrays by name, got list"),
        ({IMAGE: image().astype("float64")}, r'not float64.*astype\("float32"\)'),
        ({IMAGE: image()[0]}, "rank 4"),
        ({IMAGE: image(23)}, r"shape \[1, 3, 24, 24\], not \[1, 3, 23, 23\]"),
        ({IMAGE: [[1], []]}, "takes float32"),
        ({IMAGE: None}, "not object"),
    ],
)
def test_a_wrong_input_is_named(built, inputs, words):
    with pytest.raises(tvm_ext.Error, match=words):
        Session(built.library).run(inputs)


def test_a_wrong_file_or_option_is_named(built, tmp_path):
    cut, foreign = tmp_path / "cut.so", tmp_path / "foreign.so"
    content = built.library.read_bytes()
    cut.write_bytes(content[: len(content) // 2])
    foreign.write_bytes(content[:18] + (243).to_bytes(2, "little") + content[20:])
    for path, options, words in [
        (tmp_path / "none.so", {}, "cannot read it"),
        (built.header, {}, "no standalone library"),
        (sys.executable, {}, "no standalone library"),
        (cut, {}, "cut short"),
        (foreign, {}, "it is for riscv64"),
        (built.library, {"threads": -1}, "threads is -1"),
        (built.library, {"threads": 1.5}, "threads is 1.5"),
        (built.library, {"instruction_set": "z80"}, 'no code for "z80"'),
    ]:
        with pytest.raises(tvm_ext.Error, match=words):
            Session(path, **options)


def test_threads_share_a_session(built):
    session = Session(built.library, threads=2)
    inputs = [{IMAGE: image(seed=seed)} for seed in range(8)] * 20
    expected = list(map(session.run, inputs[:8])) * 20
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, expected, pool.map(session.run, inputs)))


def test_a_run_releases_the_gil(built):
    session, inputs, seen = Session(built.library, threads=1), {IMAGE: image()}, threading.Event()
    started, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=lambda: started.wait() and seen.set())
    other.start()
    sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go
    try:
        started.set()
        assert any(session.run(inputs) and seen.is_set() for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_workers_sleep_when_idle_and_end_with_the_session(built, tmp_path):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def are_asleep(workers):
        return all(psutil.Process(worker).status() == psutil.STATUS_SLEEPING for worker in workers)

    before, path = threads(), shutil.copy(built.library, tmp_path / "own.so")
    with Session(path, threads=3) as session:
        session.run({IMAGE: image()})
        workers = threads() - before
        assert len(workers) == 2
        assert any(time.sleep(0.01) or are_asleep(workers) for _ in range(3000))
    assert any(time.sleep(0.01) or not workers & threads() for _ in range(3000))
    assert str(path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(tvm_ext.Error, match="closed"):
        session.run({IMAGE: image()})


def test_a_recompiled_file_is_loaded_anew_beside_the_old_one(tmp_path):
    sessions, x = [], relay.var("x", shape=(2,), dtype="int8")
    for step in (1, 2):
        tvm_ext.build_standalone(module(x + relay.const(step, "int8")), tmp_path / "m.so")
        sessions.append(Session(tmp_path / "m.so"))

    assert [s.run({"x": [0, 5]})["output_0"].tolist() for s in sessions] == [[1, 6], [2, 7]]
    assert sessions[0].threads == 1, "no kernel is parallel"
    for wrong, words in (([0, 128], "out of its range"), ([0.5, 1], "not float64")):
        with pytest.raises(tvm_ext.Error, match=words):
            sessions[0].run({"x": wrong})


def test_it_needs_only_numpy_and_survives_a_fork(built, tmp_path):
    for package in (np, tvm_ext):
        folder = Path(package.__file__).parent
        (tmp_path / folder.name).symlink_to(folder)
    program = f"""
import os, numpy
from tvm_ext.runtime import Session
session = Session({str(built.library)!r}, threads=3)
run = lambda: session.run({{{IMAGE!r}: numpy.ones((1, 3, 24, 24), "f4")}})[{SCORES!r}].tobytes()
first, child = run(), os.fork()
assert run() == first
os.write(1, b"%d " % len(os.listdir("/proc/self/task")))
session.close()
assert not child or os.waitpid(child, 0)[1] == 0
"""
    alone = {**os.environ, "PYTHONPATH": str(tmp_path), "OPENBLAS_NUM_THREADS": "1"}
    assert output_of(sys.executable, "-S", "-c", program, env=alone, cwd=tmp_path) == "3 3 "
