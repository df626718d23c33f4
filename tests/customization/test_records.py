"""A record in scope, made with TVM's own tools, sends its operators to TVM and is used there."""

import pytest
import tvm
from tvm import auto_scheduler, autotvm, meta_schedule, relay, tir

import tvm_ext
from tests.customization.building import like_stock, network, weight, yours
from tests.support import module, run
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate

TARGET = tvm.target.Target("llvm -num-cores=1")


def loop_counter(extent, found):
    """A TIR pass that notes each loop of an extent which only the record's schedule has."""

    def note(node):
        if isinstance(node, tir.For) and getattr(node.extent, "value", None) == extent:
            found.append(node)

    def visit(function, *_):
        tir.stmt_functor.post_order_visit(function.body, note)
        return function

    return {"tir.add_lower_pass": [(0, tir.transform.prim_func_pass(visit, opt_level=0))]}


def same_code_as_stock(mod, config, marks):
    """Both builds make the record's loops, and ours says why it left them to TVM."""
    found = []
    reasons = like_stock(mod, TARGET, config=config | loop_counter(marks, found))[1]
    assert len(found) >= 2
    assert None in reasons
    (reason,) = yours(reasons)
    return reason


def meta_schedule_database(mod, task_name, block, *, rewrites_layout):
    tasks = meta_schedule.relay_integration.extract_tasks(mod, TARGET, {})
    (task,) = [task for task in tasks if task_name in task.task_name]
    workload = meta_schedule.tune_context._normalize_mod(task.dispatched[0])
    schedule, database = tir.Schedule(workload), meta_schedule.database.MemoryDatabase()
    *_, depth = loops = schedule.get_loops(schedule.get_block(block))
    schedule.reorder(depth, schedule.split(loops[1], [None, 7])[1])
    schedule.enter_postproc()
    assert not rewrites_layout or meta_schedule.postproc.RewriteLayout().apply(schedule)
    stored = database.commit_workload(workload)
    database.commit_tuning_record(
        meta_schedule.database.TuningRecord(schedule.trace, stored, [1.0], TARGET)
    )
    return database


def two_layers():
    y = relay.nn.dense(relay.var("x", shape=(4, 16)), weight(28, 16))
    y = relay.nn.relu(relay.nn.bias_add(y, weight(28, seed=1)))
    return module(relay.nn.dense(y, weight(16, 28, seed=2)))


def test_meta_schedule_with_rewritten_weights():
    mod = two_layers()
    with meta_schedule_database(mod, "relu", "T_matmul_NT", rewrites_layout=True):
        reason = same_code_as_stock(mod, {"relay.backend.use_meta_schedule": True}, 7)
    assert reason == "nn.dense, nn.bias_add, nn.relu: your MetaSchedule record"


def test_meta_schedule_for_a_convolution_with_its_batch_norm_folded():
    mod = network()
    with meta_schedule_database(mod, "conv2d", "conv2d_NCHWc", rewrites_layout=False):
        reason = same_code_as_stock(mod, {"relay.backend.use_meta_schedule": True}, 7)
    assert reason.startswith("nn.conv2d")


def test_auto_scheduler_with_rewritten_weights():
    layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO", "kernel_size": 3, "channels": 14}
    y = relay.nn.conv2d(relay.var("x", shape=(1, 6, 6, 4)), weight(3, 3, 4, 14), **layouts)
    y = relay.nn.relu(relay.nn.bias_add(y, weight(14, seed=1), axis=3))
    mod = module(relay.nn.softmax(relay.reshape(y, (4, 56))))
    (task,) = [
        task for task in auto_scheduler.extract_tasks(mod, {}, TARGET)[0] if "relu" in task.desc
    ]
    settings = {"sample_init_min_population": 4, "evolutionary_search_population": 32}
    policy = auto_scheduler.SketchPolicy(task, params=settings, seed=0, verbose=0)
    bounded = map(task.compute_dag.infer_bound_from_state, policy.sample_initial_population())
    state = next(state for state in bounded if "(0,7)" in str(state))
    record = (
        auto_scheduler.MeasureInput(task, state),
        auto_scheduler.MeasureResult([1e-3], 0, "", 1, 0),
    )
    with auto_scheduler.ApplyHistoryBest([record]):
        reason = same_code_as_stock(mod, {"relay.backend.use_auto_scheduler": True}, 7)
    assert reason.endswith("nn.relu: your auto-scheduler record")


def autotvm_record(mod, name):
    (task,) = [t for t in autotvm.task.extract_from_program(mod, {}, TARGET) if name in t.name]
    space = task.config_space
    config = next(c for c in map(space.get, range(len(space))) if c["tile_oc"].size[-1] == 7)
    return autotvm.MeasureInput(TARGET, task, config), autotvm.MeasureResult((1e-3,), 0, 1, 0)


def convolution_then_dense():
    y = relay.var("x", shape=(1, 4, 6, 6))
    y = relay.nn.relu(relay.nn.conv2d(y, weight(14, 4, 3, 3), kernel_size=3, channels=14))
    return module(relay.nn.softmax(relay.reshape(y, (4, 56))))


def test_autotvm():
    mod = convolution_then_dense()
    with autotvm.apply_history_best([autotvm_record(mod, "conv2d")]):
        assert same_code_as_stock(mod, {}, 7) == "nn.conv2d, nn.relu: your AutoTVM record"


def test_the_graph_tuners_records_keep_their_order():
    mod = convolution_then_dense()
    record, report = autotvm_record(mod, "conv2d"), tvm_ext.Report()
    with autotvm.apply_graph_best([record]), tvm.transform.PassContext(3, instruments=[report]):
        library = tvm_ext.build(mod, TARGET)
    assert "NCHW7c" in library.graph_json
    assert "AutoTVM's graph tuner" in report.to_dict()["kernels"][0]["reason"]
    inputs = random_inputs(mod)
    assert_close(evaluate(mod, inputs), run(library, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("flag", [True, False])
def test_records_of_another_model_change_nothing(flag):
    with meta_schedule_database(two_layers(), "relu", "T_matmul_NT", rewrites_layout=True):
        config = {"relay.backend.use_meta_schedule": flag}
        assert like_stock(convolution_then_dense(), TARGET, config=config)[1] == {None}
