"""What a converter sees of an ONNX node, and the table of converters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx

from tvm_ext.frontend.building import of_operands
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.support.errors import Error, Unsupported

# The converters were checked against the changelog up to this operator set. An operator that
# changed later is read through its defining function if it has one, and refused otherwise.
AUDITED_OPSET = 29

# The prefix of what ONNX Runtime adds to the standard's own domain, where an operator set lacks it.
RUNTIME_ONLY = "onnxruntime"

Value = Tensor | list[Tensor] | None  # a tensor, a sequence, or an absent optional


@dataclass(frozen=True)
class Node:
    op: str
    version: int  # the operator set in which the operator last changed
    attrs: dict[str, Any]  # with the defaults of that version
    outputs: Sequence[str]  # "" for an output that is not wanted
    # Inlines a subgraph, whose results count only where the last argument is true, if it is given.
    run: Callable[[onnx.GraphProto, Sequence[Value], Tensor | None], list[Value]]
    taken: Tensor | None = None  # within such a subgraph, whether this node's results count
    read: set[str] = field(default_factory=set)  # the attributes that the converter asked for

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        if name not in self.attrs:
            raise Error(f'its attribute "{name}" is missing')
        return self.attrs[name]

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return self.attrs.get(name, default)

    def ints(self, name: str, operand: Tensor | None) -> list[int] | None:
        """A list that is an attribute in early versions, and an input in later ones."""
        return self.get(name) if operand is None else operand.ints()

    def choice(self, name: str, options: dict[Any, Any], default: Any = None) -> Any:
        if (value := self.get(name, default)) not in options:
            raise Unsupported(f"{name}={value!r} is not supported")
        return options[value]

    def require(self, **settings: Any) -> None:
        """Refuse these attributes at any other value."""
        for name, value in settings.items():
            self.choice(name, {value: None}, value)

    def convert_as(self, op: str, *inputs: Value, **attrs: Any) -> Any:
        """What the newest version of a standard operator gives, with this node's attributes."""
        attrs = _defaults(op) | self.attrs | attrs
        return CONVERTERS[op].convert(
            replace(self, op=op, version=AUDITED_OPSET, attrs=attrs), *inputs
        )

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


@functools.cache
def _defaults(op: str) -> dict[str, Any]:
    declared = onnx.defs.get_schema(op, AUDITED_OPSET).attributes.items()
    values = {
        name: onnx.helper.get_attribute_value(known.default_value)
        for name, known in declared
        if known.default_value.type
    }
    return {name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()}


def refuse_inputs(**inputs: Value) -> None:
    for name, value in inputs.items():
        if value is not None:
            raise Unsupported(f'its input "{name}" is not supported')


@dataclass(frozen=True)
class Converter:
    """`convert(node, *inputs)` returns the node's value, or a tuple of them."""

    convert: Callable[..., Any]
    exact_types: bool  # if not, it computes float16 operands in float32
    typed_like: int  # the operand that has the results' type
    statistics: tuple[int, ...]  # the results that are float32 all the same

    @functools.cached_property
    def most_inputs(self) -> float:
        arguments = inspect.getfullargspec(self.convert)
        return float("inf") if arguments.varargs else len(arguments.args) - 1


CONVERTERS: dict[str, Converter] = {}
_Function = TypeVar("_Function", bound=Callable[..., Any])


def converts(
    *ops: str,
    exact_types: bool = False,
    typed_like: int = 0,
    statistics: tuple[int, ...] = (),
) -> Callable[[_Function], _Function]:
    def register(convert: _Function) -> _Function:
        converter = Converter(convert, exact_types, typed_like, statistics)
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return convert

    return register


def converts_plainly(table: dict[str, Callable[..., Any]], *, exact_types: bool = False) -> None:
    """Enter operators that have no attributes, each with the function of its operands."""
    for op, function in table.items():
        converts(op, exact_types=exact_types)(of_operands(function))
