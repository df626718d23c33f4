"""The shapes that users give to a model's inputs."""

import operator
import re
from collections.abc import Mapping, Sequence

from tvm_ext.frontend import limits
from tvm_ext.frontend.errors import Refusal
from tvm_ext.support.errors import Error

Shape = tuple[int, ...]
Declared = Sequence[int | str] | None  # a str is a free dimension's name; None, an unknown rank
UNNAMED = "?"


def parse_shape(text: str) -> tuple[str, Shape]:
    """Read `name=1,3,224,224`, `name=1x3x224x224` or `name=[1, 3, 224, 224]`."""
    name, _, dims = text.rpartition("=")
    dims = dims.strip()
    bracketed = dims[:1] + dims[-1:] in ("[]", "()")
    dims = dims[1:-1].strip().removesuffix(",") if bracketed else dims
    extents = re.split(r"\s*[,xX\N{MULTIPLICATION SIGN}]\s*|\s+", dims) if dims else []
    valid = all(re.fullmatch(r"0*[1-9][0-9]{0,17}", extent) for extent in extents)
    if not (name.strip() and valid and (extents or bracketed)):
        raise Refusal(
            f'"{text}" is no input shape. Give a name and positive numbers, '
            "as in --shape input=1,3,224,224."
        )
    return name.strip(), tuple(map(int, extents))


def resolve(declared: Mapping[str, Declared], given: Mapping[str, Sequence[int]]) -> list[Shape]:
    """The shape of each input. A named dimension that one shape fixes holds for the others."""
    if unknown := [name for name in given if name not in declared]:
        names = ", ".join(f'"{name}"' for name in declared) or "none"
        raise Refusal(f'the model has no input "{unknown[0]}". Its inputs are: {names}.')
    shapes = {name: _checked(name, shape, declared[name]) for name, shape in given.items()}
    named: dict[int | str, set[int]] = {}
    for name, shape in shapes.items():
        for dim, extent in zip(declared[name] or (), shape, strict=False):
            if isinstance(dim, str) and dim != UNNAMED:
                named.setdefault(dim, set()).add(extent)
    # Exporters reuse a name for unrelated dimensions, so a name with two values fixes nothing.
    fixed = {dim: min(extents) for dim, extents in named.items() if len(extents) == 1}
    free = {}
    for name, dims in declared.items():
        if name not in shapes:
            filled = [fixed.get(dim, dim) for dim in dims or ()]
            shapes[name] = tuple(dim for dim in filled if isinstance(dim, int))
            if dims is None or len(shapes[name]) != len(filled):
                free[name] = filled
    if free:
        raise Refusal(_ask_for(free))
    return [shapes[name] for name in declared]


def _checked(name: str, shape: Sequence[int], declared: Declared) -> Shape:
    try:
        extents = tuple(map(operator.index, shape))
        limits.check_shape(extents)
    except (TypeError, Error) as error:
        raise Refusal(
            f'{shape!r} cannot be the shape of input "{name}": {error}. '
            "Give a tuple of positive integers."
        ) from error
    if 0 in extents:
        raise Refusal(f'{extents} leaves input "{name}" empty. Give positive numbers.')
    if declared is not None and (
        len(declared) != len(extents)
        or any(isinstance(d, int) and d != e for d, e in zip(declared, extents, strict=True))
    ):
        raise Refusal(
            f'input "{name}" has the shape {_spelled(declared)}, which {extents} does not fit. '
            "Change only its free dimensions, or export the model with that shape."
        )
    return extents


def _spelled(dims: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, dims))})"


def _ask_for(free: Mapping[str, Sequence[int | str]]) -> str:
    facts, examples = [], []
    for name, dims in free.items():
        fact = f"free dimensions {_spelled(dims)}" if dims else "no shape"
        facts.append(f'input "{name}" has {fact}')
        guess = [d if isinstance(d, int) else 224 if i else 1 for i, d in enumerate(dims or (1, 3))]
        examples.append(f"--shape {name}={','.join(map(str, guess))}")
    return (
        f"{'; '.join(facts)}. Give {'its shape' if len(free) == 1 else 'their shapes'}, "
        f"as in {' '.join(examples)} (in Python, shapes={{name: shape}})."
    )
