"""What a library says about itself: the CPU that it needs, and the name of its model.

The stamp is the last key of the graph JSON, "metadata", where TVM's runtimes stop reading.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from tvm.relay.backend.executor_factory import ExecutorFactoryModule, GraphExecutorFactoryModule
from tvm.target import Target, codegen

from tvm_ext.support import findings
from tvm_ext.support.errors import Error
from tvm_ext.support.target import triple

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Stamp:
    mod_name: str
    triple: str
    cpu: str
    features: list[str]  # in LLVM's spelling

    @staticmethod
    def of_target(target: Target, mod_name: str = "default") -> "Stamp":
        return Stamp(
            mod_name=mod_name,
            triple=triple(target),
            cpu=str(target.attrs.get("mcpu") or "generic"),
            features=sorted(map(str, codegen.llvm_get_cpu_features(target))),
        )

    @staticmethod
    def of_graph(graph: dict[str, Any]) -> "Stamp | None":
        """None for a library that stock TVM built."""
        fields = dict(graph.get("metadata", {}).get("tvm_ext", {}))
        if not fields:
            return None
        if fields.pop("version") != VERSION:
            raise Error("a newer tvm_ext built this library. Upgrade, or compile the model again.")
        return Stamp(**fields)


def stamped(library: ExecutorFactoryModule, target: Target) -> ExecutorFactoryModule:
    """The library with its stamp, if it has a graph to carry one and runs on a CPU."""
    if not isinstance(library, GraphExecutorFactoryModule) or target.kind.name != "llvm":
        return library
    stamp = {"version": VERSION, **asdict(Stamp.of_target(target, library.libmod_name))}
    findings.publish("stamp", {key: stamp[key] for key in ("triple", "cpu")})
    # Joined as text: Python's JSON writer would respell names in escapes that TVM cannot read.
    head = library.graph_json.rstrip().removesuffix("}")
    graph = f'{head}, "metadata": {json.dumps({"tvm_ext": stamp})}}}'
    return GraphExecutorFactoryModule(
        library.ir_mod, library.target, library.executor, graph, library.lib,
        library.libmod_name, library.params, library.function_metadata,
    )  # fmt: skip
