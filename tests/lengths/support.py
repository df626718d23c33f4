"""Running a library where any stray access shows, and holding it against ONNX Runtime."""

import ctypes
import math
import mmap

import numpy as np
import onnx
import onnxruntime
import tvm

import tvm_ext
from tvm_ext.runtime import Session
from tvm_ext.runtime.context import Context
from tvm_ext.runtime.interface import MESSAGE_BYTES, MOST_AXES, TENSOR, Options
from tvm_ext.runtime.library import Library

_LIBC = ctypes.CDLL(None)


def compiled(path, up_to, target=None, shapes=None):
    """The library's path, and the report of its build."""
    mod, _ = tvm_ext.load(path, shapes=shapes, up_to=up_to)
    with tvm.transform.PassContext(opt_level=3, instruments=[report := tvm_ext.Report()]):
        tvm_ext.build_standalone(mod, library := path.with_name("model.so"), target)
    return library, report.to_dict()


def on_the_vm(path):
    mod = tvm_ext.optimize(tvm_ext.load(path)[0], "llvm")
    with tvm.transform.PassContext(disabled_pass=tvm_ext.transform.UNSAFE_STOCK_PASSES):
        machine = tvm.runtime.vm.VirtualMachine(tvm.relay.vm.compile(mod, "llvm"), tvm.cpu())
    names = [output.name for output in onnx.load(path).graph.output]

    def run(inputs):
        result = machine.run(**inputs)
        fields = result if names[1:] else [result]
        return {name: field.numpy() for name, field in zip(names, fields, strict=True)}

    return run


def peer(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(expected, actual, tolerance=2e-4):
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert actual[name].shape == want.shape, name
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(actual[name], want, 0, tolerance * scale, err_msg=name)


def fenced(shape, dtype):
    """An array of NaN bits that ends where an unreadable page begins."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    room = -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    memory[:] = 255
    assert not _LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + room), mmap.PAGESIZE, 0)
    return memory[room - size_bytes : room].view(dtype).reshape(shape)


def run_poisoned(path, inputs, shapes):
    """One run through the C interface, on fenced buffers and an arena full of NaN.

    Returns the error's message, and outputs of these shapes.
    """
    library = Library(str(path))
    functions, message = library.functions, ctypes.create_string_buffer(MESSAGE_BYTES)
    arena = fenced([Context(library, 1, None).options.arena_bytes], "uint8")
    context = ctypes.c_void_p()
    assert not functions["create"](Options(1, arena.ctypes.data, arena.size), context, message)
    given = [fenced(inputs[name].shape, port.dtype) for name, port in library.inputs.items()]
    for array, name in zip(given, library.inputs, strict=True):
        array[...] = inputs[name]
    outputs = {name: fenced(shapes[name], port.dtype) for name, port in library.outputs.items()}
    functions["run"](context, _tensors(given), _tensors(outputs.values()), message)
    functions["destroy"](context)
    return message.value.decode(), outputs


def _tensors(arrays):
    rows = (
        (x.ctypes.data, x.nbytes, x.ndim, *x.shape, *[0] * (MOST_AXES - x.ndim)) for x in arrays
    )
    return ctypes.create_string_buffer(b"".join(TENSOR.pack(*row) for row in rows))


def assert_matches_at_all(model, library, feeds):
    """One session runs them in turn; each also runs alone, with the same bits."""
    reference, session = peer(model), Session(library, 2)
    for inputs in feeds:
        outputs = session.run(inputs)
        assert_same(reference(inputs), outputs)
        error, alone = run_poisoned(library, inputs, {n: x.shape for n, x in outputs.items()})
        assert not error
        assert_same(outputs, alone, 0)
