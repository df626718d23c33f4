"""Following the passes of a context, and listening to what the stages publish."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import tvm

from tvm_ext.ir.passes import PREFIX
from tvm_ext.report import structure
from tvm_ext.report.snapshot import Snapshot
from tvm_ext.report.verification import Verifier
from tvm_ext.support import findings

VERSION = 1


@dataclass
class _Running:
    name: str
    start: float
    row: dict[str, Any] | None = None  # None for a pass that only adds to a total
    before: Snapshot | None = None


class Recorder:
    """A row for each Relay pass on the model. Type inference and the rest are only totalled."""

    def __init__(self, *, verify: bool) -> None:
        self._verifier = Verifier() if verify else None
        self._rows: list[dict[str, Any]] = []
        self._totals = {name: {"runs": 0, "seconds": 0.0} for name in ("types", "pieces")}
        self._running: list[_Running] = []
        self._own_seconds = 0.0
        self._lowering = False  # the end of `build`, which runs TVM's passes on pieces of the model
        self._latest: Snapshot | None = None
        self._unfused: Snapshot | None = None  # the last module whose operators can be told apart
        self._findings: dict[str, Any] = {}
        self._transforms: list[dict[str, Any]] = []
        self._contexts: list[contextlib.ExitStack] = []

    def enter(self) -> None:
        self._contexts.append(contextlib.ExitStack())
        if len(self._contexts) == 1:
            self._contexts[0].enter_context(findings.listening(self._hear))

    def exit(self) -> None:
        self._contexts.pop().close()
        if not self._contexts:
            self._running.clear()  # those that raised
            self._lowering = False

    def before(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        called = time.perf_counter()
        running = _Running(str(info.name), called - self._own_seconds)
        if self._deserves_a_row(running.name) and self._is_model(snapshot := self._read(mod)):
            if running.name == PREFIX + "Optimize":
                self._findings, self._transforms, self._lowering = {}, [], False
            self._latest = running.before = snapshot
            running.row = {
                "name": running.name,
                "depth": len(self._running),
                "seconds": None,
                "before": snapshot.counts,
                "after": None,
                "values": None,
            }
            self._rows.append(running.row)
        self._running.append(running)
        self._own_seconds += time.perf_counter() - called

    def after(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        called, name = time.perf_counter(), str(info.name)
        while self._running and self._running[-1].name != name:
            self._running.pop()  # it raised, and its caller went on
        if not self._running:
            return
        running = self._running.pop()
        seconds = called - self._own_seconds - running.start
        if running.row is not None and running.before is not None:
            self._latest = snapshot = self._read(mod)
            running.row.update(seconds=seconds, after=snapshot.counts)
            if not (snapshot.is_fused or snapshot.is_lowered):
                self._unfused = snapshot
            if self._verifier:
                running.row["values"] = self._verifier.judge(name, running.before, snapshot)
            self._lowering = self._lowering or name == PREFIX + "Kernels"
        elif not self._inside_a_total():
            total = self._totals["types" if name == "InferType" else "pieces"]
            total["runs"] += 1
            total["seconds"] += seconds
        self._own_seconds += time.perf_counter() - called

    def summary(self) -> dict[str, Any]:
        graph, transforms = structure.describe(self._unfused, self._transforms)
        return {
            "format": "tvm_ext.report",
            "version": VERSION,
            "passes": self._rows,
            "totals": self._totals,
            "verification": self._verifier and {"first_change": self._verifier.first_change},
            "target": self._findings.get("stamp"),
            "tuning": self._findings.get("tuning"),
            "graph": graph,
            "transforms": transforms,
            "regions": self._findings.get("regions", []),
            "host_operators": self._findings.get("host_operators", []),
            "memory": self._findings.get("memory"),
            "kernels": self._kernels(),
        }

    def _hear(self, topic: str, finding: Any) -> None:
        if topic == "layout":
            self._transforms[:0] = finding["transforms"]
        else:
            self._findings[topic] = finding
            self._lowering = self._lowering and topic != "stamp"  # a build's last word

    def _deserves_a_row(self, name: str) -> bool:
        return not (self._inside_a_total() or name == "InferType" or self._is_lowering(name))

    def _inside_a_total(self) -> bool:
        return bool(self._running) and self._running[-1].row is None

    def _is_lowering(self, name: str) -> bool:
        return name.startswith("tir.") or (self._lowering and not name.startswith(PREFIX))

    def _is_model(self, snapshot: Snapshot) -> bool:
        """Passes run further passes on pieces of the model; those count as their time."""
        outer = self._running[-1].before if self._running else None
        return bool(snapshot.relay_functions) and (
            outer is None or outer.input_names == snapshot.input_names
        )

    def _read(self, mod: tvm.IRModule) -> Snapshot:
        snapshot = Snapshot(mod)
        return self._latest if self._latest and snapshot.same_as(self._latest) else snapshot

    def _kernels(self) -> list[dict[str, Any]]:
        """A library that was built elsewhere has times, but only what its graph says."""
        timed = self._findings.get("kernel_times", [])
        seconds = {entry["node"]: entry["seconds"] for entry in timed}
        if "kernels" not in self._findings:
            return [{"kind": "kernel", "layers": [], **entry} for entry in timed]
        nodes = self._findings.get("nodes", {})
        kernels = [{"node": nodes.get(k["name"]), **k} for k in self._findings["kernels"]]
        return [{**kernel, "seconds": seconds.get(kernel["node"])} for kernel in kernels]
