"""Reductions, scans and sorting."""

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
    where,
)

_REDUCTIONS = {
    "ReduceMax": relay.max,
    "ReduceMean": relay.mean,
    "ReduceMin": relay.min,
    "ReduceProd": relay.prod,
} | {f"Reduce{kind}": relay.sum for kind in ("Sum", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")}


@converts(*_REDUCTIONS)
def reduce(node: Node, x: Tensor, axes_input: Tensor | None = None) -> Tensor:
    axes = sorted({x.axis(axis) for axis in node.ints("axes", axes_input) or ()})
    if not axes and not node.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    dtype, keep = x.dtype, bool(node["keepdims"])
    if node.op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp") and not x.is_float:
        x = x.astype("float64")
    if node.op == "ReduceLogSumExp":
        largest = _reduced("ReduceMax", x, axes, keep=True)
        largest = where(elementwise("isfinite", largest), largest, 0)
        total = _reduced("ReduceSum", elementwise("exp", x - largest), axes, keep=keep)
        return (elementwise("log", total) + largest.reshape(*total.shape)).astype(dtype)
    if node.op in ("ReduceSumSquare", "ReduceL2"):
        x = x * x
    result = _reduced(node.op, abs(x) if node.op == "ReduceL1" else x, axes, keep=keep)
    if finish := {"ReduceL2": "sqrt", "ReduceLogSum": "log"}.get(node.op):
        result = elementwise(finish, result)
    return result.astype(dtype)


def _reduced(op: str, x: Tensor, axes: list[int], *, keep: bool) -> Tensor:
    if not axes:
        return x
    if x.dtype == "bool":
        return _reduced(op, x.astype("uint8"), axes, keep=keep).astype("bool")
    if 0 in x.dims:
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
        return arrays.broadcast(x.like(_neutral(op, x)), shape)
    result = emit(_REDUCTIONS[op], x, axes, keepdims=keep)
    if op not in ("ReduceMax", "ReduceMin") or not x.is_float:
        return result
    # Stock TVM starts from the last finite number, so it misses an infinite result. Attention
    # tells a fully masked row by that.
    neutral = x.like(_neutral(op, x))
    others = where(x.equals(neutral), x.like(0), 1)
    return where(emit(relay.max, others, axes, keepdims=keep) > 0, result, neutral)


def _neutral(op: str, x: Tensor) -> float:
    low, high = (-np.inf, np.inf) if x.is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return {"ReduceMax": low, "ReduceMin": high, "ReduceProd": 1}.get(op, 0)


@converts("ArgMax", "ArgMin")
def arg_extreme(node: Node, x: Tensor) -> Tensor:
    return emit(
        relay.argmax if node.op == "ArgMax" else relay.argmin,
        x,
        x.axis(node["axis"]),
        keepdims=bool(node["keepdims"]),
        select_last_index=bool(node.get("select_last_index")),
    ).astype("int64")


@converts("CumSum", "CumProd")
def cumulative(node: Node, x: Tensor, axis_input: Tensor) -> Tensor:
    scan = relay.cumsum if node.op == "CumSum" else relay.cumprod
    exclusive, reverse = bool(node["exclusive"]), bool(node["reverse"])
    return arrays.cumulate(scan, x, axis_input.value.item(), exclusive=exclusive, reverse=reverse)


@converts("TopK")
def top_k(node: Node, x: Tensor, k: Tensor | None = None) -> tuple[Tensor, ...]:
    count = k.value.item() if k else node["k"]
    if not count:
        nothing = x.sliced({x.axis(node["axis"]): slice(0)})
        return nothing, nothing.astype("int64")
    return arrays.top_k(x, count, node["axis"], largest=bool(node.get("largest", 1)))
