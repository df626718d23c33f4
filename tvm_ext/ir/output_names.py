"""The names that a model gives its outputs, kept as a mark on `main`."""

from collections.abc import Sequence

from tvm import relay

# Not TVM's "output_tensor_names", which would rename the fields of the AOT executor's C interface.
_ATTRIBUTE = "output_names"


def with_output_names(function: relay.Function, names: Sequence[str]) -> relay.Function:
    return function.with_attr(_ATTRIBUTE, list(names))


def output_names(function: relay.Function, count: int) -> list[str]:
    """A different name for each. Without a mark, or if a pass changed the count: output_0, ..."""
    marked = function.attrs is not None and _ATTRIBUTE in function.attrs
    given = [str(name) for name in function.attrs[_ATTRIBUTE]] if marked else []
    names: dict[str, None] = {}
    for number, wish in enumerate(given if len(given) == count else [""] * count):
        name = wish or f"output_{number}"
        while name in names or (name != wish and name in given):
            name = f"{name}_{number}"
        names[name] = None
    return list(names)
