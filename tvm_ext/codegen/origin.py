"""Whose code a call runs, and for which of the model's layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tvm import relay

from tvm_ext.ir.graph import Graph


@dataclass(frozen=True)
class Origin:
    layers: tuple[str, ...] = ()
    by: str = "tvm_ext"  # or "tvm", or a back end
    reason: str | None = None  # why it is TVM's

    @staticmethod
    def of(layers: Iterable[str], by: str = "tvm_ext", reason: str | None = None) -> "Origin":
        return Origin(tuple(dict.fromkeys(filter(None, layers))), by, reason)

    @staticmethod
    def of_region(region: relay.Function) -> "Origin":
        layers = (call.layer for call in Graph(region.body).calls())
        return Origin.of(layers, backend_name(str(region.attrs["Compiler"])))

    def to_dict(self) -> dict[str, Any]:
        return {"layers": list(self.layers), "by": self.by, "reason": self.reason}


def backend_name(compiler: str) -> str:
    """The name by which users ask for the back end with this "Compiler" attribute."""
    ours = compiler.removeprefix("tvm_ext_")
    return compiler if ours == compiler else ours.replace("_", "-")
