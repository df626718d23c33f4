"""Load seeded mutations of a file, under caps on time and memory. Run as a process of its own:

    python -m tests.frontend.mutations FILE COUNT [FIRST_SEED]

It prints each seed before it tries it, and ends abnormally on anything but a result or an `Error`.
"""

import contextlib
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import onnx
from ai_edge_litert import schema_py_generated as schema

import tvm_ext
from tests.frontend.tflite_files import Writer
from tvm_ext.frontend.formats import Format, identify

ABSURD = [0, -1, -7, 2, 1000, 2**16, 2**24, 2**31 - 1, -(2**31)]


def absurd_onnx(content, rng):
    model = onnx.ModelProto.FromString(content)
    graph, number = model.graph, rng.choice([*ABSURD, 2**62])
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(a.t for a in attributes if a.HasField("t"))]
    lists = [a.ints for a in attributes] + [t.dims for t in tensors]
    target = rng.choice(
        [
            *(numbers for numbers in lists if numbers),
            *(a for a in attributes if a.HasField("i")),
            *(t for t in tensors if t.data_type == t.INT64 and t.raw_data),
            *graph.input[0].type.tensor_type.shape.dim,
        ]
    )
    if isinstance(target, onnx.AttributeProto):
        target.i = number
    elif isinstance(target, onnx.TensorProto):
        target.raw_data = target.raw_data[:-8] + number.to_bytes(8, "little", signed=True)
    elif isinstance(target, onnx.TensorShapeProto.Dimension):
        target.dim_value = number
    else:
        target[rng.randrange(len(target))] = number
    return model.SerializeToString()


def absurd_tflite(content, rng):
    m = Writer()
    m.model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph, number = m.model.subgraphs[0], rng.choice(ABSURD)
    tensor, options = rng.choice(graph.tensors), rng.choice(graph.operators).builtinOptions
    fields = re.findall(r"stride\w*|dilation\w*|filter\w*|axis|block\w*", " ".join(dir(options)))
    buffer = m.model.buffers[tensor.buffer]
    if fields and rng.random() < 0.5:
        setattr(options, rng.choice(fields), number)
    elif tensor.type == schema.TensorType.INT32 and buffer.data is not None:
        buffer.data = [*buffer.data[:-4], *number.to_bytes(4, "little", signed=True)]
    else:
        tensor = rng.choice([tensor, graph.tensors[graph.inputs[0]]])
        tensor.shape = [rng.choice([n, number]) for n in [*tensor.shape, 1][: rng.choice([-1, 9])]]
    return m.content()


def absurd_text(content, rng):
    found = rng.choice(list(re.finditer(rb"(?<![\w.%])\d+", content)))
    return content[: found.start()] + b"%d" % rng.choice(ABSURD) + content[found.end() :]


def mutated(content, seed):
    rng = random.Random(seed)
    if seed % 5 == 0:
        return content[: rng.randrange(len(content))]
    if seed % 5 in (1, 2):
        changed = bytearray(content)
        for _ in range(rng.choice([1, 2, 8])):
            changed[rng.randrange(len(changed))] ^= rng.choice([1, 2, 4, 8, 16, 32, 64, 128, 255])
        return changed
    absurd = {Format.ONNX: absurd_onnx, Format.TFLITE: absurd_tflite, Format.RELAY: absurd_text}
    return absurd[identify(content)](content, rng)


def main(source, count, first=0):
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    content, loaded = Path(source).read_bytes(), 0
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(f"{source}.data", folder)
        for seed in range(int(first), int(first) + int(count)):
            print(f"seed {seed}", flush=True)
            (path := Path(folder, "mutant")).write_bytes(mutated(content, seed))
            signal.setitimer(signal.ITIMER_PROF, 20)  # CPU seconds; the signal ends the process
            try:
                tvm_ext.load(path)
                loaded += 1
            except tvm_ext.Error as error:
                assert not re.search("MemoryError|enough memory|allocate", str(error)), error
    print(f"loaded {loaded}")


if __name__ == "__main__":
    main(*sys.argv[1:])
