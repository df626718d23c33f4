"""The kinds of error in reading a model. `load` adds the file's name, and a remedy to suit.

A plain `Error` says that the model contradicts itself or the given shapes.
"""

from collections.abc import Iterable

from tvm_ext.support.errors import Error


class Refusal(Error):
    """Its message has a remedy already."""


class LayerError(Error):
    """Another exception, its cause, with the name of the layer in which it arose."""


def refuse_operators(names: Iterable[str]) -> None:
    """One error for all the operators that a model needs and we lack, if there are any."""
    if listed := sorted(set(names)):
        raise Refusal(
            f"unsupported operator{'s' * (len(listed) > 1)}: {', '.join(listed)}. "
            "Export the model with standard operators in their place, or cut it before them."
        )
