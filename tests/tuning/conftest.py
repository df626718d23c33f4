import pytest

from tvm_ext.tuning import tasks, workload


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("TVM_NUM_THREADS", "1")


@pytest.fixture
def few_schedules(monkeypatch):
    """Let a search run out of schedules, so that no test depends on the clock."""

    def limit(count):
        def first_options(kernel):
            return dict(list(workload.options_of(kernel).items())[:count])

        monkeypatch.setattr(tasks, "options_of", first_options)

    return limit
