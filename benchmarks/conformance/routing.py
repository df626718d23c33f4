"""The pytest plugin of `relay_tests.py`: it replaces `relay.build`, and logs each outcome."""

import json
import random
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

OUTCOMES = "--outcomes"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OUTCOMES, type=Path, help="the log; tests that are in it do not run again")
    parser.addoption("--stock", action="store_true", help="leave relay.build as it is")
    parser.addoption("--per-function", type=int)
    parser.addoption("--pick", action="append")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Routing(config))


class _Routing:
    def __init__(self, config: pytest.Config) -> None:
        from tvm import relay

        import tvm_ext

        self._options, self._test, self._builds = config.option, "", 0
        self._build = relay.build if config.option.stock else tvm_ext.build
        relay.build = relay.build_module.build = self.build

    def build(self, *arguments: Any, **keywords: Any) -> Any:
        self._builds += 1
        self._log("failed", "the process died")  # until a later line says otherwise
        return self._build(*arguments, **keywords)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        lines = self._options.outcomes.read_text().splitlines()
        done = {json.loads(line)["test"] for line in lines}
        cases: dict[str, list[pytest.Function]] = {}
        for item in items:
            values = item.callspec.params if hasattr(item, "callspec") else {}
            # Other executors and targets never call relay.build here.
            if values.get("executor_kind", "graph") == "graph" and "llvm" in str(
                values.get("target", "llvm")
            ):
                cases.setdefault(_name(item).partition("[")[0], []).append(item)
        most, picked = self._options.per_function, self._options.pick
        sample = {
            item
            for name, group in cases.items()
            for item in random.Random(name).sample(group, min(len(group), most or len(group)))
            if _name(item) not in done and (not picked or _name(item) in picked)
        }
        items[:] = [item for item in items if item in sample]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._test, self._builds = _name(item), 0
        self._log("failed", "the process died")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" or (call.when == "setup" and not report.passed):
            self._log(
                report.outcome,
                " ".join(call.excinfo.exconly().split())[:400] if call.excinfo else "",
            )
        return report

    def _log(self, outcome: str, error: str) -> None:
        line = {"test": self._test, "outcome": outcome, "builds": self._builds, "error": error}
        with self._options.outcomes.open("a") as log:
            print(json.dumps(line), file=log)


def _name(item: pytest.Item) -> str:
    return item.nodeid.partition("::")[2]
