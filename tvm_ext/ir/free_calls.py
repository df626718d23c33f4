"""Operators whose attributes hold sizes, which those of Relay's own cannot.

Each has its result's `shape` and `dtype` among its attributes. Where all are numbers, `reshape`
and `broadcast_to` give Relay's own operator instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relay, te, tir, topi

from tvm_ext.ir.sizes import as_tir, is_free

RESHAPE = "tvm_ext.reshape"
BROADCAST = "tvm_ext.broadcast_to"
SLICE = "tvm_ext.slice"  # `shape` elements from `begin` on, in `steps`
COUNT = "tvm_ext.count"  # 0, 1, 2 and so on
SIZES = "tvm_ext.sizes"  # `values`, as data
# Writes its input into a buffer from `start` on along `axis`, and leaves the rest as it is.
APPEND = "tvm_ext.append"
OPS = (RESHAPE, BROADCAST, SLICE, COUNT, SIZES, APPEND)


def call(
    op: str, arguments: Sequence[relay.Expr], shape: Sequence[int], dtype: str, **extents: Any
) -> relay.Call:
    lists = {name: [*map(as_tir, values)] for name, values in {"shape": shape, **extents}.items()}
    attrs = tvm.ir.make_node("DictAttrs", dtype=dtype, **lists)
    return relay.Call(relay.op.get(op), list(arguments), attrs)


def reshape(data: relay.Expr, shape: Sequence[int], dtype: str) -> relay.Call:
    if is_free(*shape):
        return call(RESHAPE, [data], shape, dtype)
    return relay.reshape(data, list(shape), allowzero=0 in shape)


def broadcast_to(data: relay.Expr, shape: Sequence[int], dtype: str) -> relay.Call:
    if is_free(*shape):
        return call(BROADCAST, [data], shape, dtype)
    return relay.broadcast_to(data, list(shape))


def _flat(attrs: Any, index: Sequence[tir.Var]) -> tir.PrimExpr:
    flat = tir.const(0, "int32")
    for extent, position in zip(attrs["shape"], index, strict=True):
        flat = flat * extent + position
    return flat


def _reshaped(attrs: Any, index: Sequence[tir.Var], data: te.Tensor) -> tir.PrimExpr:
    flat = _flat(attrs, index)
    position: list[tir.PrimExpr] = []
    for extent in list(data.shape)[:0:-1]:
        flat, position = flat // extent, [flat % extent, *position]
    return data(*[flat, *position][: data.ndim])


def _broadcast(attrs: Any, index: Sequence[tir.Var], data: te.Tensor) -> tir.PrimExpr:
    pairs = zip(data.shape, index[len(index) - data.ndim :], strict=True)
    return data(*(0 if isinstance(n, tir.IntImm) and n.value == 1 else i for n, i in pairs))


def _sliced(attrs: Any, index: Sequence[tir.Var], data: te.Tensor) -> tir.PrimExpr:
    parts = zip(attrs["begin"], attrs["steps"], index, strict=True)
    return data(*(begin + step * position for begin, step, position in parts))


def _sizes(attrs: Any, index: Sequence[tir.Var]) -> tir.PrimExpr:
    value, *others = attrs["values"]
    for number, other in enumerate(others, 1):
        value = tir.Select(_flat(attrs, index) == number, other, value)
    return value.astype(str(attrs["dtype"]))


def _register(name: str, element: Callable[..., tir.PrimExpr] | None) -> None:
    relay.op.op.register(name)
    op = relay.op.get(name)
    op.set_num_inputs(-1)
    op.set_attrs_type_key("DictAttrs")
    op.add_type_rel(name, lambda _, attrs: relay.TensorType(attrs["shape"], str(attrs["dtype"])))
    relay.op.op.register_stateful(name, True)  # or TVM would try to fold it
    relay.op.register_pattern(name, relay.op.OpPattern.INJECTIVE)
    if element is None:
        return

    def compute(attrs: Any, inputs: Sequence[te.Tensor], _: Any) -> list[te.Tensor]:
        def at(*index: tir.Var) -> tir.PrimExpr:
            return element(attrs, index, *inputs)

        return [te.compute(list(attrs["shape"]), at, name="T_free", tag=topi.tag.INJECTIVE)]

    relay.op.register_compute(name, compute)
    relay.op.op.register_injective_schedule(name)


_register(RESHAPE, _reshaped)
_register(BROADCAST, _broadcast)
_register(SLICE, _sliced)
_register(COUNT, lambda attrs, index: index[0].astype(str(attrs["dtype"])))
_register(SIZES, _sizes)
_register(APPEND, None)
