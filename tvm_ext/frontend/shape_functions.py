"""The shape functions that TVM forgot. Without one, its VM cannot compile a dynamic operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from tvm import relay, te, tir
from tvm.relay.op import _reduce, _tensor


def _moving_blocks(attrs: Any, shapes: Sequence[te.Tensor], _: Any, *, spreads: bool) -> list:
    def extent(axis: tir.Var) -> tir.PrimExpr:
        old, block = shapes[0][axis], int(attrs.block_size)
        channels, side = (
            (old // block**2, old * block) if spreads else (old * block**2, old // block)
        )
        return tir.Select(
            axis == 0, old, tir.Select(axis == attrs.layout.index("C"), channels, side)
        )

    return [te.compute([4], extent)]


_BY_NAME: dict[str, Callable] = {
    **dict.fromkeys(
        ("nn.log_softmax", "nn.lrn", "reverse", "reverse_sequence"), _tensor.elemwise_shape_func
    ),
    "any": _reduce.reduce_shape_func,
    "nn.depth_to_space": functools.partial(_moving_blocks, spreads=True),
    "nn.space_to_depth": functools.partial(_moving_blocks, spreads=False),
}


@functools.cache
def add_missing() -> None:
    """At the lowest level, so that one which the user registers later still wins."""
    for name in map(str, tvm.ir.Op.list_op_names()):
        op = relay.op.get(name)
        is_unary = op.get_attr("TOpPattern") == relay.op.OpPattern.ELEMWISE
        function = _tensor.elemwise_shape_func if is_unary else _BY_NAME.get(name)
        if function and op.get_attr("FShapeFunc") is None:
            relay.op.op.register_shape_func(name, False, function, level=1)
