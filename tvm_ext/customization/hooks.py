"""Whether an operator's hooks and strategy are TVM's own, or the user's.

A registered function has no identity, and there are many ways to replace one: a higher level, or
a generic function's entry for a target key. So the hook is called and stopped as soon as
Python enters the code that it dispatches to. None of that code runs.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import tvm
from tvm import relay
from tvm.target import Target

from tvm_ext.support import stock

ALTER_LAYOUT, STRATEGY = "FTVMAlterOpLayout", "FTVMStrategy"
_HOOKS = {
    "FTVMQnnLegalize": 3,
    "FTVMQnnCanonicalize": 3,
    "FTVMLegalize": 3,
    ALTER_LAYOUT: 4,
    STRATEGY: 4,
}
_DISPATCHERS = ("tvm", "tvm_ext", "decorator", "functools")
_STOCK_PACKAGES = {"tvm", "tvm_ext", "numpy", "decorator", *sys.stdlib_module_names}
# The operators that TVM turns one into, so that their hooks apply to it as well.
_PACKED = ("nn.contrib_conv2d_NCHWc", "nn.contrib_depthwise_conv2d_NCHWc")
_ALTERED = {"nn.conv2d": _PACKED, "nn.dense": ("nn.contrib_dense_pack",)}
_QUANTIZED = ("qnn.conv2d", "qnn.conv2d_transpose", "qnn.dense", "qnn.batch_matmul")


class _Stop(Exception):
    """Ends a hook's call."""


def users_hooks(op: str, target: Target, *, alters_layouts: bool) -> list[tuple[str, str]]:
    """Each hook of the user's that TVM would apply to this operator, with whose hook it is."""
    stages = [op, op[1:]] if op in _QUANTIZED else [op]
    stages += _ALTERED.get(stages[-1], ()) if alters_layouts else ()
    hooks = [
        (name, stage)
        for stage in stages
        for name in _HOOKS
        if (alters_layouts or name != ALTER_LAYOUT) and _hook(stage, name) is not None
    ]
    # In a thread of its own, where no profiler of the user's has to make way.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: [pair for pair in hooks if _is_users(*pair, target)]).result()


def _hook(op: str, name: str) -> tvm.runtime.PackedFunc | None:
    operator = relay.op.get(op)
    return operator.get_attr(name) if operator.has_attr(name) else None


def _is_users(name: str, op: str, target: Target) -> bool:
    hook, found = relay.op.get(op).get_attr(name), []

    def watch(frame: FrameType, event: str, _: object) -> None:
        is_dispatched = event == "call" and _package(frame.f_back) in _DISPATCHERS
        if is_dispatched and _package(frame) not in _STOCK_PACKAGES and _has_operands(frame):
            found.append(frame.f_code)
            raise _Stop

    # Without real arguments TVM's own hooks fail at once, which is as good an answer.
    arguments: list[object] = [
        None,
        [],
        [] if name != STRATEGY else None,
        target if name == STRATEGY else None,
    ]
    with target, stock.quiet_and_offline(), stock.ignoring_errors():
        sys.setprofile(watch)
        try:
            hook(*arguments[: _HOOKS[name]])
        finally:
            sys.setprofile(None)
    return bool(found)


def _has_operands(frame: FrameType) -> bool:
    """A hook gets the call's operands. What the garbage collector calls meanwhile does not."""
    arguments = [*frame.f_locals.values()]
    for packed in frame.f_locals.values():
        if type(packed) in (tuple, dict):
            arguments += packed.values() if type(packed) is dict else packed
    return any(type(argument) is tvm.ir.Array for argument in arguments)


def _package(frame: FrameType | None) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0] if frame else ""
