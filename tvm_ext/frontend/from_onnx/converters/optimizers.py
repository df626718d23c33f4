"""One step of an optimiser, for models that are given their gradients."""

from collections.abc import Callable

from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.ir.builder import Tensor, elementwise, where

_Step = Callable[..., tuple[Tensor, ...]]


def _optimizer(op: str, states: int) -> Callable[[_Step], _Step]:
    """Operands and results come by kind: all the weights, all the gradients, all of each state."""

    def register(step: _Step) -> _Step:
        @converts(f"ai.onnx.preview.training.{op}")
        def convert(
            node: Node, rate: Tensor, count: Tensor, *operands: Tensor
        ) -> tuple[Tensor, ...]:
            weights, results = len(operands) // (2 + states), []
            for x, gradient, *state in (operands[n::weights] for n in range(weights)):
                scalars = rate.astype(x.dtype), count.astype(x.dtype)
                results.append(
                    step(node, *scalars, x, gradient + x * node["norm_coefficient"], *state)
                )
            return tuple(y for kind in zip(*results, strict=True) for y in kind)

        return step

    return register


@_optimizer("Adagrad", states=1)
def adagrad(
    node: Node, rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, squares: Tensor
) -> tuple[Tensor, ...]:
    rate, squares = rate / (count * node["decay_factor"] + 1), squares + gradient * gradient
    return x - rate * gradient / (elementwise("sqrt", squares) + node["epsilon"]), squares


@_optimizer("Adam", states=2)
def adam(
    node: Node,
    rate: Tensor,
    count: Tensor,
    x: Tensor,
    gradient: Tensor,
    mean: Tensor,
    squares: Tensor,
) -> tuple[Tensor, ...]:
    alpha, beta = x.like(node["alpha"]), x.like(node["beta"])
    mean = alpha * mean + (1 - alpha) * gradient
    squares = beta * squares + (1 - beta) * gradient * gradient
    of_mean, of_squares = (1 - elementwise("power", kept, count) for kept in (alpha, beta))
    rate = where(count > 0, rate * elementwise("sqrt", of_squares) / of_mean, rate)
    x -= rate * mean / (elementwise("sqrt", squares) + node["epsilon"])
    return x * (1 - node["norm_coefficient_post"]), mean, squares


@_optimizer("Momentum", states=1)
def momentum(
    node: Node, rate: Tensor, count: Tensor, x: Tensor, gradient: Tensor, speed: Tensor
) -> tuple[Tensor, ...]:
    speed = speed * node["alpha"] + where(count > 0, x.like(node["beta"]), 1) * gradient
    looks_ahead = node.choice("mode", {"standard": False, "nesterov": True})
    return x - rate * (gradient + speed * node["alpha"] if looks_ahead else speed), speed
