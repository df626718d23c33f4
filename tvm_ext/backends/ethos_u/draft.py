"""A model in the making.

Relay gives scales to operators, and TFLite to tensors. A tensor therefore takes the scale of the
first operator that names one, and shares it with the results of pools, moves and clips.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tvm_ext.backends.ethos_u.model import Model, Operator, SharedScale, Tensor
from tvm_ext.ir.source_layers import Quantization

_RESHAPES = "RESHAPE", "SQUEEZE", "EXPAND_DIMS"


class Draft:
    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.refusals: dict[int, str] = {}
        self.call = -1  # the position of the composite that is being written
        self._tensors: dict[str, Tensor] = {}

    def tensor(
        self, name: str, shape: tuple[int, ...], dtype: str, scale: SharedScale | None = None
    ) -> Tensor:
        tensor = Tensor("", tuple(shape), dtype, scale or SharedScale())
        self.rename(tensor, name)
        return tensor

    def rename(self, tensor: Tensor, name: str) -> None:
        while name in self._tensors:
            name += f"#{len(self._tensors)}"
        tensor.name, self._tensors[name] = name, tensor

    def constant(self, data: np.ndarray, scale: SharedScale | None = None) -> Tensor:
        tensor = self.tensor("constant", data.shape, data.dtype.name, scale)
        tensor.data = data
        return tensor

    def apply(
        self,
        name: str,
        inputs: tuple[Tensor, ...],
        shape: tuple[int, ...],
        *,
        scale: SharedScale | None = None,
        dtype: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """By default, the result has the scale and the dtype of the first input."""
        first = inputs[0]
        output = self.tensor(name.lower(), shape, dtype or first.dtype, scale or first.scale)
        self.operators.append(Operator.of(name, inputs, output, options or {}, self.call))
        return output

    def require_scale(self, tensor: Tensor, wanted: Quantization | None) -> None:
        scale = tensor.scale
        scale.quantization = scale.quantization or wanted
        if wanted not in (None, scale.quantization):
            self.refusals[self.call] = "it reads a tensor with another scale than its own"

    def share_scale(self, tensor: Tensor, other: Tensor) -> None:
        self.require_scale(tensor, other.scale.quantization)
        if other.scale.quantization in (None, tensor.scale.quantization):
            for sharer in [x for x in self._tensors.values() if x.scale is other.scale]:
                sharer.scale = tensor.scale

    def finished(self, inputs: list[Tensor], outputs: list[Tensor]) -> Model:
        """Without the operators that no output needs."""
        results, aliases = outputs, self._aliases(outputs)
        outputs = [x for x in results if x not in aliases]
        needed: set[Tensor | None] = set(outputs)
        kept = []
        for operator in reversed(self.operators):
            if not needed.isdisjoint(operator.outputs):
                needed.update(operator.inputs)
                kept.append(operator)
        held = [(x, aliases.get(x, x)) for x in results]
        return Model(inputs, outputs, kept[::-1], self.refusals, held)

    def _aliases(self, outputs: list[Tensor]) -> dict[Tensor, Tensor]:
        """Each output that only reshapes another, with that one. The NPU would copy it."""
        origins: dict[Tensor, Tensor] = {}
        for operator in self.operators:
            x, y = operator.inputs[0], operator.outputs[0]
            if operator.name in _RESHAPES and x and (x in origins or x in outputs):
                origins[y] = origins.get(x, x)
        return origins
