"""A TFLite model in plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tvm_ext.backends.ethos_u.chains.layer import offset_of
from tvm_ext.ir.source_layers import Quantization

# For each operator that is not copied from a file: its options, and the version that takes int8.
_OPERATORS = {
    "ADD": ("AddOptions", 2),
    "AVERAGE_POOL_2D": ("Pool2DOptions", 2),
    "CONCATENATION": ("ConcatenationOptions", 2),
    "CONV_2D": ("Conv2DOptions", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", 3),
    "FULLY_CONNECTED": ("FullyConnectedOptions", 4),
    "LEAKY_RELU": ("LeakyReluOptions", 2),
    "LOGISTIC": (None, 2),
    "MAXIMUM": ("MaximumMinimumOptions", 2),
    "MAX_POOL_2D": ("Pool2DOptions", 2),
    "MEAN": ("ReducerOptions", 2),
    "MINIMUM": ("MaximumMinimumOptions", 2),
    "MUL": ("MulOptions", 2),
    "PAD": ("PadOptions", 2),
    "PADV2": ("PadV2Options", 2),
    "QUANTIZE": ("QuantizeOptions", 2),
    "RESHAPE": (None, 1),
    "RESIZE_NEAREST_NEIGHBOR": ("ResizeNearestNeighborOptions", 2),
    "SLICE": ("SliceOptions", 2),
    "SOFTMAX": ("SoftmaxOptions", 2),
    "SUB": ("SubOptions", 2),
    "TANH": (None, 2),
    "TRANSPOSE": ("TransposeOptions", 2),
}


@dataclass(eq=False)
class SharedScale:
    """That of int8 tensors. A uint8 tensor that shares it has a zero point 128 higher."""

    quantization: Quantization | None = None
    may_lack: bool = False  # the source file gave it none


@dataclass(eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: SharedScale
    data: np.ndarray | None = None
    is_state: bool = False

    @property
    def is_quantized(self) -> bool:
        needs_scale = self.dtype in ("int8", "uint8") and not self.scale.may_lack
        return needs_scale or self.scale.quantization is not None

    @property
    def quantization(self) -> Quantization:
        return shifted(self.scale.quantization or Quantization((1.0,), 0), offset_of(self.dtype))


def shifted(quantization: Quantization, offset: int) -> Quantization:
    zero = quantization.zero_point
    moved = zero + offset if isinstance(zero, int) else tuple(each + offset for each in zero)
    return replace(quantization, zero_point=moved)


@dataclass(frozen=True, kw_only=True)
class Operator:
    name: str
    version: int
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...] = ()
    options_table: str | None
    options: Mapping[str, Any]
    call: int  # the position of the composite that it comes from

    @staticmethod
    def of(
        name: str, inputs: tuple[Tensor, ...], output: Tensor, options: Mapping[str, Any], call: int
    ) -> "Operator":
        table, version = _OPERATORS[name]
        return Operator(
            name=name,
            version=version,
            inputs=inputs,
            outputs=(output,),
            options_table=table,
            options=options,
            call=call,
        )


@dataclass
class Model:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    refusals: dict[int, str] = field(default_factory=dict)  # what TFLite cannot say, by call
    # Of a region: each of its results, and the output that has its bytes.
    results: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @staticmethod
    def simplest() -> "Model":
        """One that any Ethos-U runs."""
        x, y = (Tensor(name, (1, 1, 1, 1), "int8", SharedScale()) for name in "xy")
        return Model([x], [y], [Operator.of("ADD", (x, x), y, {}, 0)])

    def up_to(self, last: int) -> "Model":
        """The operators up to this position, with what they leave unread as the outputs."""
        operators = self.operators[: last + 1]
        read = {x for operator in operators for x in operator.inputs}
        results = [x for op in operators for x in op.outputs if x in self.outputs or x not in read]
        return Model([x for x in self.inputs if x in read], results, operators)
