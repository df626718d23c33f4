"""Timing whole libraries, and the kernels inside one."""

import json
import os
import re
import time
from collections.abc import Mapping, Sequence

import numpy as np
import tvm

from tvm_ext.cli.library import Library, StandaloneLibrary
from tvm_ext.codegen.origin import Origin, backend_name
from tvm_ext.support.text import counted

_ROUNDS = 5
_PROFILES = 5


def latencies(
    libraries: Sequence[Library | StandaloneLibrary], seconds: float
) -> list[list[float]]:
    """The seconds of single runs. The libraries take turns, so that noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in libraries]
    turn_seconds = seconds / _ROUNDS / len(libraries)
    for _ in range(_ROUNDS):
        for library, times in zip(libraries, samples, strict=True):
            end = time.perf_counter() + turn_seconds
            first = True
            while first or time.perf_counter() < end:
                times += library.time_runs()
                first = False
    return samples


def kernel_times(library: Library, inputs: Mapping[str, np.ndarray]) -> list[dict]:
    """The least seconds of each node, in whole runs, so that caches are as they would be."""
    profile = library.profiler(inputs)
    runs = [json.loads(profile([]).json())["calls"] for _ in range(_PROFILES)]
    nodes = [(i, node) for i, node in enumerate(library.graph["nodes"]) if node["op"] != "null"]
    return [
        {
            "node": index,
            "name": node["name"],
            "seconds": min(c["Duration (us)"]["microseconds"] for c in calls) / 1e6,
            **_origin(node, library.name).to_dict(),
        }
        for (index, node), *calls in zip(nodes, *runs, strict=True)
        if node["attrs"]["func_name"] != "__nop"
    ]


def _origin(node: dict, mod_name: str) -> Origin:
    """What a graph alone tells. TVM's kernels are named after what they fuse."""
    # Early releases name a region's compiler only in its symbol.
    region = re.fullmatch(
        rf"tvmgen_{re.escape(mod_name)}_(\w+)_main_\d+", node["attrs"]["func_name"]
    )
    if compiler := node["attrs"].get("Compiler") or (region and region[1]):
        return Origin(by=backend_name(compiler))
    if re.match(r"(tvmgen_\w+_)?fused_", node["name"]):
        return Origin(by="tvm", reason="a library does not say why; give the model to see that")
    return Origin()


def describe_threads(library: Library | StandaloneLibrary) -> str:
    if isinstance(library, StandaloneLibrary):
        session = library.session
        return f"On {counted(session.threads, 'thread')}, with code for {session.instruction_set}."
    threads = counted(tvm.runtime.num_threads(), "thread")
    if "TVM_NUM_THREADS" in os.environ or "OMP_NUM_THREADS" in os.environ:
        return f"On {threads}."
    return (
        f"On {threads}, of {counted(os.cpu_count() or 1, 'core')}: TVM's default on x86 is half "
        "the cores. Choose with --threads N, and with TVM_NUM_THREADS where you deploy."
    )
