"""Whether the AutoTVM, auto-scheduler or MetaSchedule records in scope cover some operators."""

from collections.abc import Callable, Iterator

import tvm
from tvm import auto_scheduler, autotvm, meta_schedule, relay, te
from tvm.relay.backend.te_compiler import select_implementation
from tvm.target import Target

from tvm_ext.ir.graph import Graph, Node, TensorType
from tvm_ext.support import stock

Lookup = Callable[[tvm.IRModule, Target], bool]


def tuners_in_scope() -> dict[str, Lookup]:
    """How to ask each tuner whose records TVM would use, in TVM's order of priority."""
    uses_auto_scheduler = auto_scheduler.is_auto_scheduler_enabled()
    tuners: dict[str, Lookup] = {}
    if meta_schedule.Database.current() is not None:
        tuners["MetaSchedule"] = _in_meta_schedule
    if uses_auto_scheduler and _is_users(auto_scheduler.DispatchContext.current):
        tuners["auto-scheduler"] = _in_auto_scheduler
    if not uses_auto_scheduler and _is_users(autotvm.DispatchContext.current):
        tuners["AutoTVM"] = _in_autotvm
    return tuners


def is_graph_tuned() -> bool:
    """The graph tuner's records have no keys. They answer in the order of TVM's own pipeline."""
    contexts = _nested(autotvm.DispatchContext.current)
    return any(isinstance(context, autotvm.task.ApplyGraphBest) for context in contexts)


def _is_users(context: object) -> bool:
    return len(list(_nested(context))) > 1


def _nested(context: object) -> Iterator[object]:
    while context is not None:
        yield context
        context = getattr(context, "_old_ctx", None)


def _in_meta_schedule(group: tvm.IRModule, target: Target) -> bool:
    database, context = meta_schedule.Database.current(), tvm.transform.PassContext.current()
    settings = {"relay.backend.tir_converter": "default", **dict(context.config.items())}
    tasks = meta_schedule.relay_integration.extract_tasks(
        group,
        target,
        params={},
        opt_level=context.opt_level,
        pass_config={**settings, "relay.backend.use_meta_schedule": True},
        disabled_pass=list(context.disabled_pass),
    )
    return any(
        database.query_tuning_record(task.dispatched[0], task.target, task.task_name) is not None
        for task in tasks
    )


def _in_auto_scheduler(group: tvm.IRModule, target: Target) -> bool:
    opt_level = tvm.transform.PassContext.current().opt_level
    with auto_scheduler.dispatcher.FallbackContext():  # extracting fails under any other
        tasks, _ = auto_scheduler.extract_tasks(
            group, {}, target, include_simple_tasks=True, opt_level=opt_level
        )
    records = auto_scheduler.DispatchContext.current
    return any(
        records.query(target, task.workload_key, False, task.compute_dag, task.desc) is not None
        for task in tasks
    )


def _in_autotvm(group: tvm.IRModule, target: Target) -> bool:
    legalize = [relay.qnn.transform.Legalize(), relay.transform.Legalize()]
    with target, stock.safe_context():
        legal = tvm.transform.Sequential([*legalize, relay.transform.InferType()])(group)
        return any(_has_config(call, target) for call in Graph(legal["main"].body).calls())


def _has_config(call: Node, target: Target) -> bool:
    op, types = call.expr.op, [source.type for source in call.inputs]
    if not call.op or op.get_attr("FTVMStrategy") is None:
        return False
    tensors = [te.placeholder(t.shape, t.dtype) for t in types if isinstance(t, TensorType)]
    if len(tensors) < len(types):
        return False
    _, results = select_implementation(op, call.expr.attrs, tensors, call.expr.checked_type, target)
    workload = autotvm.task.get_workload(results)
    return (
        bool(workload) and not autotvm.DispatchContext.current.query(target, workload).is_fallback
    )
