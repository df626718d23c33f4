"""Random ONNX graphs over a batch `B` and two lengths, written as exporters write them."""

from dataclasses import dataclass, replace

import numpy as np

from tests.frontend.onnx_files import write

BOUNDS = {"B": 3, "S": 70, "T": 37}
END = 2**63 - 1


@dataclass(frozen=True)
class Value:
    """A float tensor (batch, length, channels)."""

    name: str
    channels: int


class Writer:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.lines, self.weights = [], {}

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def const(self, value, dtype="int64"):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value, dtype)
        return name

    def weight(self, *shape):
        return self.const(self.rng.uniform(-1.5, 1.5, shape) / np.sqrt(shape[0]), "float32")

    def __call__(self, op, *inputs):
        """A list among the inputs is an int64 constant, and a float a float32 one."""
        names = [
            x if isinstance(x, str) else self.const(x, "float32" if type(x) is float else "int64")
            for x in inputs
        ]
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def extent(self, x, axis):
        return self("Gather", self("Shape", x), [axis])

    def vector(self, *extents):
        return self("Concat<axis=0>", *(n if isinstance(n, str) else [n] for n in extents))

    def reshape(self, x, *shape):
        return self("Reshape<allowzero=1>", x, self.vector(*shape))

    def save(self, folder, signature, outputs):
        text = f"graph ({signature}) => ({', '.join(outputs)}) {{ {' '.join(self.lines)} }}"
        return write(folder, text, **self.weights)


def dense(w, x, y=None, units=None):
    units = units or w.choose(5, 16, 40, 72)
    return Value(w("Add", w("MatMul", x.name, w.weight(x.channels, units)), w.weight(units)), units)


def feed_forward(w, x, y):
    hidden = dense(w, x)
    hidden = replace(hidden, name=w(w.choose("Relu", "Gelu", "Tanh"), hidden.name))
    return replace(x, name=w("Add", x.name, dense(w, hidden, units=x.channels).name))


def layer_norm(w, x, y):
    return replace(x, name=w("LayerNormalization", x.name, *(w.weight(x.channels) for _ in "ab")))


def softmax_over_length(w, x, y):
    if w.choose(True, False):
        return replace(x, name=w("Softmax<axis=1>", x.name))
    turned = w("Softmax<axis=2>", w("Transpose<perm=[0,2,1]>", x.name))
    return replace(x, name=w("Transpose<perm=[0,2,1]>", turned))


def pooled(w, x, y):
    op = w.choose("ReduceMean", "ReduceMax", "ReduceSum")
    summary = w(op, x.name, w.choose([1], [1, 2], [0, 1]))
    return replace(x, name=w("Sub", x.name, w("Tanh", summary)))


def attention(w, x, y):
    groups, sharing, depth = w.choose(1, 2), w.choose(1, 1, 3), w.choose(16, 32)
    heads, source = groups * sharing, w.choose(x, y)
    batch, queries, keys = w.extent(x.name, 0), w.extent(x.name, 1), w.extent(source.name, 1)

    def split(value, length, count):
        rows = w.reshape(dense(w, value, units=count * depth).name, batch, length, count, depth)
        return w("Transpose<perm=[0,2,1,3]>", rows)

    def repeated():
        wide = w.vector(batch, groups, sharing, keys, depth)
        spread = w("Expand", w("Unsqueeze", split(source, keys, groups), [2]), wide)
        return w.reshape(spread, batch, heads, keys, depth)

    scores = w("MatMul", split(x, queries, heads), w("Transpose<perm=[0,1,3,2]>", repeated()))
    scores = w("Mul", scores, depth**-0.5)
    mask = w.choose(None, "padding", "causal")
    if mask == "padding":
        per_key = w("Gather<axis=2>", source.name, 0)
        scores = w("Add", scores, w("Unsqueeze", per_key, [1, 2]))
    elif mask == "causal":  # the first query sees nothing
        lowest = w("Expand", -np.inf, w.vector(queries, keys))
        scores = w("Add", scores, w("Trilu", lowest))
    weights = w("Softmax", scores)
    if mask == "causal":
        weights = w("Where", w("IsNaN", weights), 0.0, weights)
    mixed = w("Transpose<perm=[0,2,1,3]>", w("MatMul", weights, repeated()))
    return Value(w.reshape(mixed, batch, queries, heads * depth), heads * depth)


def products(w, x, y):
    other = dense(w, y, units=x.channels).name
    scores = w("Tanh", w("MatMul", x.name, w("Transpose<perm=[0,2,1]>", other)))
    return replace(y, name=w("Mul", w("MatMul", scores, y.name), 0.2))


def joined(w, x, y):
    pieces = [x.name, dense(w, y, units=x.channels).name][:: w.choose(1, -1)]
    return replace(x, name=w("Concat<axis=1>", *pieces))


def sliced(w, x, y):
    start, end, step = w.choose(
        (1, END, 1), (0, -1, 1), (-3, END, 1), (0, 20, 1), (1, END, 2), (-1, -END, -1)
    )
    return replace(x, name=w("Slice", x.name, [start], [end], [1], [step]))


def rotated(w, x, y):
    cut = x.channels // 2
    low, high = (w("Slice", x.name, [a], [b], [2]) for a, b in ((0, cut), (cut, END)))
    return replace(x, name=w("Add", x.name, w("Concat<axis=2>", w("Neg", high), low)))


def positions(w, x, y):
    length = w.extent(x.name, 1)
    if w.choose(True, False):
        return replace(x, name=w("Add", x.name, w("Slice", w.weight(600, 1), [0], length)))
    numbers = w("Cast<to=1>", w("Range", 0, w("Squeeze", length), 1))
    return replace(x, name=w("Add", x.name, w("Unsqueeze", w("Sin", numbers), [1])))


def lengthened(w, x, y):
    if w.choose(True, False):
        return replace(x, name=w("Pad", x.name, [0, 1, 0, 0, 2, 0]))
    return replace(x, name=w("Tile", x.name, [1, 2, 1]))


def running_sum(w, x, y):
    return replace(x, name=w("Tanh", w("CumSum", x.name, 1)))


LAYERS = (
    *(dense, feed_forward, layer_norm, softmax_over_length, pooled, attention, products),
    *(joined, sliced, rotated, positions, lengthened, running_sum),
)


def random_model(folder, seed, layers):
    """The layers in a random order, of which some show their results."""
    w = Writer(seed)
    x, y = Value("x", w.choose(3, 16, 20)), Value("y", 16)
    signature = f"float[B, S, {x.channels}] x, float[B, T, 16] y"
    channels, outputs = x.channels, []
    for number in w.rng.permutation(len(layers)):
        x = layers[number](w, x, y)
        outputs += [x.name] * w.choose(0, 0, 1)
    return w.save(folder, signature, dict.fromkeys([*outputs, x.name])), channels


def random_inputs(seed, channels, count):
    """Inputs at the bounds, with each dimension empty, and at `count` other lengths, shuffled."""
    rng = np.random.default_rng(seed)
    lengths = [tuple(BOUNDS.values()), (1, 1, 1), (0, 5, 3), (2, 0, 3), (2, 5, 0), (1, 2, 37)]
    lengths += [[rng.integers(1, n + 1) for n in BOUNDS.values()] for _ in range(count)]
    for batch, first, second in rng.permutation(lengths):
        shapes = {"x": (batch, first, channels), "y": (batch, second, 16)}
        yield {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
