"""The heap that one executor of an exported library takes beside its weights (glibc only).

python -m benchmarks.memory.heap model.so
"""

import ctypes
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm


class _MallocInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _NAMES.split())


def heap_bytes(library: Path) -> int:
    """Measured in a new process that imports only TVM: inputs, outputs and workspaces count."""
    return int(subprocess.check_output([sys.executable, __file__, library.resolve()]))


def _allocated_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    return info.uordblks + info.hblkhd


def _measure(library: str) -> int:
    factory = tvm.runtime.load_module(library)
    weights = {str(name): data for name, data in factory["get_graph_params"]().items()}
    weight_bytes = sum(data.numpy().nbytes for data in weights.values())
    graph = json.loads(factory["get_graph_json"]())
    names = [graph["nodes"][node]["name"] for node in graph["arg_nodes"]]
    before = _allocated_bytes()
    executor = factory["default"](tvm.cpu())
    for name in names:
        if name not in weights:
            tensor = executor["get_input"](name)
            tensor.copyfrom(np.zeros(tensor.shape, tensor.dtype))
    executor["run"]()  # TVM's pool keeps the workspaces that kernels have asked for
    return _allocated_bytes() - before - weight_bytes


if __name__ == "__main__":
    print(_measure(sys.argv[1]))
