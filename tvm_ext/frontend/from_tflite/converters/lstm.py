"""The LSTM layer, unrolled. Its state starts from zero at each run."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import QUANTIZED, REAL, converts
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
    emit,
)
from tvm_ext.support import fixed_point
from tvm_ext.support.errors import Unsupported

# Where each group of operands starts; a group has one entry for each gate.
_WEIGHTS, _RECURRENT, _BIAS, _NORM = 1, 5, 12, 20
_INPUT, _FORGET, _CELL, _OUTPUT = _GATES = range(4)
_PEEPHOLES = {_INPUT: 9, _FORGET: 10, _OUTPUT: 11}
_PROJECTION, _PROJECTION_BIAS, _HIDDEN_STATE, _CELL_STATE = 16, 17, 18, 19

_Step = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def _unrolled(op: Operator, given: dict[int, Tensor], x: Tensor, step: _Step) -> Tensor:
    """`step(x[t], hidden, cell)` returns the next `(hidden, cell)`."""
    if op.option("DiagonalRecurrentTensors"):
        raise Unsupported("diagonal recurrent weights are not supported")
    time = 0 if op.option("TimeMajor") else 1
    hidden, cell = (  # one row, so that it broadcasts over a resized batch
        arrays.broadcast(Tensor.of(state.value[:1]), (x.shape[1 - time], 1))
        for state in (given[_HIDDEN_STATE], given[_CELL_STATE])
    )
    outputs = []
    for row in arrays.unstack(x, time):
        hidden, cell = step(row, hidden, cell)
        outputs.append(hidden)
    return arrays.stack(outputs, time)


def _present(inputs: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {position: x for position, x in enumerate(inputs) if x and x.size}


def _joined(given: dict[int, Tensor], group: int) -> Tensor:
    """A group's arrays one after the other, so that one product serves all gates."""
    return Tensor.of(np.concatenate([given[group + g].value for g in _GATES if group + g in given]))


@converts(REAL, "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator, *inputs: Tensor | None) -> Tensor:
    given, activation = _present(inputs), op.option("FusedActivationFunction")
    if op.operand(_WEIGHTS + _FORGET).quantization:
        raise Unsupported("hybrid and 16-bit LSTM layers are not supported")
    gates = [gate for gate in _GATES if _WEIGHTS + gate in given]
    recurrent = _joined(given, _RECURRENT)

    def clipped(x: Tensor, option: str) -> Tensor:
        return x.clip(-bound, bound) if (bound := op.option(option)) > 0 else x

    def step(row: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        both = row + arrays.dense(hidden, recurrent)
        sums = dict(zip(gates, arrays.split(both, [cell.shape[1]] * len(gates), 1), strict=True))

        def gate(which: int) -> Tensor:
            x = sums[which]
            if _PEEPHOLES.get(which) in given:
                x += cell * given[_PEEPHOLES[which]]
            if _NORM + which in given:
                scale = given[_NORM + which]
                x = emit(relay.nn.layer_norm, x, scale, given[_BIAS + which], epsilon=1e-8)
            else:
                x += given[_BIAS + which]
            return scales.activate(x, activation) if which == _CELL else elementwise("sigmoid", x)

        forget = gate(_FORGET)
        admit = gate(_INPUT) if _INPUT in gates else 1 - forget
        cell = clipped(cell * forget + admit * gate(_CELL), "CellClip")
        hidden = gate(_OUTPUT) * scales.activate(cell, activation)
        if _PROJECTION in given:
            projected = arrays.dense(hidden, given[_PROJECTION], given.get(_PROJECTION_BIAS))
            hidden = clipped(projected, "ProjClip")
        return hidden, cell

    return _unrolled(op, given, arrays.dense(given[0], _joined(given, _WEIGHTS)), step)


@converts(QUANTIZED, "UNIDIRECTIONAL_SEQUENCE_LSTM")
def integer_lstm(op: Operator, *inputs: Tensor | None) -> Tensor | None:
    """int8 activations, gates with 12 fraction bits before their function and 15 after it."""
    given = _present(inputs)
    if given[0].dtype != "int8":
        return None
    op.option("FusedActivationFunction")  # LiteRT's integer kernel always takes tanh
    if given.keys() != {*range(9), *range(_BIAS, _PROJECTION), _HIDDEN_STATE, _CELL_STATE}:
        raise Unsupported(
            "an int8 LSTM with peepholes, projection, norms or no input gate is unsupported"
        )
    units, result = given[_CELL_STATE].shape[1], op.intermediates[4]
    cell_scale = op.operand(_CELL_STATE).scale
    cell_exponent = round(math.log2(cell_scale))
    bound = op.option("CellClip") and min(
        int(np.float32(op.option("CellClip")) / cell_scale), 32767
    )
    logistic, tanh = _table(fixed_point.logistic, 3), _table(fixed_point.tanh, 3)
    cell_tanh = _table(fixed_point.tanh, 15 + cell_exponent)

    def product(group: int, source: int, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        weight, slot = _joined(given, group).astype("int16"), op.operand(source)
        factors = np.repeat(
            [op.operand(group + g).scale * slot.scale * 4096 for g in _GATES], units
        )
        return lambda x: _scaled(
            arrays.dense(x.astype("int16") - slot.zero_point, weight, bias, "int32"), factors
        )

    recurrent = product(_RECURRENT, _HIDDEN_STATE, None)

    def step(row: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        sums = arrays.split(_int16(_int16(row) + recurrent(hidden)), [units] * 4, 1)
        admit, forget, output = (logistic(sums[gate]) for gate in (_INPUT, _FORGET, _OUTPUT))
        kept = _shifted(forget * cell.astype("int32"), 15)
        cell = _int16(kept + _shifted(admit * tanh(sums[_CELL]), 30 + cell_exponent))
        cell = cell.clip(-bound, bound) if bound > 0 else cell
        hidden = _scaled(output * cell_tanh(cell), np.float32(2.0**-30 / float(result.scale)))
        return (hidden + result.zero_point).saturated("int8"), cell

    return _unrolled(op, given, product(_WEIGHTS, 0, _joined(given, _BIAS))(given[0]), step)


def _table(function: Callable[..., np.ndarray], whole: int) -> Callable[[Tensor], Tensor]:
    """A function of 16-bit numbers with `whole` integer bits, from and to int32."""
    if not 0 <= whole <= 6:
        raise Unsupported("the scale of its cell state is not supported")
    table = Tensor.of(function(np.arange(-(2**15), 2**15), whole, 16), "int16")
    return lambda x: emit(relay.take, table, x + 2**15, axis=0).astype("int32")


def _scaled(x: Tensor, factors: np.ndarray | np.floating) -> Tensor:
    zero, one = Tensor.of(0, "int32"), Tensor.of(1, "float32")
    scale = Tensor.of(factors, "float32")
    return emit(relay.qnn.requantize, x, scale, zero, one, zero, x.rank - 1, out_dtype="int32")


def _shifted(x: Tensor, amount: int) -> Tensor:
    """`x / 2**amount`; halves round away from zero."""
    return (x + (1 << amount - 1) + (x >> 31)) >> amount


def _int16(x: Tensor) -> Tensor:
    return x.clip(-(2**15), 2**15 - 1)
