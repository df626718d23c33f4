import contextlib
import time

import psutil
import pytest

from tests.tuning.networks import TARGET, convolution, dense, faulty_task, outcomes, tasks
from tvm_ext.tuning.records import Trial
from tvm_ext.tuning.trials import Trials
from tvm_ext.tuning.worker import Worker


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker()) as worker:
        yield worker


def run(worker, task, seconds=300):
    return list(Trials([task], str(TARGET), None).run([worker], time.monotonic() + seconds))


def test_a_crash_or_a_hang_costs_one_trial(worker):
    task = faulty_task("crashes", "hangs", "slow")

    found = outcomes(task, run(worker, task))

    assert found["crashes"] == ["it crashed (Aborted)"]
    assert found["hangs"] == ["it hung"]
    assert len(found["slow"]) == 1 and found["slow"][0] > 5
    assert task.winner is None


def test_a_failed_compilation_is_pinned_on_its_candidate(worker):
    task = faulty_task("compiler raises", "slow", "compiler aborts")

    found = outcomes(task, run(worker, task))

    assert found["compiler raises"] == ["no such tile"]
    assert found["compiler aborts"] == ["it crashed (Aborted)"]
    assert found["slow"][0] > 5


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_wrong_values_fail_the_trial(worker, dtype):
    task = faulty_task("slow", "writes nothing", "one wrong value", dtype=dtype)

    found = outcomes(task, run(worker, task))

    wrong = ["its values differ from the untuned schedule's"]
    assert found["writes nothing"] == found["one wrong value"] == wrong
    assert found["slow"][0] > 5


def test_costly_kernels_get_most_trials_and_no_port_is_opened(worker):
    (large,), (small,) = tasks(dense(rows=600)), tasks(dense(rows=6))
    trials = Trials([small, large], str(TARGET), None).run([worker], time.monotonic() + 300)

    for _ in trials:
        if len(large.space.results.ratios) == 12:
            break

    assert len(small.space.results.ratios) <= 4
    assert psutil.Process(worker.process.pid).net_connections("all") == []
    worker.close()


def test_the_deadline_ends_a_batch_and_blames_nobody(worker):
    assert run(worker, faulty_task("compiler is slow"), seconds=1) == []
    assert worker.process is None


def test_failed_and_timed_schedules_are_not_tried_again():
    (task,) = tasks(convolution())
    untuned, failed, timed, stale, *rest = task.schedules
    workload = task.space.workload

    task.learn([
        Trial(workload, failed, untuned, error="it hung"),
        Trial(workload, timed, untuned, 2.0, 1.0),
        Trial(workload, stale, timed, 0.5, 1.0),
    ])  # fmt: skip

    assert task.space.untried() == [stale, *rest]
