"""The tables of converters. Each is `convert(op, *inputs)` and returns a tensor or a tuple."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from tvm_ext.frontend.building import of_operands
from tvm_ext.frontend.from_tflite.variables import Variables
from tvm_ext.ir.builder import Tensor

Converter = Callable[..., Any]
_Function = TypeVar("_Function", bound=Converter)

# On real numbers. Quantized operands are dequantized first, and the results quantized again.
REAL: dict[str, Converter] = {}
# These only select values, so LiteRT runs them on the stored integers, whatever the scales.
SELECTING: dict[str, Converter] = {}
# On the stored integers, with LiteRT's arithmetic. None leaves the operator to the other tables.
QUANTIZED: dict[str, Converter] = {}
# For operators that meet complex numbers, and do more than move them.
COMPLEX: dict[str, Converter] = {}
# `convert(op, walk, *inputs)`: these run subgraphs or use variables, and return a sequence.
CONTROL: dict[str, Converter] = {}


class Walk(Protocol):
    """The conversion that is under way."""

    variables: Variables

    def run(self, subgraph: int, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    def operators(self, subgraph: int) -> list[str]: ...


def converts(table: dict[str, Converter], *names: str) -> Callable[[_Function], _Function]:
    def register(convert: _Function) -> _Function:
        table.update(dict.fromkeys(names, convert))
        return convert

    return register


def converts_plainly(table: dict[str, Converter], functions: dict[str, Converter]) -> None:
    """Enter operators that have no options, each with the function of its operands."""
    table.update({name: of_operands(function) for name, function in functions.items()})
