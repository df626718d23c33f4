"""Wrapping a kernel so that it times itself, with the caches as a run of the model leaves them.

In a model, the other layers have pushed a kernel's weights and code out of the core's caches,
and the layer before has just written its input. A hot loop would favour the wrong schedules.
The clock is read on the device, so neither Python nor the network is in the timing.
"""

import math
from collections.abc import Sequence

import numpy as np
import tvm
from tvm import tir

from tvm_ext.kernels.emit.code import LINE_BYTES

_CLOCK_MONOTONIC_RAW = 4  # on Linux and on macOS
CLOCK_WORDS = 4  # two timespecs


def timed(
    kernel: tir.PrimFunc, others_bytes: int, warm: Sequence[int], parallel: bool
) -> tir.PrimFunc:
    """The kernel with two more parameters: `others`, and the clock before and after.

    It first sweeps `others`, a part on each thread, and then the parameters numbered in `warm`.
    """
    others = tir.decl_buffer([others_bytes], "uint8", "others")
    clock = tir.decl_buffer([CLOCK_WORDS], "int64", "clock")
    buffers = [kernel.buffer_map[kernel.params[number]] for number in warm]
    sweeps = [_sweep(others, parallel=True)]
    sweeps += [_sweep(buffer, parallel) for buffer in buffers]

    def read_clock(word: int) -> tir.Stmt:
        address = tir.address_of(tir.BufferLoad(clock, [word]))
        return tir.Evaluate(
            tir.call_extern("int32", "clock_gettime", _CLOCK_MONOTONIC_RAW, address)
        )

    name = tir.StringImm(f"{kernel.attrs['global_symbol']}_body")
    body = tir.AttrStmt(tir.const(0, "int32"), "compute_scope", name, kernel.body)
    added = {tir.Var(f"{buffer.name}_handle", "handle"): buffer for buffer in (others, clock)}
    return tir.PrimFunc(
        [*kernel.params, *added],
        tir.SeqStmt([*sweeps, read_clock(0), body, read_clock(2)]),
        buffer_map={**dict(kernel.buffer_map.items()), **added},
        attrs=kernel.attrs,
    )


def elapsed_seconds(clock: tvm.nd.NDArray) -> float:
    start, start_nanoseconds, stop, stop_nanoseconds = clock.numpy().tolist()
    return max(stop - start + (stop_nanoseconds - start_nanoseconds) * 1e-9, 1e-9)


def _sweep(buffer: tir.Buffer, parallel: bool) -> tir.Stmt:
    """Write one element of each cache line back as it is."""
    elements = math.prod(int(extent) for extent in buffer.shape)
    step = LINE_BYTES // np.dtype(buffer.dtype).itemsize
    dtype = "int8" if buffer.dtype == "bool" else buffer.dtype
    flat = tir.decl_buffer([elements], dtype, "swept", data=buffer.data)
    line = tir.Var("line", "int32")
    store = tir.BufferStore(flat, tir.BufferLoad(flat, [line * step]), [line * step])
    kind = tir.ForKind.PARALLEL if parallel else tir.ForKind.SERIAL
    loop = tir.For(line, 0, elements // step, kind, store)
    return tir.DeclBuffer(flat, tir.AttrStmt(buffer.data, "volatile_scope", 1, loop))
