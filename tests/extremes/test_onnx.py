"""ONNX's arithmetic at each dtype's edges, against ONNX Runtime and ONNX's reference."""

import contextlib
import re
import warnings

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from tests.extremes.judging import Case, assert_right, each, folded, ours, share, tvms
from tests.extremes.operands import exact_mean, log_softmax, max_pooled, operands
from tests.frontend.onnx_files import write
from tvm_ext.checking.peers import run_onnx_runtime

DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64", "bool"]
POOL = "Pool<kernel_shape=[2,3]>"
CASES = [
    *each("#(x)", "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Erf Exp Floor Gelu"),
    *each("#(x)", "HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Not Reciprocal Round"),
    *each("#(x)", "Sigmoid Sin Softplus Softsign Sqrt Tan ThresholdedRelu"),
    *each("#(x)", "Cosh Neg Sign Sinh Tanh", pinned=True),
    Case("Shrink(x)", kinds="f"),
    *each("#(x)", "Celu Elu Selu", atol=2e-7),
    *each("#(a, b)", "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less"),
    *each("#(a, b)", "LessOrEqual Mean Mul Or Pow PRelu Sub Sum Xor"),
    *each("#(a, d)", "Div Mod Mod<fmod=1>"),
    *each('BitShift<direction="#">(a, b)', "LEFT RIGHT"),
    *each("#", "Relu(x) Clip(x,zero,six) Max(a,b)", any_zero=True, pinned=True),
    *each("#", "Min(a,b) Add(x,zero) Clip(x,zero) Max(x,zero) Min(x,zero)", any_zero=True),
    *each("#", "Sub(zero,x) Div(x,six) Pow(x,two) Pow(x,half) Pow(x,zero) Where(truth,a,b)"),
    *each("#", "Mul(x,zero) Sub(x,x) Equal(x,x)", pinned=True),
    *each("#(x)", 'Gelu<approximate="tanh"> LeakyRelu<alpha=0.0> IsInf<detect_negative=0>'),
    *each("Cast<to=#>(x)", "1 9 10 11"),
    *each("Cast<to=#>(whole)", "2 7"),
    *each("Reduce#(rows, last)", "L1 Prod Sum SumSquare"),
    *each("Reduce#(rows, last)", "L2 LogSum LogSumExp", kinds="f"),
    Case("ReduceMean<keepdims=0>(rows, last)", pinned=True, numpy=exact_mean),
    Case("ReduceMax(rows, last)", any_zero=True, pinned=True),
    Case("ReduceMin(rows, last)", any_zero=True),
    *each("#(rows)", "ArgMax<axis=1> ArgMin<axis=1,select_last_index=1>", pinned=True),
    *each("#(rows)", "ArgMin<axis=1> ArgMax<axis=0,select_last_index=1>"),
    *each("#(rows)", "Softmax Hardmax"),
    Case("LogSoftmax(rows)", numpy=log_softmax),
    *each("#", "CumSum(rows,axis) TopK(rows,three) TopK<largest=0>(rows,three)"),
    *each("#(image)", f"Average{POOL} GlobalAveragePool"),
    Case("GlobalMaxPool(image)", any_zero=True),
    Case(f"Max{POOL}(image)", any_zero=True, numpy=lambda image, **_: max_pooled(image)),
    *each('ScatterElements<reduction="#">(a, own, b)', "add mul max min", any_zero=True),
    *each('ScatterND<reduction="#">(a, each, b)', "max min", any_zero=True),
    # Moves must not be made of sums or products.
    *each(
        "#", 'Trilu(a) Pad<mode="reflect">(a,pads) Resize(a,"",twice) Einsum<equation="ii->i">(a)'
    ),
    # What a simplifier would make of these is right for real numbers only.
    Case("LessOrEqual(x, x)"),
    Case("t = Less(a, b); Not(t)", pinned=True),
    *each("t = #(a, b); Not(t)", "Equal GreaterOrEqual"),
    Case("t = Less(a, b); Where(t, a, b)"),
    Case("t = Greater(a, b); u = Not(t); Where(u, a, b)"),
    Case("t = Add(a, b); Sub(t, b)"),
    Case("t = Max(a, b); Less(t, six)"),
    Case("t = Mul(a, b); Equal(t, zero)", kinds="f"),
    Case("t = Neg(x); Neg(t)"),
    Case("t = Relu(x); Greater(t, zero)"),
    Case("t = Relu(x); Min(t, six)", any_zero=True),
    # In the registers of a kernel.
    Case("t = Conv<group=CHANNELS>(image, ones); Clip(t, zero, six)", any_zero=True),
    Case(
        f"t = Conv<group=CHANNELS>(image, ones); Max{POOL}(t)",
        any_zero=True,
        numpy=lambda image, **_: max_pooled(image),
    ),
]


def model(folder, cases, inputs):
    dtype, channels = inputs["x"].dtype, inputs["image"].shape[1]
    kind = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    signature = ", ".join(f"{kind}{list(value.shape)} {name}" for name, value in inputs.items())
    body, outputs = [], []
    for n, case in enumerate(cases):
        line = re.sub(r"\b[tu]\b", rf"\g<0>{n}", case.line).replace("CHANNELS", str(channels))
        *before, last = line.split(";")
        outputs.append(f"y{n}, z{n}" if "TopK" in last else f"y{n}")
        body += [*before, f"{outputs[-1]} = {last}"]
    numbers = {"zero": 0, "half": 0.5, "two": 2, "six": 6, "ones": np.ones((channels, 1, 1, 1))}
    each_row = np.arange(len(inputs["x"]))[:, None]
    return write(
        folder,
        f"cases ({signature}) => ({', '.join(outputs)}) {{ {' '.join(body)} }}",
        **{name: np.asarray(value).astype(dtype) for name, value in numbers.items()},
        **{"last": [-1], "axis": 1, "three": [3], "truth": np.arange(len(inputs["x"])) % 2 == 0},
        **{"each": each_row, "own": each_row.repeat(len(each_row), 1)},
        **{"pads": [0, 1, 1, 0], "twice": np.float32([2, 2])},
    )


def references(folder, case, inputs):
    """For each output, what each reference gives. Nothing if the runtime lacks this dtype."""
    path = model(folder, [case], inputs)
    try:
        found = [run_onnx_runtime(path, inputs)]
    except (ort.InvalidGraph, ort.NotImplemented, ort.Fail, ort.RuntimeException):
        return []
    if case.numpy:
        found.append([case.numpy(**inputs)])
    else:
        with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found.append(ReferenceEvaluator(str(path)).run(None, inputs))
    return [(case, values) for values in zip(*found, strict=True)]


def test_the_runtime_runs_every_case_on_some_dtype(tmp_path):
    some = [operands(dtype) for dtype in ("float32", "uint8", "bool")]

    assert [c.line for c in CASES if not any(references(tmp_path, c, x) for x in some)] == []


@pytest.mark.parametrize("way", [ours, tvms, folded])
@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_at_the_edges(tmp_path, dtype, way):
    every = {"float32": 1 if way is ours else 9, "float16": 29, "float64": 29, "bool": 1}
    turn = DTYPES.index(dtype) + 4 * (way is ours) + 2 * (way is tvms)
    inputs = operands(dtype)
    cases = share(CASES, dtype, way, every=every.get(dtype, 13), turn=turn)
    expected = [output for case in cases for output in references(tmp_path, case, inputs)]

    path = model(tmp_path, dict.fromkeys(case for case, _ in expected), inputs)

    assert_right(path, way, inputs, expected)
