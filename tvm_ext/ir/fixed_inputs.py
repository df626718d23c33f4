"""The inputs that were made constants as a model was read, kept as a mark on `main`.

The model's own runtime still wants them, when it serves as the reference.
"""

from collections.abc import Mapping

import numpy as np
import tvm
from tvm import relay

_ATTRIBUTE = "fixed_inputs"


def with_fixed_inputs(
    function: relay.Function, inputs: Mapping[str, np.ndarray | None]
) -> relay.Function:
    """`inputs` are all of the model's, in order, with None for those that are still inputs."""
    if all(value is None for value in inputs.values()):
        return function
    rows = [[name] if x is None else [name, tvm.nd.array(x)] for name, x in inputs.items()]
    return function.with_attr(_ATTRIBUTE, rows)


def models_inputs(
    function: relay.Function, given: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    """The given arrays and the fixed ones, in the model's order."""
    if function.attrs is None or _ATTRIBUTE not in function.attrs:
        return given
    rows = ((str(name), fixed) for name, *fixed in function.attrs[_ATTRIBUTE])
    return {name: fixed[0].numpy() if fixed else given[name] for name, fixed in rows}
