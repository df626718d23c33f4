"""One line of ONNX for each way in which an operator can meet a free batch or length."""

import re

import numpy as np

from tests.frontend.onnx_files import floats, write
from tests.lengths.support import assert_matches_at_all, assert_same, compiled, on_the_vm, peer

BOUNDS = {"B": 3, "S": 40}
SIGNATURE = (
    "float[B, S, 8] x, float[B, 4, S] w, float[B, 4, 6, S] p, float[B, 4, 6, 6] f, "
    "int64[B, S] i, bool[B, S] m"
)
WEIGHTS = {
    **{name: np.array(number) for name, number in {"zero": 0, "one": 1, "five": 5}.items()},
    **{f"v{n}": np.array([n]) for n in (0, 1, 2, 3)},
    "last": np.array([-1]),
    "end": np.array([2**63 - 1]),
    "four": np.array([4]),
    "fifty": np.array([50]),
    "rows": floats(99, 8),
    **{name: np.float32(number) for name, number in {"half": 0.5, "minus": -1, "two": 2}.items()},
    "byte": np.uint8(128),
    "pair": np.float32([0, 1]),
    "steps": np.array([0, 3, 48]),
    "halves": np.array([3, 5]),
    "margins": np.array([0, 1, 0, 0, 2, 0]),
    "double": np.float32([1, 1, 2, 2]),
    "c4": floats(4),
    "p4": abs(floats(4)) + 1,
    "c8": floats(8),
    "table": floats(5, 8),
    "k1": floats(6, 4, 3),
    "d1": floats(4, 1, 3),
    "k2": floats(6, 4, 3, 3),
    "d2": floats(4, 1, 3, 3),
    "g2": floats(6, 2, 1, 3),
    "long": floats(4, 2, 35),
    "t1": floats(4, 2, 4),
    "lw": floats(1, 12, 48),
    "lr": floats(1, 12, 3),
}
LINES = """
Erf(x)
Cos(x)
Abs(x)
Sign(x)
Round(x)
IsNaN(x)
Softplus(x)
PRelu(x, c8)
LogSoftmax<axis=1>(x)
LogSoftmax(x)
Hardmax<axis=1>(x)
ArgMax<axis=1>(x)
ArgMin<axis=2, select_last_index=1>(x)
ArgMin<axis=1, select_last_index=1>(x)
ReduceL2(x, v1)
ReduceLogSumExp(x, v1)
ReduceProd(x, v1)
ReduceSum(i, v1)
ReduceMax(m, v1)
LpNormalization<axis=1>(x)
InstanceNormalization(w, c4, c4)
GroupNormalization<num_groups=2>(w, c4, c4)
BatchNormalization(w, c4, c4, c4, p4)
MeanVarianceNormalization(p)
LRN<size=3>(f)
CumSum<exclusive=1>(i, one)
CumSum<reverse=1>(x, one)
Gather(table, i)
Gather<axis=1>(x, zero)
Gather<axis=1>(x, last)
GatherElements<axis=2>(x, Unsqueeze(i, v2))
GatherND(table, Unsqueeze(i, v2))
GatherND<batch_dims=2>(x, Unsqueeze(i, v2))
ScatterElements<axis=2>(x, Unsqueeze(i, v2), ReduceMax(x, v2))
OneHot(i, five, pair)
Where(Unsqueeze(m, v2), x, half)
Cast<to=1>(Not(m))
2:Split<axis=2>(x, halves)
Flatten<axis=2>(x)
Flatten<axis=1>(x)
Squeeze(ReduceMin(x, v1), v1)
Pad(x, margins)
Pad<mode="edge">(x, margins)
Pad<mode="reflect">(x, margins)
Pad<mode="wrap">(x, margins)
Trilu<upper=0>(x)
ConstantOfShape(Shape(x))
Shape(x)
Size(x)
Div(x, Sqrt(Cast<to=1>(Gather(Shape(x), one))))
Einsum<equation="bsd,btd->bst">(x, x)
MatMul(w, x)
Gemm<transB=1>(Flatten<axis=2>(x), table)
2:TopK<axis=2>(x, v3)
2:TopK<axis=1>(x, v1)
DequantizeLinear(QuantizeLinear(x, half, byte), half, byte)
3:DynamicQuantizeLinear(x)
GlobalAveragePool(p)
GlobalMaxPool(w)
MaxPool<kernel_shape=[2,2], strides=[2,2]>(f)
AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(f)
Resize(f, "", double)
Resize<mode="linear">(f, "", double)
DepthToSpace<blocksize=2>(f)
SpaceToDepth<blocksize=2>(f)
ConvTranspose(f, d2)
LSTM<hidden_size=3>(Transpose<perm=[1,0,2]>(Reshape(f, steps)), lw, lr)
Conv<pads=[1,1]>(w, k1)
Conv<strides=[2], dilations=[2], pads=[3,1]>(w, k1)
Conv<group=4, pads=[2,0]>(w, d1, c4)
Conv<pads=[1,1,1,1], strides=[2,1]>(p, k2)
Conv<group=4, pads=[1,1,1,1]>(p, d2)
Conv<group=2, pads=[17,17]>(w, long)
Conv<group=2, auto_pad="SAME_UPPER">(p, g2)
Conv<auto_pad="SAME_UPPER", strides=[2]>(w, k1)
ConvTranspose<strides=[2], pads=[1,1]>(w, t1)
MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)
MaxPool<kernel_shape=[3], pads=[1,1]>(w)
AveragePool<kernel_shape=[3,2], strides=[3,2]>(p)
AveragePool<kernel_shape=[3], pads=[1,1]>(w)
Resize(p, "", double)
DepthToSpace<blocksize=2>(p)
EyeLike<k=1>(i)
Range(minus, Cast<to=1>(Gather(Shape(x), one)), two)
Sub(Slice(x, v1, end, v1), Slice(x, v0, last, v1))
Add(MatMul(x, Transpose<perm=[0,2,1]>(x)), Cast<to=1>(Equal(Unsqueeze(i, v2), Unsqueeze(i, v1))))
""".strip().splitlines()


def inputs(batch, length):
    rng = np.random.default_rng([batch, length])
    shapes = {"x": (length, 8), "w": (4, length), "p": (4, 6, length), "f": (4, 6, 6)}
    arrays = {name: floats(batch, *shape) for name, shape in shapes.items()}
    numbers = rng.integers(0, 5, (batch, length))
    return arrays | {"i": numbers, "m": numbers > 2}


def model_of(folder, lines):
    """Calls may be nested. A line that starts with `3:` has three outputs."""
    body, outputs = [], []
    for line in lines:
        count, call = re.fullmatch(r"(?:(\d):)?(.*)", line).groups("1")
        while (inner := re.search(r"\w+(<[^(]*>)?\([^()]*\)", call)[0]) != call:
            body.append(f"inner{len(body)} = {inner}")
            call = call.replace(inner, f"inner{len(body) - 1}")
        names = [f"{re.match('[A-Za-z]+', call)[0]}_{len(outputs) + n}" for n in range(int(count))]
        outputs += names
        body.append(f"{', '.join(names)} = {call}")
    text = f"lines ({SIGNATURE}) => ({', '.join(outputs)}) {{ {'  '.join(body)} }}"
    return write(folder, text, **WEIGHTS)


def test_in_a_library(tmp_path):
    model = model_of(tmp_path, LINES)
    feeds = [inputs(*lengths) for lengths in [(2, 5), (3, 40), (1, 3), (2, 18)]]
    assert_matches_at_all(model, compiled(model, BOUNDS)[0], feeds)


def test_lengths_that_the_model_works_out_for_itself(tmp_path):
    """A speech encoder's: after two strides, and in the middle of a table of relative positions."""
    length, strided = "Shape<start=2>(w)", "Conv<group=4, strides=[2], pads=[1,1]>"
    around = f"Slice(rows, Add(Sub(fifty, {length}), v1), Add(fifty, {length}), v0)"
    lines = [
        f"Reshape({strided}({strided}(w, d1), d1), "
        f"Concat<axis=0>(v0, four, Add(Div(Sub({length}, v1), four), v1)))",
        f"Add(x, Slice({around}, v0, Add(Div(Shape<end=1>({around}), v2), v1), v0))",
    ]
    model = model_of(tmp_path, lines)
    feeds = [inputs(*lengths) for lengths in [(2, 5), (3, 40), (1, 1), (2, 18)]]
    assert_matches_at_all(model, compiled(model, BOUNDS)[0], feeds)


def test_on_the_vm_where_tvm_has_no_shape_function_or_no_kernel(tmp_path):
    lines = ["Erf(x)", "DepthToSpace<blocksize=2>(p)", "Conv<pads=[1,1]>(w, k1)"]
    model = model_of(tmp_path, lines)
    machine = on_the_vm(model)
    for lengths in (2, 5), (1, 50):
        assert_same(peer(model)(inputs(*lengths)), machine(inputs(*lengths)))
