"""Plain recurrent layers and SVDF, unrolled. Their states start from zero at each run."""

from collections.abc import Callable, Sequence

from tvm import relay

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_tflite import hybrid, scales
from tvm_ext.frontend.from_tflite.storage import Operator
from tvm_ext.frontend.from_tflite.table import QUANTIZED, REAL, converts
from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.quantized.integers import rescaled
from tvm_ext.support.errors import Unsupported

Step = Callable[..., Sequence[Tensor]]  # (input, *states) -> the next states, the output first


def unrolled(
    op: Operator, x: Tensor, states: Sequence[Tensor], step: Step, *, backward: bool = False
) -> list[Tensor]:
    """The outputs of all steps, and then the last states. A matrix is a single step."""
    is_sequence = x.rank == 3
    time = 0 if op.option("TimeMajor", op.name == "LSTM") else 1
    rows, order = arrays.unstack(x, time) if is_sequence else [x], -1 if backward else 1
    states, outputs = [for_batch(state, rows[0].shape[0]) for state in states], []
    for row in rows[::order]:
        states = step(row, *states)
        outputs.append(states[0])
    return [arrays.stack(outputs[::order], time) if is_sequence else outputs[0], *states]


def for_batch(state: Tensor, batch: int) -> Tensor:
    """A fresh state has equal rows, so it serves a resized batch too."""
    if state.array is None or state.rank != 2:
        return state.reshape(batch, -1)
    return Tensor.of(state.value[:1].repeat(batch, 0))


def product(op: Operator, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return arrays.dense(hybrid.snapped_rows(op, x), weight, bias)


def both_ways(op: Operator, forward: list[Tensor], backward: list[Tensor]) -> list[Tensor]:
    outputs = [forward[0], backward[0]]
    merged = [arrays.concatenate(outputs, -1)] if op.option("MergeOutputs") else outputs
    return [*merged, *forward[1:], *backward[1:]]


@converts(REAL, "RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    op: Operator, x: Tensor, weight: Tensor, recurrent: Tensor, bias: Tensor, state: Tensor
) -> list[Tensor]:
    return _rnn(op, product(op, x, weight, bias), recurrent, state)


@converts(REAL, "BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(op: Operator, x: Tensor, *operands: Tensor) -> list[Tensor]:
    """A second input has weights of its own in both directions, or else feeds the backward one."""
    if hybrid.is_hybrid(op) and op.option("TimeMajor") and x.shape[0] > 1:
        raise Unsupported("LiteRT's hybrid kernel repeats a time-major sequence, which is a fault")
    extra, *extra_weights = (t if t and t.size else None for t in operands[8:])
    results = []
    for way, extra_weight in enumerate(extra_weights):
        weight, recurrent, bias, state = operands[4 * way : 4 * way + 4]
        is_fed = way and not extra_weight and op.option("TimeMajor")  # as LiteRT has it
        sums = product(op, extra if extra and is_fed else x, weight, bias)
        sums = sums + product(op, extra, extra_weight) if extra and extra_weight else sums
        results.append(_rnn(op, sums, recurrent, state, backward=bool(way)))
    return both_ways(op, *results)


def _rnn(
    op: Operator, sums: Tensor, recurrent: Tensor, state: Tensor, *, backward: bool = False
) -> list[Tensor]:
    def step(row: Tensor, hidden: Tensor) -> list[Tensor]:
        return [scales.fused(op, row + product(op, hidden, recurrent))]

    return unrolled(op, sums, [state], step, backward=backward)


@converts(REAL, "SVDF")
def svdf(
    op: Operator, x: Tensor, features: Tensor, times: Tensor, bias: Tensor | None, state: Tensor
) -> list[Tensor]:
    sums, state = _filtered(op, product(op, x, features), times, bias, state)
    return [scales.fused(op, sums), state]


@converts(QUANTIZED, "SVDF")
def integer_svdf(
    op: Operator, x: Tensor, features: Tensor, times: Tensor, bias: Tensor | None, state: Tensor
) -> list[Tensor] | None:
    if x.dtype != "int8":
        return None
    op.option("FusedActivationFunction")  # LiteRT's integer kernel only saturates
    source, memory, result = op.operand(0), op.operand(4), op.outputs[0]
    sums = arrays.dense(scales.steps(x, source, "int16"), features.astype("int16"), None, "int32")
    newest = rescaled(
        sums, scales.gain(memory, source, op.operand(1)), memory.zero_point, state.dtype
    )
    sums, history = _filtered(
        op, scales.steps(newest, memory), times.astype("int32"), bias, scales.steps(state, memory)
    )
    y = rescaled(sums, scales.gain(result, memory, op.operand(2)), result.zero_point, result.dtype)
    return [y, (history + memory.zero_point).astype(state.dtype)]


def _filtered(
    op: Operator, newest: Tensor, times: Tensor, bias: Tensor | None, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Each filter's history moves on by one value. Then each unit sums `rank` of the filters."""
    batch = newest.shape[0]
    older = for_batch(state, batch).reshape(batch, *times.shape).sliced({2: slice(1, None)})
    history = arrays.concatenate([older, arrays.unsqueeze(newest, [2])], 2)
    terms = (history * times).reshape(batch, -1, op.option("Rank") * times.shape[1])
    sums = emit(relay.sum, terms, 2)
    return sums + bias if bias else sums, history.reshape(batch, -1)
