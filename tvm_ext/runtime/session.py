"""Running a standalone library on arrays by name."""

import contextlib
import operator
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tvm_ext.runtime.context import Context
from tvm_ext.runtime.library import Library, Port
from tvm_ext.support.errors import Error
from tvm_ext.support.text import printable

_MOST_THREADS = 1024


class Session:
    """A loaded standalone library. Threads may share it, and their runs go side by side.

    Args:
        path: A .so file from `tvm-ext compile --standalone` or `tvm_ext.build_standalone`.
        threads: For each run. The default is all the cores that the process may use.
        instruction_set: One of `instruction_sets`. The default is the best that this CPU has.
        state: Input names by output name. Each such output stays in the session, and is that
            input of the next run, unless the run gives it. Runs then take turns.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        *,
        instruction_set: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise Error(f"expected the path of a library, got {type(path).__name__}.")
        if not isinstance(instruction_set, str | None):
            raise Error(f'instruction_set is {instruction_set!r}. Give a name, such as "avx2".')
        count = _thread_count(threads)
        try:
            library = Library(os.fspath(path))
            states = _positions(library, {} if state is None else state)
            first = Context(library, count, instruction_set, states)
        except Error as error:
            raise Error(printable(f"{path}: {error}")) from None
        self.inputs: dict[str, Port] = dict(library.inputs)
        self.outputs: dict[str, Port] = dict(library.outputs)
        self.threads: int = first.options.threads
        self.instruction_set: str = first.options.instruction_set.decode()
        self.instruction_sets: tuple[str, ...] = library.instruction_sets
        self._slots = {n: (i, np.dtype(p.dtype)) for i, (n, p) in enumerate(self.inputs.items())}
        self._needed = self._slots.keys() - (state or {}).values()
        self._shown = [i for i, name in enumerate(self.outputs) if name not in (state or {})]
        self._turn = threading.Lock() if state else contextlib.nullcontext()
        self._open: tuple[Library, list[Context]] | None = (library, [first])

    def run(self, inputs: Mapping[str, Any], *, with_state: bool = False) -> dict[str, np.ndarray]:
        """New arrays by the model's output names, in its order.

        Args:
            inputs: Arrays by name.
            with_state: Also return copies of the outputs that the session keeps.
        """
        if (opened := self._open) is None:
            raise Error("the session is closed. Make a new one.")
        library, idle = opened
        if not isinstance(inputs, Mapping) or not self._needed <= set(inputs) <= set(self._slots):
            raise Error(printable(self._about_names(inputs)))
        arrays = [(self._slots[name][0], self._array(name, x)) for name, x in inputs.items()]
        with self._turn:
            try:
                context = idle.pop()  # atomic, so there is no lock that a fork could leave taken
            except IndexError:
                context = Context(library, self.threads, self.instruction_set)
            try:
                return context.run(arrays, range(len(self.outputs)) if with_state else self._shown)
            finally:
                idle.append(context)

    def close(self) -> None:
        """End the threads and free the memory, once the runs in progress are over."""
        self._open = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _about_names(self, inputs: Any) -> str:
        listed = ", ".join(f'"{name}" {port}' for name, port in self.inputs.items()) or "none"
        if not isinstance(inputs, Mapping):
            fact = f"expected a dict of arrays by name, got {type(inputs).__name__}"
        elif unknown := [name for name in inputs if name not in self._slots]:
            fact = f'the model has no input "{unknown[0]}"'
        else:
            missing = (name for name in self.inputs if name in self._needed and name not in inputs)
            fact = f'input "{next(missing)}" is missing'
        return f"{fact}. The inputs are {listed}."

    def _array(self, name: str, value: Any) -> np.ndarray:
        port, dtype = self.inputs[name], self._slots[name][1]
        try:
            array = value if type(value) is np.ndarray else _converted(value, dtype)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise Error(printable(f'input "{name}" takes {port}: {error}. Give one.')) from None
        if array.dtype != dtype and array.dtype.newbyteorder("=") != dtype:
            remedy = f'Convert it with astype("{dtype}")'
        elif array.ndim != len(port.shape):
            remedy = f"Give an array of rank {len(port.shape)}"
        elif (flags := array.flags).c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        else:
            return np.array(array, dtype, order="C")
        given = f"{array.dtype}{list(array.shape)}"
        raise Error(printable(f'input "{name}" takes {port}, not {given}. {remedy}.'))


def _converted(value: Any, dtype: np.dtype) -> np.ndarray:
    """Python's numbers and lists have no dtype of their own, so they take the input's."""
    array = np.asarray(value)
    fitting = {"b": "b", "i": "biu", "u": "biu", "f": "biuf"}[dtype.kind]
    if not hasattr(value, "dtype") and (array.dtype.kind in fitting or not array.size):
        if dtype.kind != "f" and not np.array_equal(array.astype(dtype), array):
            raise OverflowError("a number is out of its range")
        return array.astype(dtype)
    return array


def _positions(library: Library, state: Any) -> list[tuple[int, int]]:
    if not isinstance(state, Mapping):
        raise Error('state must map outputs to inputs, as in state={"present": "past"}.')
    sides = (
        ("output", list(library.outputs), state),
        ("input", list(library.inputs), state.values()),
    )
    for side, names, asked in sides:
        if unknown := [name for name in asked if name not in names]:
            listed = ", ".join(f'"{name}"' for name in names)
            raise Error(f'state names "{unknown[0]}", which is no {side}. They are {listed}.')
    return list(zip(*(map(names.index, asked) for _, names, asked in sides), strict=True))


def _thread_count(threads: Any) -> int:
    if threads is None:
        return 0
    if not hasattr(threads, "__index__") or not 0 <= operator.index(threads) <= _MOST_THREADS:
        raise Error(f"threads is {threads!r}. Give 1 to {_MOST_THREADS}, or None for all cores.")
    return operator.index(threads)
