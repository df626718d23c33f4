"""RNN, GRU and LSTM, unrolled. One product ahead of the loop serves the inputs of all steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm_ext.frontend import arrays
from tvm_ext.frontend.from_onnx.converters.activations import activation
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import (
    Tensor,
    where,
)

_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step maps its inputs and the state to the next state."""

    node: Node
    functions: list[Callable[[Tensor], Tensor]]
    recurrent: Tensor
    bias: Tensor | None
    peepholes: Tensor | None
    prepare: Callable[[Tensor], Tensor]

    def gate(self, function: int, x: Tensor) -> Tensor:
        bound = self.node.get("clip")
        return self.functions[function](x.clip(-bound, bound) if bound else x)

    def rnn(self, row: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.gate(0, row + arrays.dense(hidden, self.recurrent, self.bias))]

    @functools.cached_property
    def _gru_weights(self) -> list[tuple[Tensor, Tensor | None]]:
        biases = _parts(self.bias, 3, 0) if self.bias else [None] * 3
        return list(zip(_parts(self.recurrent, 3, 0), biases, strict=True))

    def gru(self, row: Tensor, hidden: Tensor) -> list[Tensor]:
        (z, r, h), weights = _parts(row, 3, 1), self._gru_weights
        update = self.gate(0, z + arrays.dense(hidden, *weights[0]))
        reset = self.gate(0, r + arrays.dense(hidden, *weights[1]))
        if self.node.get("linear_before_reset"):
            past = reset * arrays.dense(hidden, *weights[2])
        else:
            past = arrays.dense(reset * hidden, *weights[2])
        return [(1 - update) * self.gate(1, h + past) + update * hidden]

    def lstm(self, row: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        sums = _parts(row + arrays.dense(self.prepare(hidden), self.recurrent, self.bias), 4, 1)

        def peeping(gate: int) -> Tensor:
            if self.peepholes is None:
                return self.gate(0, sums[gate])
            return self.gate(0, sums[gate] + cell * _parts(self.peepholes, 3, 0)[gate])

        admit = peeping(0)
        forget = 1 - admit if self.node.get("input_forget") else peeping(2)
        cell = forget * cell + admit * self.gate(1, sums[3])
        return [peeping(1) * self.functions[2](cell), cell]


def _parts(x: Tensor, count: int, axis: int) -> list[Tensor]:
    return arrays.split(x, [x.shape[axis] // count] * count, axis)


@converts("RNN", "GRU", "LSTM")
def recurrent(node: Node, x: Tensor, *operands: Tensor | None) -> tuple[Tensor, ...]:
    return unrolled(node, node.op, x, operands, lambda data: data)


def unrolled(
    node: Node,
    kind: str,
    x: Tensor,
    operands: Sequence[Tensor | None],
    prepare: Callable[[Tensor], Tensor],
) -> tuple[Tensor, ...]:
    """An LSTM's data pass through `prepare` before each product."""
    node = replace(node, op=kind)
    weights, recurrents, biases, lengths, *initial, peepholes = (*operands, *[None] * 7)[:7]
    backwards = node.choice("direction", _BACKWARDS, "forward")
    batch_first = bool(node.get("layout"))
    x = x.moveaxis(0, 1) if batch_first else x
    initial = [s.moveaxis(0, 1) if s and batch_first else s for s in initial]

    outputs, finals = [], []
    functions, each = _functions(node), len(_DEFAULTS[node.op])
    for direction, backward in enumerate(backwards):
        weight, again, bias, peephole, *state = (
            part and arrays.unstack(part, 0)[direction]
            for part in (
                weights,
                recurrents,
                biases,
                peepholes,
                *initial[: 1 + (node.op == "LSTM")],
            )
        )
        assert weight and again
        input_bias, recurrent_bias = _parts(bias, 2, 0) if bias else (None, None)
        cell = _Cell(node, functions[direction * each :], again, recurrent_bias, peephole, prepare)
        zeros = arrays.broadcast(x.like(0), (x.shape[1], again.shape[1]))
        rows = arrays.unstack(arrays.dense(prepare(x), weight, input_bias), 0)
        step = getattr(cell, node.op.lower())
        output, final = _run(step, rows, [part or zeros for part in state], lengths, backward)
        outputs.append(output)
        finals.append(final)
    y = arrays.stack(outputs, 1)
    states = (arrays.stack(parts, int(batch_first)) for parts in zip(*finals, strict=True))
    return y.moveaxis(2, 0) if batch_first else y, *states


def _run(
    step: Callable[..., list[Tensor]],
    rows: list[Tensor],
    state: list[Tensor],
    lengths: Tensor | None,
    backward: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Past its own length, a batch entry keeps its state and puts out zeros."""
    outputs = {}
    for time in range(len(rows))[:: -1 if backward else 1]:
        new = step(rows[time], *state)
        outputs[time] = new[0]
        if lengths and (lengths.array is None or lengths.array.min() <= time):
            live = lengths.reshape(-1, 1) > time
            new = [where(live, *pair) for pair in zip(new, state, strict=True)]
            outputs[time] = where(live, new[0], 0)
        state = new
    return arrays.stack([outputs[time] for time in sorted(outputs)], 0), state


def _functions(node: Node) -> list[Callable[[Tensor], Tensor]]:
    """Those of all directions. One that has an alpha or a beta takes the next from its list."""
    stated = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions: list[Callable[[Tensor], Tensor]] = []
    for name in node.get("activations") or _DEFAULTS[node.op] * 2:
        function = activation(name)
        parameters = [next(*pair) for pair in zip(stated, function.defaults, strict=False)]
        functions.append(functools.partial(function, node, parameters))
    return functions
