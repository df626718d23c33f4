"""A module as it stood between two passes."""

from functools import cached_property

import tvm
from tvm import relay

from tvm_ext.ir import kernel_call
from tvm_ext.ir.graph import Graph, Kind, address


class Snapshot:
    """Holds the functions, which never change; a pass may change the module that holds them."""

    def __init__(self, mod: tvm.IRModule) -> None:
        self._functions = dict(mod.functions.items())
        self._types = mod.type_definitions
        self._identity = {address(function) for function in self._functions.values()}
        self.relay_functions = {
            str(name.name_hint): function
            for name, function in self._functions.items()
            if isinstance(function, relay.Function)
        }

    def same_as(self, other: "Snapshot") -> bool:
        return self._identity == other._identity

    def module(self) -> tvm.IRModule:
        return tvm.IRModule(self._functions, self._types)

    @cached_property
    def digest(self) -> int:
        return tvm.ir.structural_hash(self.module())

    @cached_property
    def input_names(self) -> tuple[str, ...] | None:
        main = self.relay_functions.get("main")
        return None if main is None else tuple(str(var.name_hint) for var in main.params)

    @property
    def is_lowered(self) -> bool:
        return len(self.relay_functions) < len(self._functions) or "call_lowered" in self._census[1]

    @property
    def has_kernels(self) -> bool:
        return kernel_call.OP in self._census[1]

    @property
    def is_fused(self) -> bool:
        return self.has_kernels or self._census[2]

    @property
    def counts(self) -> dict[str, int]:
        """Over all functions, and inside fused ones. Each of our kernels is one operator."""
        return self._census[0]

    @cached_property
    def _census(self) -> tuple[dict[str, int], set[str], bool]:
        """The counts, the operators in use, and whether any are fused."""
        operators: list[str] = []
        constants, fused = 0, False
        pending = list(self.relay_functions.values())
        while pending:
            for node in Graph.of(pending.pop().body).nodes:
                constants += node.kind is Kind.CONSTANT
                if node.op is not None:
                    operators.append(node.op)
                elif node.kind is Kind.CALL and isinstance(callee := node.expr.op, relay.Function):
                    pending.append(callee)
                    attrs = callee.attrs or {}
                    fused = fused or ("Primitive" in attrs and "Compiler" not in attrs)
        transforms = operators.count("layout_transform")
        counts = {"operators": len(operators), "constants": constants, "transforms": transforms}
        return counts, set(operators), fused
