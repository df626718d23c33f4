"""What a converter sees of an ONNX node, and the table of converters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx

from tvm_ext.frontend.building import of_operands
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.support.errors import Unsupported

# The converters were checked against the changelog up to this operator set. An operator that
# changed later is read through its defining function if it has one, and refused otherwise.
AUDITED_OPSET = 29

Value = Tensor | list[Tensor] | None  # a tensor, a sequence, or an absent optional


@dataclass(frozen=True)
class Node:
    op: str
    version: int  # the operator set in which the operator last changed
    attrs: dict[str, Any]  # with the defaults of that version
    outputs: Sequence[str]  # "" for an output that is not wanted
    run: Callable[[onnx.GraphProto, Sequence[Value]], list[Value]]  # inlines a subgraph

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attrs.get(name, default)

    def ints(self, name: str, operand: Tensor | None) -> list[int] | None:
        """A list that is an attribute in early versions, and an input in later ones."""
        return self.get(name) if operand is None else operand.ints()

    def choice(self, name: str, options: dict[Any, Any], default: Any = None) -> Any:
        if (value := self.get(name, default)) not in options:
            raise Unsupported(f"{name}={value!r} is not supported")
        return options[value]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@dataclass(frozen=True)
class Converter:
    """`convert(node, *inputs)` returns the node's value, or a tuple of them."""

    convert: Callable[..., Any]
    since: int  # the oldest version that it reads
    exact_types: bool  # if not, it computes float16 operands in float32


CONVERTERS: dict[str, Converter] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def converts(
    *ops: str, since: int = 1, exact_types: bool = False
) -> Callable[[_Function], _Function]:
    def register(convert: _Function) -> _Function:
        CONVERTERS.update(dict.fromkeys(ops, Converter(convert, since, exact_types)))
        return convert

    return register


def converts_plainly(table: dict[str, Callable[..., Any]], *, exact_types: bool = False) -> None:
    """Enter operators that have no attributes, each with the function of its operands."""
    for op, function in table.items():
        converts(op, exact_types=exact_types)(of_operands(function))
