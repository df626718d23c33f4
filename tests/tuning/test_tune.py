import contextlib
import json
import math
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tvm
from tvm import relay

import tvm_ext
from tests.support import ROOT, calls, module, run
from tests.tuning.networks import CPU, TARGET, convolution, dense, tasks, weights
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.tuning import records, tuner
from tvm_ext.tuning.records import Machine, Trial, Verdict
from tvm_ext.tuning.workload import cpu_name, model_name

HERE = Machine(cpu_name(TARGET), threads=1)


def read(file, kind):
    return [record for _, record in records.read(file, HERE.cpu) if isinstance(record, kind)]


def built(mod, file):
    """The graph names each kernel after its schedule."""
    return tvm_ext.build(mod, records=file).graph_json


def claim_a_win(file, task, schedule, machine=HERE):
    for _ in range(3):
        records.append(file, machine, Trial(task.space.workload, schedule, task.untuned, 1, 9))


def assert_right(mod, file):
    inputs = random_inputs(mod)
    (actual,) = run(tvm_ext.build(mod, records=file), inputs)
    np.testing.assert_allclose(actual, evaluate(mod, inputs)[0], atol=1e-4)


def test_tune_then_build(tmp_path, few_schedules):
    mod, file, reports = convolution(), tmp_path / "records.jsonl", []
    few_schedules(5)
    children = psutil.Process().children()

    summary = tvm_ext.tune(mod, records=file, seconds=90, progress=lambda *r: reports.append(r))

    assert (summary.kernels, summary.failed_trials, summary.threads) == (1, 0, 1)
    assert len(read(file, Trial)) == summary.trials >= 4
    assert summary.tuned_seconds <= summary.untuned_seconds
    assert read(file, Verdict)[-1].block == summary.block
    fractions = [fraction for fraction, _ in reports]
    assert fractions == sorted(fractions) and reports[-1] == (1.0, str(summary))
    assert psutil.Process().children() == children
    assert_right(mod, file)


def test_a_killed_run_keeps_its_trials_and_resumes(tmp_path, few_schedules):
    file = tmp_path / "records.jsonl"
    script = (
        "import sys, tvm_ext; from tests.tuning.networks import dense;"
        "tvm_ext.tune(dense(), records=sys.argv[1], seconds=90,"
        " progress=lambda _, text: print(text, flush=True))"
    )
    command = [sys.executable, "-c", script, str(file)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("3 trials"))
        workers = psutil.Process(process.pid).children()
        process.kill()
    before, text = read(file, Trial), file.read_text()
    few_schedules(8)

    summary = tvm_ext.tune(dense(), records=file, seconds=90)

    assert len(before) >= 3 and file.read_text().startswith(text)
    new = read(file, Trial)[len(before) :]
    lost = [(trial.workload, trial.schedule) for trial in before if trial.ratio > 1]
    assert summary.trials == len(new) > 0
    assert not any((trial.workload, trial.schedule) in lost for trial in new)
    assert workers and not any(map(is_alive, workers))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_final_check_overrules_trials_that_misled(tmp_path, monkeypatch):
    mod, file = dense(rows=120), tmp_path / "records.jsonl"
    (task,) = tasks(mod)
    claim_a_win(file, task, list(task.schedules)[-1])  # one sum at a time: several times slower
    assert built(mod, file) != built(mod, None)
    monkeypatch.setattr(tuner.Trials, "run", lambda *_: iter(()))
    monkeypatch.setattr(tuner, "variants_of", lambda cpu: {(cpu.lanes, 0): cpu})

    summary = tvm_ext.tune(mod, records=file, seconds=60)

    assert summary.improved_kernels == 0 and summary.tuned_seconds == summary.untuned_seconds
    assert built(mod, file) == built(mod, None)


def test_a_budget_too_short_for_trials_warns(tmp_path):
    file = tmp_path / "records.jsonl"
    with pytest.warns(UserWarning, match="leave no time for trials"):
        assert tvm_ext.tune(dense(), records=file, seconds=0.01).trials == 0
    with pytest.warns(UserWarning, match="is empty"):
        tvm_ext.optimize(dense(), records=file)


def test_build_takes_the_recorded_schedule_while_it_is_legal(tmp_path):
    mod, files = convolution(), [tmp_path / name for name in "ab"]
    (task,) = tasks(mod)
    others = (schedule for schedule in task.schedules if schedule != task.untuned)
    claim_a_win(files[0], task, next(s for s in others if dict(s).get("winograd") == 2))
    claim_a_win(files[1], task, (("pixels", 999), ("vectors", 1)))

    assert built(mod, files[0]) != built(mod, None) == built(mod, files[1])
    assert_right(mod, files[0])


@pytest.mark.skipif(CPU.lanes == 4, reason="this CPU has one block size")
def test_the_recorded_block_packs_its_own_model_only(tmp_path):
    mod, other, file = convolution(), convolution(size=9), tmp_path / "records.jsonl"
    records.append(file, HERE, Verdict(model_name(mod), CPU.lanes // 2, {}, 1, 2))

    def block(model):
        (layer,) = calls(tvm_ext.optimize(model, records=file), "nn.contrib_conv2d_NCHWc")
        return layer.tensor.shape[-1]

    assert (block(mod), block(other)) == (CPU.lanes // 2, CPU.lanes)
    assert_right(mod, file)


def test_records_of_another_cpu_are_ignored(tmp_path):
    mod, file = dense(), tmp_path / "records.jsonl"
    (task,) = tasks(mod)
    claim_a_win(file, task, list(task.schedules)[-1], Machine("x86_64 nocona", 1))

    with pytest.warns(UserWarning, match=r"another CPU \(x86_64 nocona\)"):
        assert built(mod, file) == built(mod, None)


def test_the_thread_count_selects_records(tmp_path, monkeypatch):
    mod, file = dense(), tmp_path / "records.jsonl"
    (task,) = tasks(mod)
    graphs = {}
    for threads in (1, 2):
        claim_a_win(file, task, list(task.schedules)[-threads], Machine(HERE.cpu, threads))
    for threads in (1, 2):
        monkeypatch.setenv("TVM_NUM_THREADS", str(threads))
        graphs[threads] = built(mod, file)

    assert graphs[1] != graphs[2]
    monkeypatch.setenv("TVM_NUM_THREADS", "3")
    with pytest.warns(UserWarning, match="TVM_NUM_THREADS is 3, but .* measured with 2"):
        assert built(mod, file) == graphs[2]
    monkeypatch.delenv("TVM_NUM_THREADS")
    assert built(mod, file) == graphs[2]


FOREIGN = "aarch64" if CPU.family == "x86_64" else "x86_64"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "positive number"),
        ({"seconds": math.nan}, "positive number"),
        ({"seconds": "300"}, "positive number"),
        ({"records": None}, "path of a file"),
        ({"records": "missing/records.jsonl"}, "cannot write"),
        ({"records": "."}, "cannot read"),
        ({"target": "c"}, "no kernels to tune"),
        ({"target": f"llvm -mtriple={FOREIGN}-linux-gnu"}, "this machine cannot run"),
    ],
)
def test_bad_options(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tvm_ext.Error, match=message):
        tvm_ext.tune(dense(), **{"records": "records.jsonl", **options})
    assert list(tmp_path.iterdir()) == []


def test_dynamic_shapes_are_refused(tmp_path):
    mod = module(relay.nn.relu(relay.var("x", shape=(tvm.tir.Any(), 4))))
    with pytest.raises(tvm_ext.Error, match="cannot tune this module"):
        tvm_ext.tune(mod, records=tmp_path / "records.jsonl")


def test_another_kind_of_file_is_left_whole(tmp_path):
    file, text = tmp_path / "autotvm.log", json.dumps({"input": ["llvm"], "version": 0.2}) + "\n"
    file.write_text(text)
    with pytest.raises(tvm_ext.Error, match="not a tvm_ext records file"):
        tvm_ext.tune(dense(), records=file)
    assert file.read_text() == text


def test_the_recorded_fusion_decides_which_layers_share_a_kernel(tmp_path):
    x = relay.nn.conv2d(relay.var("x", shape=(1, 16, 8, 8)), weights(16, 16, 1, 1))
    x = relay.nn.conv2d(x, weights(16, 1, 3, 3), padding=1, groups=16, channels=16)
    mod, kinds = module(relay.nn.conv2d(x, weights(16, 16, 1, 1))), []
    for fusion in (-1, 0, 1):
        file = tmp_path / f"{fusion}.jsonl"
        records.append(file, HERE, Verdict(model_name(mod), CPU.lanes, {}, 1, 2, fusion))
        kinds.append(set(re.findall(r"(?:conv2d_)?depthwise(?:_pointwise)?", built(mod, file))))

    assert kinds == [{"depthwise"}, {"conv2d_depthwise"}, {"conv2d_depthwise_pointwise"}]
    assert_right(mod, file)
