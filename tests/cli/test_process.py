"""What only a real process shows: native logs, signals and a broken installation."""

import os
import resource
import signal
import subprocess
import sys

import pytest

from tests.cli import models
from tests.support import ROOT, shared


def start(*arguments, path=(), **options):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, (*path, ROOT)))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes, **options
    )


def finish(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


def test_a_tflite_model_compiles_without_log_noise_for_the_stock_runtime(tmp_path):
    model, library = shared("models/tiny_ad_int8.tflite"), tmp_path / "m.so"

    status, out, err = finish(start("-m", "tvm_ext", "compile", model, "-o", library))

    assert (status, err, len(out.splitlines())) == (0, "", 3)
    script = f"import tvm; tvm.runtime.load_module('{library}')['default'](tvm.cpu())['run']()"
    assert finish(start("-c", script))[0] == 0


def test_threads_are_set_before_the_pool_starts(library):
    bench = start("-m", "tvm_ext", "bench", library, "--threads", "2", "--seconds", "0.01")
    assert "On 2 threads." in finish(bench)[1]


def test_a_tvm_without_relay_gets_one_line(tmp_path):
    (tmp_path / "tvm").mkdir()
    (tmp_path / "tvm" / "__init__.py").write_text('__version__ = "0.25"')

    status, _, err = finish(start("-m", "tvm_ext", "demo", path=[tmp_path]))

    assert (status, err.count("\n")) == (1, 1)
    assert "has no Relay" in err and "pip install" in err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_earlier_report(tmp_path, number):
    (report := tmp_path / "r.html").write_text("earlier")
    demo = start("-m", "tvm_ext", "demo", "--report", report, start_new_session=True)
    assert "EfficientNet" in demo.stdout.readline()

    os.killpg(demo.pid, number)

    status, _, err = finish(demo)
    assert (status, err) == (130, "tvm-ext: interrupted. Earlier files are whole.\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_native_crash_gets_one_line_with_its_last_words():
    script = """
import os, sys
from tvm_ext.cli.supervisor import supervised
def crash():
    os.write(2, b"noise\\nLLVM ERROR: Cannot select\\n")
    os.abort()
sys.exit(supervised(crash, show_logs=False))
"""
    status, _, err = finish(start("-c", script))
    assert (status, err.count("\n")) == (1, 1)
    assert "Cannot select" in err and "noise" not in err


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 1), ("return 0", 0)])
def test_only_a_command_that_returns_succeeds_however_much_it_logs(ending, status):
    script = f"""
import os, sys
from tvm_ext.cli.supervisor import supervised
def command():
    os.write(2, b"noise\\n" * 100_000 + b"last words\\n")
    {ending}
sys.exit(supervised(command, show_logs=False))
"""
    found, _, err = finish(start("-c", script))
    assert (found, err.count("\n"), err.count("last words")) == (status, status, status)


def test_a_full_temporary_folder_gets_one_line(tmp_path):
    def leave_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    models.write_relay(model := tmp_path / "m.rly")
    words = "-B", "-m", "tvm_ext", "compile", model, "-o", tmp_path / "m.so"

    status, _, err = finish(start(*words, preexec_fn=leave_little_room))

    assert (status, err.count("\n")) == (1, 1)
    assert "room" in err and "TMPDIR" in err
    assert list(tmp_path.glob("*.so*")) == []
