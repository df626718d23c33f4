"""What one core of this machine can do: float32 multiply-adds, and reading memory."""

import numpy as np
import tvm

from tvm_ext.ir.graph import TensorType
from tvm_ext.kernels import Cpu
from tvm_ext.kernels.emit.code import Code

_CHAINS, _STEPS = 12, 1_000_000
_STREAM_BYTES = 256 << 20


def _best_seconds(code: Code, target: tvm.target.Target, elements: int) -> float:
    mod = tvm.tir.transform.UnrollLoop()(tvm.IRModule({"probe": code.function("probe")}))
    timer = tvm.build({target: mod}).time_evaluator("probe", tvm.cpu(), number=1, repeat=30)
    return min(timer(tvm.nd.array(np.full(elements, 0.5, "float32"))).results)


def multiply_adds_per_second(target: tvm.target.Target, cpu: Cpu) -> float:
    elements = (_CHAINS + 1) * cpu.lanes
    code = Code([TensorType((elements,), "float32")])
    (data,) = code.parameters
    factor = code.hold(data.load(_CHAINS * cpu.lanes, cpu.lanes))
    chains = [code.variable(data.load(i * cpu.lanes, cpu.lanes)) for i in range(_CHAINS)]
    for _ in code.loop(_STEPS):
        for chain in chains:
            code.store(chain, 0, chain.load(0) * factor + factor)
    for i, chain in enumerate(chains):
        code.store(data, i * cpu.lanes, chain.load(0))
    return _CHAINS * _STEPS * cpu.lanes / _best_seconds(code, target, elements)


def bytes_per_second(target: tvm.target.Target, cpu: Cpu) -> float:
    code = Code([TensorType((_STREAM_BYTES // 4,), "float32")])
    (data,) = code.parameters
    total = code.variable(data.load(0, cpu.lanes))
    for start, lanes in code.pieces(_STREAM_BYTES // 4, cpu.lanes):
        code.store(total, 0, total.load(0) + data.load(start, lanes))
    code.store(data, 0, total.load(0))
    return _STREAM_BYTES / _best_seconds(code, target, _STREAM_BYTES // 4)
