"""What a library says about itself: the CPU that it needs, and the names of its model and outputs.

The stamp is the last key of the graph JSON, "metadata", where TVM's runtimes stop reading.
"""

from dataclasses import dataclass, field
from typing import Any

from tvm.target import Target

from tvm_ext.support.errors import Error
from tvm_ext.support.target import features_of, triple

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Stamp:
    mod_name: str
    triple: str
    cpu: str
    features: list[str]  # in LLVM's spelling
    outputs: list[str] = field(default_factory=list)  # none in the stamps of early releases

    @staticmethod
    def of_target(target: Target, mod_name: str = "default") -> "Stamp":
        return Stamp(
            mod_name=mod_name,
            triple=triple(target),
            cpu=str(target.attrs.get("mcpu") or "generic"),
            features=sorted(features_of(target)),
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
