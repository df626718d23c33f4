"""The shapes that users give to a model's inputs."""

import numbers
import operator
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from tvm_ext.frontend import limits
from tvm_ext.frontend.errors import Refusal
from tvm_ext.ir import assumptions
from tvm_ext.ir.sizes import Symbol, substituted, symbols_of
from tvm_ext.support.errors import Error

Shape = tuple[int, ...]
Given = Sequence[int | str]  # a str is a free dimension's name
Declared = Given | None  # None for an unknown rank
UNNAMED = "?"
_BOUND_THEM = "With --standalone, --up-to NAME=512 leaves a dimension with a name free."
_NAME = r"[A-Za-z_][\w.]*"


def parse_shape(text: str) -> tuple[str, Given]:
    """Read `name=1,3,224,224`, `name=1x3x224x224`, `name=[1, 3, 224, 224]` or `name=1,width`."""
    name, _, dims = text.rpartition("=")
    dims = dims.strip()
    bracketed = dims[:1] + dims[-1:] in ("[]", "()")
    dims = dims[1:-1].strip().removesuffix(",") if bracketed else dims
    times = r"(?<=[0-9])\s*[xX]\s*(?=[0-9])|" if not re.search(r"[^\W0-9xX]", dims) else ""
    extents = re.split(rf"{times}\s*[,\N{{MULTIPLICATION SIGN}}]\s*|\s+", dims) if dims else []
    valid = all(re.fullmatch(rf"[0-9]{{1,18}}|{_NAME}", extent) for extent in extents)
    if not (name.strip() and valid and (extents or bracketed)):
        raise Refusal(
            f'"{text}" is no input shape. Give a name and numbers, as in --shape '
            "input=1,3,224,224. A word in place of a number names a free dimension."
        )
    return name.strip(), tuple(int(e) if e[0].isdigit() else e for e in extents)


def checked_bounds(up_to: Mapping[str, int]) -> dict[str, int]:
    for name, bound in up_to.items():
        is_integer = isinstance(bound, numbers.Integral) and not isinstance(bound, bool)
        if not (isinstance(name, str) and is_integer and 0 < bound <= limits.ELEMENTS):
            raise Refusal(
                f"{bound!r} cannot bound the dimension {name!r}. Give a positive integer, "
                "as in --up-to sequence_length=512."
            )
    return {name: int(bound) for name, bound in up_to.items()}


def resolve(declared: Mapping[str, Declared], given: Mapping[str, Given]) -> list[Shape]:
    """The shape of each input, with sizes for the dimensions that stay free."""
    assumed, dims = assumptions.current(), _named(declared, given)
    bounds = assumed.bounds or {}
    free = {name: shape for name, shape in dims.items() if shape is None or _names(shape)}
    names = [*dict.fromkeys(dim for shape in free.values() for dim in _names(shape or ()))]
    if unknown := [name for name in bounds if name not in names or name == UNNAMED]:
        listed = ", ".join(f'"{name}"' for name in names if name != UNNAMED) or "none"
        raise Refusal(
            f'the model has no free dimension "{unknown[0]}". Those with a name are: {listed}. '
            "To name another, write it in the input's shape, as in --shape x=1,3,48,width."
        )
    if None in free.values() or (free and assumed.bounds == {}):
        raise Refusal(_ask_for(free))

    def extent(name: str, axis: int, dim: int | str) -> int:
        if not isinstance(dim, str):
            return dim
        return Symbol(f"{UNNAMED}{name}[{axis}]" if dim == UNNAMED else dim, bounds.get(dim)).size

    assumed.inputs = {
        name: tuple(extent(name, *pair) for pair in enumerate(shape or ()))
        for name, shape in dims.items()
    }
    if bounds and not assumed.values:
        assumed.values = _sums([name for name in names if name not in bounds], bounds)
    return [
        tuple(substituted(size, assumed.values) for size in shape)
        for shape in assumed.inputs.values()
    ]


def _sums(names: Sequence[str], bounds: Mapping[str, int]) -> dict[Symbol, int]:
    """A dimension that is named "past + new" is taken at its word, if those two have bounds."""
    parts = {name: [part.strip() for part in name.split("+")] for name in names}
    return {
        Symbol(name): sum(Symbol(part, bounds[part]).size for part in parts[name])
        for name in names
        if all(part in bounds for part in parts[name])
    }


def _named(declared: Mapping[str, Declared], given: Mapping[str, Given]) -> dict[str, Declared]:
    """What one given shape says of a named dimension holds for the other inputs."""
    if unknown := [name for name in given if name not in declared]:
        names = ", ".join(f'"{name}"' for name in declared) or "none"
        raise Refusal(f'the model has no input "{unknown[0]}". Its inputs are: {names}.')
    shapes = {name: _checked(name, shape, declared[name]) for name, shape in given.items()}
    named: dict[int | str, set[int | str]] = {}
    for name, shape in shapes.items():
        for dim, extent in zip(declared[name] or (), shape, strict=False):
            if isinstance(dim, str) and dim != UNNAMED:
                named.setdefault(dim, set()).add(extent)
    # Exporters reuse a name for unrelated dimensions, so a name with two values fixes nothing.
    fixed = {dim: extents.pop() for dim, extents in named.items() if len(extents) == 1}
    return {
        name: shapes[name] if name in shapes else dims and [fixed.get(dim, dim) for dim in dims]
        for name, dims in declared.items()
    }


def _names(dims: Given) -> list[str]:
    return [dim for dim in dims if isinstance(dim, str)]


def _checked(name: str, shape: Given, declared: Declared) -> Given:
    try:
        if isinstance(shape, str):
            raise TypeError("it is text")
        extents = tuple(dim if isinstance(dim, str) else operator.index(dim) for dim in shape)
        limits.check_shape([1 if isinstance(dim, str) else dim for dim in extents])
    except (TypeError, Error) as error:
        raise Refusal(
            f'{shape!r} cannot be the shape of input "{name}": {error}. '
            "Give a tuple of positive integers, and of names for the dimensions that stay free."
        ) from error
    if declared is not None and (
        len(declared) != len(extents)
        or any(isinstance(d, int) and d != e for d, e in zip(declared, extents, strict=True))
    ):
        raise Refusal(
            f'input "{name}" has the shape {_spelled(declared)}, which {extents} does not fit. '
            "Change only its free dimensions, or export the model with that shape."
        )
    return extents


def ask_to_fix(
    inputs: Mapping[str, Shape], symbols: Collection[Symbol] = (), *, may_bound: bool = True
) -> str:
    """The inputs that have these dimensions, or any free one, and how to give their shapes."""
    return _ask_for(
        {
            name: [*map(_as_declared, shape)]
            for name, shape in inputs.items()
            if any(symbol in symbols or not symbols for symbol in symbols_of(*shape))
        },
        _BOUND_THEM if may_bound else "Several shapes for one input make one standalone library.",
    )


def ask_to_bound(symbols: Sequence[Symbol]) -> str:
    names = [symbol.name for symbol in symbols]
    facts = ", ".join(f'"{name}"' for name in names)
    flags = " ".join(f"--up-to {shlex.quote(name + '=512')}" for name in names)
    return (
        f"no bound is given for {facts}. Give one, as in {flags} (in Python, "
        "up_to={name: bound}), or a fixed shape with --shape."
    )


def is_unnamed(symbol: Symbol) -> bool:
    return symbol.name.startswith(UNNAMED)


def _as_declared(extent: int) -> int | str:
    symbols = symbols_of(extent)
    return extent if not symbols else UNNAMED if is_unnamed(symbols[0]) else symbols[0].name


def _spelled(dims: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, dims))})"


def _ask_for(free: Mapping[str, Declared], otherwise: str = _BOUND_THEM) -> str:
    facts, examples = [], []
    seen: set[str] = set()
    for name, dims in free.items():
        if dims and seen.issuperset(_names(dims)):  # the other shapes fix this one
            continue
        seen |= {*_names(dims or ())} - {UNNAMED}
        fact = f"free dimensions {_spelled(dims)}" if dims else "no shape"
        facts.append(f'input "{name}" has {fact}')
        guess = [d if isinstance(d, int) else 224 if i else 1 for i, d in enumerate(dims or (1, 3))]
        examples.append(f"--shape {name}={','.join(map(str, guess))}")
    return (
        f"{'; '.join(facts)}. Give {'its shape' if len(facts) == 1 else 'their shapes'}, "
        f"as in {' '.join(examples)} (in Python, shapes={{name: shape}}). {otherwise}"
    )
