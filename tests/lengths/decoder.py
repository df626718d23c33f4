"""A small decoder as Optimum exports one: grouped heads, caches, and a tied embedding."""

import numpy as np
import onnx

from tests.lengths.graphs import END, Value, Writer, dense

WORDS, WIDTH, GROUPS, SHARING, DEPTH, POSITIONS = 83, 32, 2, 3, 16, 60
BOUNDS = {"batch": 2, "new": 24, "past": 48}
CACHES = {f"present.{part}": f"past_key_values.{part}" for part in ("key", "value")}


def decoder(folder):
    w, heads = Writer(0), GROUPS * SHARING
    words = w.const(w.rng.normal(size=(WORDS, WIDTH)), "float32")
    batch, new = w.extent("input_ids", 0), w.extent("input_ids", 1)
    past = w.extent("past_key", 2)
    total = w("Add", past, new)
    places = w("Slice", w.const(w.rng.normal(size=(POSITIONS, WIDTH)), "float32"), past, total)
    x = Value(w("Add", w("Gather", words, "input_ids"), places), WIDTH)

    def split(count):
        rows = w.reshape(dense(w, x, units=count * DEPTH).name, batch, new, count, DEPTH)
        return w("Transpose<perm=[0,2,1,3]>", rows)

    def cached(part):
        w.lines.append(f"present_{part} = Concat<axis=2>(past_{part}, {split(GROUPS)})")
        wide = w.vector(batch, GROUPS, SHARING, total, DEPTH)
        spread = w("Expand", w("Unsqueeze", f"present_{part}", [2]), wide)
        return w.reshape(spread, batch, heads, total, DEPTH)

    scores = w("MatMul", split(heads), w("Transpose<perm=[0,1,3,2]>", cached("key")))
    keys = w("Range", 0, w("Squeeze", w.extent("attention_mask", 1)), 1)
    earlier = w("LessOrEqual", keys, w("Unsqueeze", "position_ids", [1, 3]))
    seen = w("And", earlier, w("Unsqueeze", w("Cast<to=9>", "attention_mask"), [1, 2]))
    mask = w("Slice", w("Where", seen, 0.0, -np.inf), [0, 0], w.vector(END, total), [2, 3])
    weights = w("Softmax", w("Add", scores, mask))
    weights = w("Where", w("IsNaN", weights), 0.0, weights)
    mixed = w("Transpose<perm=[0,2,1,3]>", w("MatMul", weights, cached("value")))
    y = dense(w, Value(w.reshape(mixed, batch, new, heads * DEPTH), heads * DEPTH), units=WIDTH)
    w.lines.append(f"logits = MatMul({y.name}, {w('Transpose', words)})")
    inputs = "int64[batch, new] input_ids, int64[batch, all] attention_mask, "
    inputs += "int64[batch, new] position_ids"
    inputs += "".join(f", float[batch, {GROUPS}, past, {DEPTH}] past_{p}" for p in ("key", "value"))
    return _with_optimums_names(w.save(folder, inputs, ["logits", "present_key", "present_value"]))


def _with_optimums_names(path):
    names = {f"past_{p}": f"past_key_values.{p}" for p in ("key", "value")}
    names |= {f"present_{p}": f"present.{p}" for p in ("key", "value")}
    model = onnx.load(path)
    for port in (*model.graph.input, *model.graph.output):
        port.name = names.get(port.name, port.name)
    for ends in (ends for node in model.graph.node for ends in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    onnx.save(model, path)
    return path


def step_inputs(rng, batch, past, new):
    """Without the caches. In a batch of two, the second row starts with padding."""
    mask = np.ones((batch, past + new), "int64")
    mask[1:, :2] = 0
    return {
        "input_ids": rng.integers(-WORDS, WORDS, (batch, new)),
        "attention_mask": mask,
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }


def empty_caches(batch):
    return dict.fromkeys(CACHES.values(), np.zeros((batch, GROUPS, 0, DEPTH), "float32"))
