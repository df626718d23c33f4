"""Compiling a kept call as `relay.build` would, and keeping the user's records from the others."""

import contextlib
from collections.abc import Iterator
from functools import partial

import tvm
from tvm import meta_schedule, relay
from tvm.target import Target

from tvm_ext.codegen.widening import widened
from tvm_ext.ir.extremes import keep_extremes
from tvm_ext.ir.graph import Node
from tvm_ext.ir.kept import Kept, alone
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.passes import rewrite_functions, typed
from tvm_ext.support import stock

_META_SCHEDULE, _AUTO_SCHEDULER = (
    "relay.backend.use_meta_schedule",
    "relay.backend.use_auto_scheduler",
)


def optimized(call: Node, kept: Kept, target: Target) -> relay.Function:
    """The call as fused functions of its inputs that are no constants."""
    steps = [relay.qnn.transform.Legalize(), relay.transform.Legalize()]
    with target, stock.safe_context():
        mod = typed(tvm.transform.Sequential(steps)(alone(call.expr.op, call.inputs)))
    if not kept.is_scheduled:  # TVM's own code will run, so it needs our guards
        mod = rewrite_functions(mod, lambda graph: rewrite(graph, partial(widened, target=target)))
        mod = keep_extremes(mod)
    # A record expects its weights rewritten, even if the database is in scope without its flag.
    config = {_META_SCHEDULE: True} if meta_schedule.Database.current() is not None else {}
    with stock.safe_context(config, allow=stock.LAYOUT_PASSES, disable=["Legalize"]):
        return relay.optimize(mod, target)[0]["main"]


@contextlib.contextmanager
def without_records() -> Iterator[None]:
    """For a kernel whose weights were not rewritten for the record that it may happen to match."""
    config = tvm.transform.PassContext.current().config
    if meta_schedule.Database.current() is None and _AUTO_SCHEDULER not in config:
        yield
        return
    off = {_META_SCHEDULE: False, _AUTO_SCHEDULER: False}
    with meta_schedule.database.MemoryDatabase(), stock.safe_context(off):
        yield
