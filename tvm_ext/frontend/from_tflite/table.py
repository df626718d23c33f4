"""The tables of converters. Each is `convert(op, *inputs)` and returns a tensor or a tuple."""

from collections.abc import Callable
from typing import Any, TypeVar

from tvm_ext.frontend.building import of_operands

Converter = Callable[..., Any]
_Function = TypeVar("_Function", bound=Converter)

# On real numbers. Quantized operands are dequantized first, and the results quantized again.
REAL: dict[str, Converter] = {}
# These only select values, so they run on quantized ones as they are, if the scales agree.
SELECTING: dict[str, Converter] = {}
# On the stored integers, with LiteRT's arithmetic. None leaves the operator to the other tables.
QUANTIZED: dict[str, Converter] = {}


def converts(table: dict[str, Converter], *names: str) -> Callable[[_Function], _Function]:
    def register(convert: _Function) -> _Function:
        table.update(dict.fromkeys(names, convert))
        return convert

    return register


def converts_plainly(table: dict[str, Converter], functions: dict[str, Converter]) -> None:
    """Enter operators that have no options, each with the function of its operands."""
    table.update({name: of_operands(function) for name, function in functions.items()})
