"""Operators that have a simpler form once training is over and the shapes are known."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, is_tuple_get_item

from tvm_ext.ir.operators import fits_numpy
from tvm_ext.simplify import terms
from tvm_ext.simplify.rule import Rule, call_of
from tvm_ext.simplify.terms import Term, elementwise


class DropDropout(Rule):
    """dropout(x)[0] -> x. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return is_tuple_get_item(call_of("nn.dropout"), 0)

    def replace(self, root: Term) -> Term | None:
        return root.inputs[0].inputs[0]


class ExpandBatchNorm(Rule):
    """batch_norm(x) -> (x * scale + shift, mean, variance), in the steps that TVM takes too."""

    def matches(self) -> DFPattern:
        return call_of("nn.batch_norm")

    def replace(self, root: Term) -> Term | None:
        data, gamma, beta, mean, variance = root.inputs
        if not fits_numpy(data.type):
            return None
        one, epsilon = (
            terms.constant(np.array(np.float32(value), data.tensor.dtype))
            for value in (1, root.attrs["epsilon"])
        )
        deviation = elementwise("sqrt", elementwise("add", variance, epsilon))
        scale = elementwise("divide", one, deviation)
        if root.attrs["scale"]:
            scale = elementwise("multiply", scale, gamma)
        shift = elementwise("multiply", elementwise("negative", mean), scale)
        if root.attrs["center"]:
            shift = elementwise("add", shift, beta)
        rank = len(data.shape)
        shape = (*mean.shape, *[1] * (rank - 1 - root.attrs["axis"] % rank))
        scaled = elementwise("multiply", data, terms.reshape(scale, shape))
        result = elementwise("add", scaled, terms.reshape(shift, shape))
        return terms.tuple_of([result, mean, variance])


# The static operator, and the attribute that each argument becomes; None keeps it an argument.
_STATIC: dict[str, tuple[Callable[..., Any], tuple[str | None, ...], tuple[str, ...]]] = {
    "dyn.broadcast_to": (relay.broadcast_to, (None, "shape"), ()),
    "dyn.expand_dims": (relay.expand_dims, (None, "axis"), ("num_newaxis",)),
    "dyn.full": (relay.full, (None, "shape"), ("dtype",)),
    "dyn.image.resize2d": (
        relay.image.resize2d,
        (None, "size", "roi"),
        (
            *("layout", "method", "coordinate_transformation_mode", "rounding_method"),
            *("cubic_alpha", "cubic_exclude", "extrapolation_value", "out_dtype"),
        ),
    ),
    "dyn.nn.pad": (
        lambda data, value, pad_width, pad_mode: relay.nn.pad(data, pad_width, value, pad_mode),
        (None, "pad_width", None),
        ("pad_mode",),
    ),
    "dyn.nn.upsampling": (
        relay.nn.upsampling,
        (None, "scale_h", "scale_w"),
        ("layout", "method", "align_corners"),
    ),
    "dyn.nn.upsampling3d": (
        relay.nn.upsampling3d,
        (None, "scale_d", "scale_h", "scale_w"),
        ("layout", "method", "coordinate_transformation_mode"),
    ),
    "dyn.one_hot": (relay.one_hot, (None, None, None, "depth"), ("axis", "dtype")),
    "dyn.ones": (relay.ones, ("shape",), ("dtype",)),
    "dyn.reshape": (relay.reshape, (None, "newshape"), ("allowzero",)),
    "dyn.sparse_to_dense": (
        lambda at, values, default, shape: relay.sparse_to_dense(at, shape, values, default),
        (None, None, None, "shape"),
        (),
    ),
    "dyn.squeeze": (relay.squeeze, (None, "axis"), ()),
    "dyn.strided_slice": (relay.strided_slice, (None, "begin", "end", "strides"), ("slice_mode",)),
    "dyn.tile": (relay.tile, (None, "reps"), ()),
    "dyn.topk": (relay.topk, (None, "k"), ("axis", "ret_type", "is_ascend", "dtype")),
    "dyn.zeros": (relay.zeros, ("shape",), ("dtype",)),
}
_SCALARS = ("k", "depth", "scale_d", "scale_h", "scale_w")


class MakeStatic(Rule):
    """dyn.reshape(x, constant) -> reshape(x), and so for every dyn.* operator. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of(_STATIC)

    def replace(self, root: Term) -> Term | None:
        assert root.op
        make, roles, kept = _STATIC[root.op]
        attrs = {name: root.attrs[name] for name in kept}
        for role, argument in zip(roles, root.inputs, strict=True):
            if role is None:
                continue
            if not argument.is_array:
                return None
            is_scalar = role in _SCALARS or root.op == "dyn.expand_dims"
            attrs[role] = argument.value.item() if is_scalar else argument.value.tolist()
        inputs = [source for role, source in zip(roles, root.inputs, strict=True) if role is None]
        return terms.call(make, *inputs, **attrs)


class MakeArangeStatic(Rule):
    """arange(a, b, c) learns its length when its arguments have become constants. Bit-exact."""

    needs_static_shapes = False

    def matches(self) -> DFPattern:
        return call_of("arange")

    def replace(self, root: Term) -> Term | None:
        if root.type is not None or root.node is None or not all(x.is_array for x in root.inputs):
            return None
        # TVM reads the length from the copies of the arguments that the attributes hold.
        bounds = [source.store() for source in root.inputs]
        dtype = root.attrs["dtype"]
        return terms.call(lambda *_: relay.arange(*bounds, dtype=dtype), *root.inputs)


RULES = (DropDropout, ExpandBatchNorm, MakeStatic, MakeArangeStatic)
