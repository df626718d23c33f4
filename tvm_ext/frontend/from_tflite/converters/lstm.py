"""The LSTM layers on floats, unrolled. Their states start from zero at each run."""

from collections.abc import Sequence

import tflite
from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import hybrid, scales
from tvm_ext.frontend.from_tflite.converters.recurrent import both_ways, product, unrolled
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import REAL, converts
from tvm_ext.ir.builder import Tensor, elementwise, emit
from tvm_ext.support.errors import Unsupported

# Where each group of operands starts; a group has one entry for each gate.
WEIGHTS, RECURRENT, BIAS, NORM = 1, 5, 12, 20
INPUT, FORGET, CELL, OUTPUT = GATES = range(4)
PEEPHOLES = {INPUT: 9, FORGET: 10, OUTPUT: 11}
PROJECTION, PROJECTION_BIAS, HIDDEN_STATE, CELL_STATE = 16, 17, 18, 19

Operands = dict[int, Tensor]


def present(inputs: Sequence[Tensor | None]) -> Operands:
    return {position: x for position, x in enumerate(inputs) if x and x.size}


def joined(given: Operands, group: int) -> Tensor:
    """A group's arrays one after the other, so that one product serves all gates."""
    return arrays.concatenate([given[group + g] for g in GATES if group + g in given], 0)


def _products(op: Operator, x: Tensor, given: Operands, group: int) -> Tensor:
    if not hybrid.is_hybrid(op):
        return arrays.dense(x, joined(given, group))
    rows = hybrid.snapped_rows(op, x)  # joined, the weights would no longer be integers
    weights = [given[group + gate] for gate in GATES if group + gate in given]
    return arrays.concatenate([arrays.dense(rows, weight) for weight in weights], -1)


def by_gate(given: Operands, sums: Tensor) -> Operands:
    gates = [gate for gate in GATES if WEIGHTS + gate in given]
    parts = arrays.split(sums, [sums.shape[1] // len(gates)] * len(gates), 1)
    return dict(zip(gates, parts, strict=True))


def is_basic(op: Operator) -> bool:
    if op.option("KernelType") != tflite.LSTMKernelType.BASIC:
        return False
    if op.option("FusedActivationFunction") != scales.TANH:
        raise Unsupported("the basic kernel has no activation but tanh")
    return True


def with_states(op: Operator, outputs: list[Tensor]) -> list[Tensor]:
    """The basic kernel's first two outputs also replace its states, if those are variables."""
    return [*outputs, *(outputs[i] for i, at in enumerate((1, 4)) if op.operand(at).is_state)]


@converts(REAL, "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator, *inputs: Tensor | None) -> list[Tensor]:
    given = present(inputs)
    if is_basic(op):
        return with_states(op, _basic(*given.values()))
    return _layer(op, given, _products(op, given[0], given, WEIGHTS))


@converts(REAL, "BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(op: Operator, x: Tensor, *operands: Tensor | None) -> list[Tensor]:
    """A second input has weights of its own in both directions, or else feeds the backward one."""
    extra, results = present(operands).get(38), []
    for way in (0, 1):
        own, states = operands[17 * way :][:17], operands[34 + 2 * way :][:2]
        given, extra_weights = present([x, *own, *states]), present(operands[39 + 4 * way :][:4])
        source = extra if way and extra and not extra_weights else x
        sums = _products(op, source, given, WEIGHTS)
        if extra and extra_weights:
            sums += _products(op, extra, extra_weights, 0)
        results.append(_layer(op, given, sums, backward=bool(way)))
    return both_ways(op, *results)


def _layer(op: Operator, given: Operands, sums: Tensor, *, backward: bool = False) -> list[Tensor]:
    """`sums` are the products of the input with the weights of all gates."""
    activation, recurrent = op.option("FusedActivationFunction"), joined(given, RECURRENT)

    def clipped(x: Tensor, option: str) -> Tensor:
        return x.clip(-bound, bound) if (bound := op.option(option)) > 0 else x

    def step(row: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        if recurrent.rank == 1:  # each is a diagonal
            row += arrays.tile(hidden, [1, recurrent.size // hidden.shape[1]]) * recurrent
        elif hybrid.is_hybrid(op):
            row += _products(op, hidden, given, RECURRENT)
        else:
            row += arrays.dense(hidden, recurrent)
        parts = by_gate(given, row)

        def gate(which: int) -> Tensor:
            x = parts[which]
            if PEEPHOLES.get(which) in given:
                x += cell * given[PEEPHOLES[which]]
            if NORM + which in given:
                scale = given[NORM + which]
                x = emit(relay.nn.layer_norm, x, scale, given[BIAS + which], epsilon=1e-8)
            else:
                x += given[BIAS + which]
            return scales.activate(x, activation) if which == CELL else elementwise("sigmoid", x)

        forget = gate(FORGET)
        admit = gate(INPUT) if INPUT in parts else 1 - forget
        cell = clipped(cell * forget + admit * gate(CELL), "CellClip")
        hidden = gate(OUTPUT) * scales.activate(cell, activation)
        if PROJECTION in given:
            projected = product(op, hidden, given[PROJECTION], given.get(PROJECTION_BIAS))
            hidden = clipped(projected, "ProjClip")
        return hidden, cell

    return unrolled(op, sums, [given[HIDDEN_STATE], given[CELL_STATE]], step, backward=backward)


def _basic(x: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, cell: Tensor) -> list[Tensor]:
    """One step, with one matrix. Its last two outputs are its intermediate values."""
    sums = arrays.dense(both := arrays.concatenate([x, hidden], -1), weight, bias)
    admit, new, forget, output = arrays.split(sums, [cell.shape[-1]] * 4, -1)
    admit, forget, output = (elementwise("sigmoid", gate) for gate in (admit, forget, output))
    cell = admit * elementwise("tanh", new) + forget * cell
    return [output * elementwise("tanh", cell), cell, both, sums]
