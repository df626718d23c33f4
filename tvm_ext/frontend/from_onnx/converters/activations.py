"""Activations that another operator names in an attribute, and those that only the runtime has."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm_ext.frontend.from_onnx.node import RUNTIME_ONLY, Node, converts
from tvm_ext.ir.builder import Tensor, where
from tvm_ext.support.errors import Unsupported


@dataclass(frozen=True)
class Activation:
    compute: Callable[..., Tensor]  # of the node, the operand and the parameters
    defaults: tuple[float, ...] = ()

    def __call__(self, node: Node, parameters: Sequence[float], x: Tensor) -> Tensor:
        return self.compute(node, x, *parameters, *self.defaults[len(parameters) :])


def _standard(op: str, **defaults: float) -> Activation:
    def compute(node: Node, x: Tensor, *parameters: float) -> Tensor:
        return node.convert_as(op, x, **dict(zip(defaults, parameters, strict=True)))

    return Activation(compute, tuple(defaults.values()))


def _elu(node: Node, x: Tensor, alpha: float) -> Tensor:
    return where(x < 0, node.convert_as("Expm1", x) * alpha, x)


_ACTIVATIONS = {
    **{op: _standard(op) for op in ("HardSwish", "Relu", "Sigmoid", "Softplus", "Tanh")},
    "Affine": Activation(lambda _, x, alpha, beta: x * alpha + beta, (1, 0)),
    "Clip": Activation(lambda node, x, *ends: node.convert_as("Clip", x, *map(x.like, ends))),
    "Elu": Activation(_elu, (1,)),
    "HardSigmoid": _standard("HardSigmoid", alpha=0.2, beta=0.5),
    "LeakyRelu": _standard("LeakyRelu", alpha=0.01),
    "ParametricSoftplus": Activation(
        lambda node, x, alpha, beta: node.convert_as("Softplus", x * beta) * alpha, (1, 1)
    ),
    "ScaledTanh": Activation(
        lambda node, x, alpha, beta: node.convert_as("Tanh", x * beta) * alpha, (0, 0)
    ),
    "Selu": Activation(
        lambda node, x, alpha, gamma: _elu(node, x, alpha) * gamma, (1.67326319, 1.05070102)
    ),
    "Softsign": Activation(lambda _, x: x / (abs(x) + 1)),
    "ThresholdedRelu": Activation(lambda _, x, alpha: where(x > alpha, x, 0), (1,)),
}


def activation(name: str) -> Activation:
    for known, function in _ACTIVATIONS.items():
        if known.lower() == name.lower():
            return function
    raise Unsupported(f"the activation {name} is not supported")


def activated(node: Node, name: str, stated: Sequence[float | None], x: Tensor) -> Tensor:
    """With the default for each parameter that is None."""
    function = activation(name)
    pairs = zip(stated, function.defaults, strict=False)
    return function(node, [default if given is None else given for given, default in pairs], x)


@converts(
    *(
        f"{RUNTIME_ONLY}.{op}"
        for op in ("Affine", "ParametricSoftplus", "ScaledTanh", "ThresholdedRelu")
    )
)
def early_activation(node: Node, x: Tensor) -> Tensor:
    return activated(node, node.op, [node.get("alpha"), node.get("beta")], x)


@converts(f"{RUNTIME_ONLY}.Scale", f"{RUNTIME_ONLY}.ImageScaler")
def scaled(node: Node, x: Tensor) -> Tensor:
    x, bias = x * node.get("scale", 1.0), node.get("bias")
    return x + x.like(bias).along(1, x) if bias else x


@converts("Elu", "Selu")
def exponential_unit(node: Node, x: Tensor) -> Tensor:
    return activated(node, node.op, [node["alpha"], node.get("gamma")], x)


@converts("Shrink")
def shrink(node: Node, x: Tensor) -> Tensor:
    """The standard's definition would round both attributes for integers."""
    real = x if x.is_float else x.astype("float32")
    bound, bias = node["lambd"], node["bias"]
    return where(real < -bound, real + bias, where(real > bound, real - bias, 0)).astype(x.dtype)
