"""The 8-bit LSTM layers, with LiteRT's bits.

Gates have 12 fraction bits before their function, and 15 after it.
"""

import math
from collections.abc import Callable

import numpy as np
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import scales
from tvm_ext.frontend.from_tflite.converters import lstm
from tvm_ext.frontend.from_tflite.converters.lstm import CELL, FORGET, INPUT, OUTPUT
from tvm_ext.frontend.from_tflite.converters.recurrent import unrolled
from tvm_ext.frontend.from_tflite.storage import Operator, Slot
from tvm_ext.frontend.from_tflite.table import QUANTIZED, converts
from tvm_ext.ir.builder import Tensor, emit, where
from tvm_ext.quantized import elementary
from tvm_ext.quantized.integers import high_product, rescaled, rounding_shift
from tvm_ext.support import fixed_point
from tvm_ext.support.errors import Unsupported


@converts(QUANTIZED, "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def integer_lstm(op: Operator, *inputs: Tensor | None) -> list[Tensor] | None:
    given = lstm.present(inputs)
    if not scales.is_8_bit(op.operand(0)):
        return None
    if lstm.is_basic(op):
        return lstm.with_states(op, _basic(op, *given.values()))
    if len(op.intermediates) != 5:
        raise Unsupported("an int8 LSTM with 8-bit gates is not supported")
    op.option("FusedActivationFunction")  # LiteRT's integer kernel always takes tanh
    layer, states = _Layer(op, given), [given[lstm.HIDDEN_STATE], given[lstm.CELL_STATE]]
    return unrolled(op, layer.product(given[0], lstm.WEIGHTS, op.operand(0)), states, layer.step)


class _Layer:
    def __init__(self, op: Operator, given: lstm.Operands) -> None:
        self._op, self._given = op, given
        self._has_norms = lstm.NORM + FORGET in given
        self._gates = [gate for gate in lstm.GATES if lstm.WEIGHTS + gate in given]
        self._exponent = round(math.log2(op.operand(lstm.CELL_STATE).scale))
        self._weights = {
            group: lstm.joined(given, group).astype("int16")
            for group in (lstm.WEIGHTS, lstm.RECURRENT)
        }
        self._logistic, self._tanh = _table(fixed_point.logistic, 3), _table(fixed_point.tanh, 3)
        self._cell_tanh = _table(fixed_point.tanh, 15 + self._exponent)

    def product(self, x: Tensor, group: int, source: Slot) -> Tensor:
        has_bias = group == lstm.WEIGHTS and not self._has_norms
        bias = lstm.joined(self._given, lstm.BIAS) if has_bias else None
        sums = arrays.dense(scales.steps(x, source, "int16"), self._weights[group], bias, "int32")
        gains = [self._gain(group + gate, source.scale, gate) for gate in self._gates]
        return _times(sums, np.repeat(gains, sums.shape[-1] // len(gains)))

    def step(self, row: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        from_state = self.product(hidden, lstm.RECURRENT, self._op.operand(lstm.HIDDEN_STATE))
        sums, cell = (
            lstm.by_gate(self._given, _int16(_int16(row) + from_state)),
            cell.astype("int32"),
        )
        forget = self._gate(FORGET, sums, cell)
        admit = self._gate(INPUT, sums, cell) if INPUT in sums else 32767 - forget
        new = rounding_shift(admit * self._gate(CELL, sums, cell), 30 + self._exponent)
        cell = _int16(rounding_shift(forget * cell, 15) + new)
        cell = self._clipped(cell, "CellClip", self._op.operand(lstm.CELL_STATE))
        output = self._gate(OUTPUT, sums, cell) * self._cell_tanh(cell)
        return self._hidden(output), cell.astype("int16")

    def _gain(self, weights: int, scale: np.ndarray | float, gate: int) -> np.ndarray:
        unit = self._op.intermediates[gate].scale if self._has_norms else 2**-12
        return self._op.operand(weights).scale * scale / unit

    def _gate(self, which: int, sums: lstm.Operands, cell: Tensor) -> Tensor:
        x = sums[which]
        if (peephole := lstm.PEEPHOLES.get(which, -1)) in self._given:
            seen = cell * self._given[peephole].astype("int32")
            x = _int16(x + _times(seen, self._gain(peephole, 2.0**self._exponent, which)))
        x = self._normalized(x, which) if self._has_norms else x
        return self._tanh(x) if which == CELL else self._logistic(x)

    def _normalized(self, x: Tensor, gate: int) -> Tensor:
        """The mean has 10 fraction bits, and so has the result before its weights."""
        x, count, scale = x.astype("int64"), x.shape[1], self._op.operand(lstm.NORM + gate).scale
        mean = emit(relay.sum, x, 1, keepdims=True) * 1024 / count
        variance = emit(relay.sum, x * x, 1, keepdims=True) * (2**20 // count) - mean * mean >> 20
        variance = where(variance > 0, variance, max(int(10000 * scale), 1))
        unit = elementary.divided_by_root(x * 1024 - mean, variance).astype("int32")
        weighted = (
            unit * self._given[lstm.NORM + gate].astype("int32") + self._given[lstm.BIAS + gate]
        )
        return _int16(_times(rounding_shift(weighted, 10), scale * 4096))

    def _hidden(self, output: Tensor) -> Tensor:
        inner, state = self._op.intermediates[4], self._op.operand(lstm.HIDDEN_STATE)
        steps = _times(output, np.float32(2.0**-30 / float(inner.scale)))
        if lstm.PROJECTION not in self._given:
            return (steps + inner.zero_point).saturated("int8")
        zero = int(inner.zero_point)  # whose sign LiteRT turns here
        steps, weight = steps.clip(zero - 128, zero + 127), self._given[lstm.PROJECTION]
        bias = self._given.get(lstm.PROJECTION_BIAS)
        sums = arrays.dense(steps.astype("int16"), weight.astype("int16"), bias, "int32")
        gain = self._op.operand(lstm.PROJECTION).scale * inner.scale / state.scale
        hidden = rescaled(sums, gain, state.zero_point, "int8")
        return self._clipped(hidden, "ProjClip", self._op.outputs[0])

    def _clipped(self, x: Tensor, option: str, slot: Slot) -> Tensor:
        bound = int(min(np.float32(self._op.option(option)) / slot.scale, np.iinfo(slot.dtype).max))
        return x.clip(-bound, bound) if bound > 0 else x


def _basic(
    op: Operator, x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, cell: Tensor
) -> list[Tensor]:
    """One step on uint8, with fixed scales: the cell has four integer bits."""
    both, kernel = arrays.concatenate([x, hidden], -1), scales.steps(weight, op.operand(2), "int16")
    sums = arrays.dense(both.astype("int16") - 128, kernel, bias, "int32")
    mantissa, exponent = fixed_point.split_multiplier(op.operand(3).scale * 4096)
    left, right = max(int(exponent), 0), max(-int(exponent), 0)
    high = high_product(sums.astype("int64") * 2**left, mantissa)
    sums = _int16((high + 2**right // 2) >> right).astype("int32")  # this kernel rounds halves up
    admit, new, forget, output = arrays.split(sums, [cell.shape[-1]] * 4, -1)
    logistic, tanh = _table(fixed_point.logistic, 3), _table(fixed_point.tanh, 3)

    def times(a: Tensor, b: Tensor) -> Tensor:
        return (a * b + 2**14) >> 15

    new = rounding_shift(times(logistic(admit), tanh(new)), 4)
    cell = _int16(new + times(logistic(forget), cell.astype("int32")))
    hidden = rounding_shift(times(logistic(output), tanh(_int16(cell * 2))), 8) + 128
    return [hidden.saturated("uint8"), cell.astype("int16"), both, sums.astype("int16")]


def _table(function: Callable[..., np.ndarray], whole: int) -> Callable[[Tensor], Tensor]:
    """A function of 16-bit numbers with `whole` integer bits, from and to int32."""
    if not 0 <= whole <= 6:
        raise Unsupported("the scale of its cell state is not supported")
    table = Tensor.of(function(np.arange(-(2**15), 2**15), whole, 16), "int16")
    return lambda x: emit(relay.take, table, x + 2**15, axis=0).astype("int32")


def _times(x: Tensor, gain: np.ndarray | np.floating) -> Tensor:
    return rescaled(x, gain, 0, "int32")


def _int16(x: Tensor) -> Tensor:
    return x.clip(-(2**15), 2**15 - 1)
