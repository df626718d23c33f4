"""TFLite's arithmetic at each dtype's edges, against LiteRT's reference and default kernels."""

import contextlib

import numpy as np
import pytest

from tests.extremes.judging import Case, assert_right, each, folded, ours, share, tvms
from tests.extremes.operands import exact_mean, max_pooled, operands
from tests.frontend.tflite_files import RELU, RELU6, VALID, Writer
from tvm_ext.checking.peers import run_litert

DTYPES = ["float32", "int32", "int64", "bool"]  # narrower integers are quantized, and bit-exact
WINDOW = {"padding": VALID, "strideW": 1, "strideH": 1, "filterHeight": 2, "filterWidth": 3}
# By the word after a case's operands: the result's dtype, or the operator's options.
SETTINGS = {
    **{dtype: {"dtype": dtype} for dtype in ("bool", "float32", "int32")},
    "position": {"dtype": "int32", "options": "ArgMax", "outputType": 2},
    "least": {"dtype": "int32", "options": "ArgMin", "outputType": 2},
    "leaky": {"options": "LeakyRelu", "alpha": 0.1},
    "beta": {"options": "Softmax", "beta": 1.0},
    "window": {"options": "Pool2D", **WINDOW},
    **{
        name: {"options": name}
        for name in ("Add", "Cumsum", "Div", "Gelu", "Mul", "Reducer", "Sub")
    },
    "relu": {"options": "Add", "fusedActivationFunction": RELU},
    "relu6": {"options": "Mul", "fusedActivationFunction": RELU6},
}
CASES = [
    *each("# x", "ABS CEIL COS EXP FLOOR HARD_SWISH LOG LOGICAL_NOT LOGISTIC NEG RSQRT"),
    *each("# x", "SIGN SIN SQRT SQUARE TANH"),
    *each("# x", "RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ROUND", any_zero=True),
    Case("ELU x", atol=2e-7),
    Case("GELU x : Gelu", atol=2e-7),
    Case("LEAKY_RELU x : leaky"),
    *(Case(f"{name.upper()} a b : {name}") for name in ("Add", "Mul", "Sub")),
    *each("# a b", "ATAN2 BITWISE_XOR LOGICAL_AND LOGICAL_OR PRELU SQUARED_DIFFERENCE"),
    Case("ADD_N a b", numpy=lambda a, b, **_: a + b),  # LiteRT clamps an infinity
    Case("POW a b", kinds="f"),
    Case("DIV a d : Div"),
    *each("# a d", "FLOOR_DIV FLOOR_MOD"),
    Case("MAXIMUM a b", any_zero=True, numpy=lambda a, b, **_: np.maximum(a, b)),
    Case("MINIMUM a b", any_zero=True, numpy=lambda a, b, **_: np.minimum(a, b)),
    Case("ADD a b : relu", any_zero=True),
    Case("MUL a b : relu6", any_zero=True),
    *each("# a b : bool", "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"),
    *each("NOT_EQUAL # : bool", "a,b x,x", pinned=True),
    *each("CAST x : #", "bool float32"),
    Case("CAST whole : int32"),
    *each("# rows axis : Reducer", "REDUCE_ALL REDUCE_ANY REDUCE_PROD SUM"),
    Case("MEAN rows axis : Reducer", numpy=exact_mean),
    Case("REDUCE_MAX rows axis : Reducer", any_zero=True, numpy=lambda rows, **_: rows.max(1)),
    Case("REDUCE_MIN rows axis : Reducer", any_zero=True, numpy=lambda rows, **_: rows.min(1)),
    Case("ARG_MAX rows axis : position"),
    Case("ARG_MIN rows axis : least"),
    Case("CUMSUM rows axis : Cumsum", any_zero=True),
    Case("TOPK_V2 rows three", kinds="i"),  # its order is undefined once a NaN is there
    Case("SOFTMAX rows : beta"),
    Case("LOG_SOFTMAX rows"),
    Case("AVERAGE_POOL_2D image : window"),
    Case(
        "MAX_POOL_2D image : window",
        any_zero=True,
        numpy=lambda image, **_: max_pooled(image.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1),
    ),
]


def channels_last(dtype):
    inputs = operands(dtype)
    return inputs | {"image": np.ascontiguousarray(inputs["image"].transpose(0, 2, 3, 1))}


def model(cases, inputs):
    writer, dtype = Writer(), inputs["x"].dtype.name
    slots = {name: writer.input(x.shape, dtype, name=name) for name, x in inputs.items()}
    slots |= {"axis": writer.const(1), "three": writer.const(3)}
    for case in cases:
        call, _, setting = case.line.partition(" : ")
        name, *names = call.replace(",", " ").split()
        settings = {"dtype": [dtype, "int32"] if name == "TOPK_V2" else dtype}
        writer.op(name, [slots[n] for n in names], **settings | SETTINGS.get(setting, {}))
    return writer


def references(case, inputs):
    """For each output, what each reference gives. Nothing if the runtime lacks this dtype."""
    found, content = [], model([case], inputs).content()
    for kernels in ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN"):
        with contextlib.suppress(RuntimeError, ValueError):
            found.append(run_litert(content, inputs, kernels))
    if found and case.numpy:
        with np.errstate(all="ignore"):
            found.append([case.numpy(**inputs)])
    return [(case, values) for values in zip(*found, strict=True)]


def test_the_runtime_runs_every_case_on_some_dtype():
    some = [channels_last(dtype) for dtype in DTYPES]

    assert [case.line for case in CASES if not any(references(case, x) for x in some)] == []


@pytest.mark.parametrize("way", [ours, tvms, folded])
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_at_the_edges(tmp_path, dtype, way):
    inputs = channels_last(dtype)
    turn = DTYPES.index(dtype) + 4 * (way is ours) + 2 * (way is tvms)
    cases = share(CASES, dtype, way, every=1 if dtype == "bool" else 7, turn=turn)
    expected = [output for case in cases for output in references(case, inputs)]

    path = model(dict.fromkeys(case for case, _ in expected), inputs).save(tmp_path)

    assert_right(path, way, inputs, expected)
