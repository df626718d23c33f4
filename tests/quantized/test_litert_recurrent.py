"""The 8-bit recurrent layers against LiteRT."""

import pytest

from tests.frontend.tflite_files import RELU, TANH, Writer, assert_matches_litert
from tests.frontend.tflite_models import state


@pytest.mark.parametrize("extras", [False, True], ids=["no input gate", "everything"])
def test_lstm(extras, tmp_path):
    m, batch, cells = Writer(), 64, 16

    def weights(*shape, dtype="int8", scale=0.004):
        return m.weights(*shape, dtype=dtype, grid=(scale * m.rng.uniform(0.5, 1), 0))

    def gates(*shape, **fields):
        return [weights(*shape, **fields) if gate or extras else -1 for gate in range(4)]

    hidden = (0.0071, -9)
    operands = [m.input((batch, 2, 16), "int8", (0.02, 5)), *gates(cells, 16), *gates(cells, cells)]
    operands += [weights(cells, dtype="int16", scale=3e-5) if extras else -1 for _ in range(3)]
    operands += gates(cells, dtype="int32")
    operands += [weights(cells, cells), weights(cells, dtype="int32")] if extras else [-1, -1]
    operands += [state(m, batch, cells, dtype="int8", grid=hidden)]
    operands += [state(m, batch, cells, dtype="int16", grid=(2**-11, 0))]
    operands += gates(cells, dtype="int16", scale=3e-5) if extras else []
    fields = {"fusedActivationFunction": TANH, "cellClip": 0.9, "projClip": 0.5}
    name, options = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM"
    m.op(name, operands, "int8", hidden, options, **fields)
    inner = [m.tensor((), "int16", (m.rng.uniform(2e-4, 4e-4), 0)) for _ in range(4)]
    m.graph.operators[-1].intermediates = [*inner, m.tensor((), "int8", hidden)]
    assert_matches_litert(m.save(tmp_path), runs=300)


def test_basic_lstm_and_svdf(tmp_path):
    m, unit, cell = Writer(), (1 / 128, 128), (2**-11, 0)
    operands = [m.input((9, 5), "uint8", unit), m.input((9, 4), "uint8", unit)]
    operands += [m.weights(16, 9, dtype="uint8", grid=(0.011, 120))]
    operands += [
        m.weights(16, dtype="int32", grid=(0.011 / 128, 0)),
        m.input((9, 4), "int16", cell),
    ]
    m.op(
        "LSTM",
        operands,
        ["uint8", "int16"] * 2,
        cell,
        "LSTM",
        kernelType=1,
        fusedActivationFunction=TANH,
    )
    operands = [m.input((7, 8), "int8", (0.05, 3)), m.weights(6, 8, dtype="int8", grid=(0.01, 0))]
    operands += [m.const(m.rng.integers(-512, 512, (6, 3)), "int16", (0.002, 0))]
    operands += [m.weights(3, dtype="int32"), state(m, 7, 18, dtype="int16", grid=(0.0013, 0))]
    for _ in range(2):
        m.op("SVDF", operands, "int8", (0.2, -7), "SVDF", rank=2, fusedActivationFunction=RELU)
    assert_matches_litert(m.save(tmp_path), runs=100)
