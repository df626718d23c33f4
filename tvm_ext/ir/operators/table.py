"""The operator table. What a stage does with an operator follows from its row."""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tvm_ext.ir import free_calls
from tvm_ext.ir.graph import Expression
from tvm_ext.ir.index_map import Moves
from tvm_ext.ir.operators import axes, steps
from tvm_ext.ir.operators import numpy_math as maths
from tvm_ext.ir.operators import numpy_moves as moves
from tvm_ext.ir.operators.numpy_math import on
from tvm_ext.ir.operators.steps import Spelling


class Family(enum.Enum):
    ELEMENTWISE = enum.auto()  # inputs broadcast as NumPy's do
    PER_CHANNEL = enum.auto()  # elementwise, with a vector along the attribute `axis`
    RETYPE = enum.auto()  # elementwise in its first input; another only lends its dtype
    FILL = enum.auto()
    REDUCTION = enum.auto()
    NORMALIZATION = enum.auto()  # reduces, and has its input's shape
    POOL = enum.auto()
    RESHAPE = enum.auto()
    TRANSFORM = enum.auto()  # permutes or repacks axes
    BROADCAST = enum.auto()
    SLICE = enum.auto()
    JOIN = enum.auto()
    MOVE = enum.auto()  # moves, picks or repeats elements in any other way


@dataclass(frozen=True)
class Row:
    family: Family
    numpy: maths.Evaluator | None = None  # folds constants
    steps: Spelling | None = None  # fuses into our kernels,
    fuses: Callable[[Expression], bool] = lambda _: True  # for the calls that this accepts
    moves: Callable[[Expression], Moves | None] | None = None  # from its first input
    reduces: Callable[[Expression], axes.Axes | None] | None = None
    reads_once: bool = False  # TVM's code for it mentions each input once
    may_trap: bool = False  # where NumPy declines, TVM's code may trap or read out of bounds


def _on_floats(call: Expression) -> bool:
    return "float" in call.tensor.dtype


def _numpy(kinds: str, *names: str, **facts: Any) -> dict[str, Row]:
    """Elementwise operators that mean what NumPy's functions of their names do."""
    return {name: _elementwise(on(kinds, getattr(np, name)), **facts) for name in names}


_elementwise = partial(Row, Family.ELEMENTWISE)
_primitive = partial(_elementwise, steps=steps.primitive)
_float_primitive = partial(_primitive, fuses=_on_floats)
_division = partial(_elementwise, may_trap=True)
_reduction = partial(Row, Family.REDUCTION, reduces=axes.named_axes)
_normalization = partial(Row, Family.NORMALIZATION, None, fuses=_on_floats, reduces=axes.one_axis)
_pool = partial(Row, Family.POOL, None, fuses=_on_floats, reduces=axes.whole_image)
_reshape = partial(Row, Family.RESHAPE, moves.reshape, moves=axes.unmoved)
_fill, _move = partial(Row, Family.FILL), partial(Row, Family.MOVE)
_POOL_STEPS = {"max": steps.combining("maximum"), "avg": steps.mean}
_TRIGONOMETRY = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_LOGIC = ("and", "or", "xor")
COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")

TABLE: dict[str, Row] = {
    **_numpy("iuf", "add", "subtract", "multiply", steps=steps.primitive, reads_once=True),
    **_numpy("iuf", "negative", steps=steps.primitive, reads_once=True),
    **_numpy("iuf", "abs", *COMPARISONS, steps=steps.primitive),
    **_numpy("f", "isnan", "isinf", "isfinite"),
    **_numpy("b", "logical_not", *(f"logical_{op}" for op in _LOGIC)),
    **_numpy("biu", *(f"bitwise_{op}" for op in _LOGIC), steps=steps.primitive),
    **_numpy("biu", "bitwise_not"),
    **{
        op: _elementwise(maths.in_double(getattr(np, op)))
        for op in ("log", "log2", "log10", *_TRIGONOMETRY)
    },
    **{f"a{op}": _elementwise(maths.in_double(getattr(np, f"arc{op}"))) for op in _TRIGONOMETRY},
    "exp": _float_primitive(maths.in_double(np.exp)),
    "tanh": _float_primitive(maths.in_double(np.tanh)),
    "erf": _float_primitive(maths.in_double(np.vectorize(math.erf, otypes=[np.float64]))),
    "sigmoid": _float_primitive(maths.in_double(lambda x: 1 / (1 + np.exp(-x)))),
    "sqrt": _float_primitive(on("f", np.sqrt)),
    "rsqrt": _elementwise(
        on("f", lambda x: 1 / np.sqrt(x)),
        lambda step, _, x: step("divide", step.number(1, x), step("sqrt", x)),
        _on_floats,
    ),
    "power": _elementwise(maths.in_double(np.float_power), steps.power, steps.is_square_or_cube),
    "floor": _float_primitive(maths.rounding(np.floor)),
    "ceil": _float_primitive(maths.rounding(np.ceil)),
    "round": _float_primitive(maths.rounding(maths.round_half_away)),
    "trunc": _elementwise(maths.rounding(np.trunc)),
    "sign": _elementwise(on("iuf", np.sign)),
    "not_equal": _elementwise(on("biuf", np.not_equal)),
    "maximum": _primitive(on("iuf", maths.maximum), reads_once=True),
    "minimum": _primitive(on("iuf", maths.minimum), reads_once=True),
    "clip": _elementwise(maths.clip, steps.clip, reads_once=True),
    "nn.relu": _elementwise(
        on("iuf", lambda x: maths.maximum(np.zeros((), x.dtype), x)),
        lambda step, _, x: step("maximum", x, step.number(0, x)),
        reads_once=True,
    ),
    "nn.leaky_relu": _elementwise(
        maths.leaky_relu,
        lambda step, call, x: steps.prelu(step, call, x, step.number(call.attrs["alpha"], x)),
        _on_floats,
    ),
    "divide": _float_primitive(
        maths.division(maths.truncated_quotient, np.divide), reads_once=True, may_trap=True
    ),
    "mod": _division(maths.division(np.fmod, np.fmod)),
    "trunc_divide": _division(
        maths.division(maths.truncated_quotient, lambda a, b: np.trunc(a / b))
    ),
    "trunc_mod": _division(maths.division(np.fmod, lambda a, b: a - np.trunc(a / b) * b)),
    "floor_divide": _division(maths.division(np.floor_divide, lambda a, b: np.floor(a / b))),
    "floor_mod": _division(maths.division(np.mod, lambda a, b: a - np.floor(a / b) * b)),
    "left_shift": _primitive(maths.shift(np.left_shift), reads_once=True),
    "right_shift": _primitive(maths.shift(np.right_shift), reads_once=True),
    "where": _primitive(lambda a, t, c, x, y: np.where(maths.truth(c), x, y), reads_once=True),
    "cast": _primitive(lambda a, t, x: maths.cast(x, t.dtype), reads_once=True),
    "copy": _elementwise(lambda a, t, x: x, moves=axes.unmoved),
    "full_like": _elementwise(lambda a, t, like, value: maths.full(t, value)),
    "ones_like": _elementwise(lambda a, t, like: maths.full(t, 1)),
    "zeros_like": _elementwise(lambda a, t, like: maths.full(t, 0)),
    **dict.fromkeys(("fast_erf", "fast_exp", "fast_tanh", "fixed_point_multiply"), _elementwise()),
    **dict.fromkeys(
        ("annotation.cast_hint", "annotation.stop_fusion", "nn.dropout"), _elementwise()
    ),
    "relay.op.annotation.simulated_quantize": _elementwise(),
    "nn.bias_add": Row(
        Family.PER_CHANNEL, maths.bias_add, lambda step, _, x, b: step("add", x, b), reads_once=True
    ),
    "nn.prelu": Row(Family.PER_CHANNEL, None, steps.prelu),
    "cast_like": Row(Family.RETYPE, lambda a, t, x, like: maths.cast(x, t.dtype)),
    "reinterpret": Row(Family.RETYPE, maths.reinterpret),
    "arange": _fill(maths.arange),
    "full": _fill(lambda a, t, value: maths.full(t, value)),
    "ones": _fill(lambda a, t: maths.full(t, 1)),
    "zeros": _fill(lambda a, t: maths.full(t, 0)),
    "sum": _reduction(
        maths.reduction("iuf", lambda x, at: x.sum(at, x.dtype)), steps.combining("add")
    ),
    "prod": _reduction(maths.reduction("iuf", lambda x, at: x.prod(at, x.dtype))),
    "mean": _reduction(maths.reduction("f", np.mean), steps.mean, _on_floats),
    "max": _reduction(maths.reduction("iuf", np.max), steps.combining("maximum")),
    "min": _reduction(maths.reduction("iuf", np.min), steps.combining("minimum")),
    "all": _reduction(maths.reduction("b", np.all)),
    "any": _reduction(maths.reduction("b", np.any)),
    "variance": _reduction(None, steps.variance, _on_floats),
    "nn.softmax": _normalization(steps.softmax),
    "nn.layer_norm": _normalization(steps.layer_norm),
    **{
        f"nn.{extent}{name}_pool{rank}d": _pool(spelling if rank == "2" else None)
        for name, spelling in _POOL_STEPS.items()
        for extent, ranks in (("", "123"), ("adaptive_", "123"), ("global_", "2"))
        for rank in ranks
    },
    **dict.fromkeys(("reshape", "squeeze", "expand_dims"), _reshape(reads_once=True)),
    **dict.fromkeys(("reshape_like", "contrib_reverse_reshape", "nn.batch_flatten"), _reshape()),
    "transpose": Row(Family.TRANSFORM, moves.transpose, moves=axes.transposing, reads_once=True),
    "layout_transform": Row(
        Family.TRANSFORM, moves.layout_transform, moves=axes.repacking, reads_once=True
    ),
    "broadcast_to": Row(Family.BROADCAST, moves.broadcast, moves=axes.broadcasting),
    "broadcast_to_like": Row(Family.BROADCAST, moves.broadcast, moves=axes.broadcasting),
    "strided_slice": Row(Family.SLICE, moves.strided_slice, moves=axes.slicing, reads_once=True),
    "slice_like": Row(Family.SLICE, moves.slice_like, moves=axes.slicing),
    "split": Row(Family.SLICE, moves.split, moves=axes.slicing),
    "concatenate": Row(
        Family.JOIN, lambda a, t, xs: np.concatenate(xs, a["axis"]), reads_once=True
    ),
    "stack": Row(Family.JOIN, lambda a, t, xs: np.stack(xs, a["axis"])),
    "take": _move(moves.take, moves=axes.slicing, may_trap=True),
    "gather": _move(moves.gather, may_trap=True),
    "gather_nd": _move(moves.gather_nd, may_trap=True),
    "adv_index": _move(lambda a, t, xs: moves.index(xs[0], xs[1:]), may_trap=True),
    "nn.pad": _move(moves.pad, may_trap=True),
    "nn.mirror_pad": _move(moves.mirror_pad, may_trap=True),
    "nn.depth_to_space": _move(moves.depth_to_space, moves=axes.depth_to_space),
    "nn.space_to_depth": _move(moves.space_to_depth, moves=axes.space_to_depth),
    "repeat": _move(lambda a, t, x: np.repeat(x, a["repeats"], a["axis"]), moves=axes.unmoved),
    "tile": _move(lambda a, t, x: np.tile(x, a["reps"]), moves=axes.unmoved),
    "reverse": _move(lambda a, t, x: np.flip(x, a["axis"])),
    free_calls.RESHAPE: Row(Family.RESHAPE, moves=axes.unmoved, reads_once=True),
    free_calls.BROADCAST: Row(Family.BROADCAST, moves=axes.broadcasting, reads_once=True),
    free_calls.SLICE: Row(Family.SLICE, moves=axes.free_slicing, reads_once=True),
    **dict.fromkeys((free_calls.COUNT, free_calls.SIZES), _fill()),
}
