"""One context of a library, run on NumPy arrays."""

import ctypes
import math
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from tvm_ext.runtime.interface import MESSAGE_BYTES, MOST_AXES, TENSOR, Options, State
from tvm_ext.runtime.library import Library
from tvm_ext.support.errors import Error
from tvm_ext.support.text import printable

_ALIGNMENT = 64
_ZEROS = (0,) * MOST_AXES


class Context:
    """It serves one thread at a time. The GIL is released while the library computes."""

    def __init__(
        self,
        library: Library,
        threads: int,
        instruction_set: str | None,
        states: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._functions = library.functions
        self._message = ctypes.create_string_buffer(MESSAGE_BYTES)
        self._handle = ctypes.c_void_p()
        wish = None if instruction_set is None else instruction_set.encode()
        pairs = (State * len(states))(*(State(*pair) for pair in states))
        self._call("create", Options(threads, None, 0, wish, pairs, len(pairs)), self._handle)
        weakref.finalize(self, _destroy, library, self._handle).atexit = False
        self.options: Options = self._functions["options"](self._handle)
        self._inputs = ctypes.create_string_buffer(TENSOR.size * len(library.inputs))
        self._outputs = ctypes.create_string_buffer(TENSOR.size * len(library.outputs))
        ports = library.outputs.values()
        self._results = [(name, np.dtype(port.dtype)) for name, port in library.outputs.items()]
        is_fixed = all(port.shape == port.bounds for port in ports)
        self._fixed_shapes = [port.bounds for port in ports] if is_fixed else None

    def run(
        self, inputs: Iterable[tuple[int, np.ndarray]], wanted: Iterable[int]
    ) -> dict[str, np.ndarray]:
        """Inputs and outputs go by their positions, and those left out are states.

        The inputs are contiguous, and of the right dtypes and ranks.
        """
        for tensors in (self._inputs, self._outputs):
            ctypes.memset(tensors, 0, len(tensors))
        for number, x in inputs:
            fields = (x.ctypes.data, x.nbytes, x.ndim, *x.shape, *_ZEROS[x.ndim :])
            TENSOR.pack_into(self._inputs, number * TENSOR.size, *fields)
        shapes, outputs = self._fixed_shapes or self._shapes(), {}
        for number in wanted:
            (name, dtype), shape = self._results[number], shapes[number]
            size_bytes = math.prod(shape) * dtype.itemsize
            memory = np.empty(size_bytes + _ALIGNMENT, np.uint8)
            skipped = -(start := memory.ctypes.data) % _ALIGNMENT
            fields = (start + skipped, size_bytes, 0, *_ZEROS)
            TENSOR.pack_into(self._outputs, number * TENSOR.size, *fields)
            outputs[name] = np.ndarray(shape, dtype, memory, skipped)
        self._call("run", self._handle, self._inputs, self._outputs)
        return outputs

    def _shapes(self) -> list[tuple[int, ...]]:
        self._call("shapes", self._handle, self._inputs, self._outputs)
        return [fields[3 : 3 + fields[2]] for fields in TENSOR.iter_unpack(self._outputs)]

    def _call(self, name: str, *arguments: object) -> None:
        if self._functions[name](*arguments, self._message):
            raise Error(printable(self._message.value.decode(errors="replace")))


def _destroy(library: Library, handle: ctypes.c_void_p) -> None:
    """Holding the library keeps it loaded until then."""
    library.functions["destroy"](handle)
