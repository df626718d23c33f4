"""Reading Relay operators as the layers that we run on oneDNN. Whatever else is declined."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from tvm_ext.backends.backend import RESHAPES, Chain, Unsupported, in_layout, require, static_tensor
from tvm_ext.ir import convolutions
from tvm_ext.ir.graph import Node
from tvm_ext.ir.operators.axes import named_axes
from tvm_ext.ir.windows import Window

Axes = tuple[int, ...]
_RANKS = range(1, 7)
_LAYOUTS = ("NCHW", "NHWC")


@dataclass(frozen=True)
class Activation:
    algorithm: str  # oneDNN's name
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Epilogue:
    """activation(product + bias + residual)"""

    bias: Node | None
    residual: Node | None
    activation: Activation | None


@dataclass(frozen=True)
class Convolution:
    data: Node
    weight: Node
    geometry: convolutions.Convolution
    epilogue: Epilogue


@dataclass(frozen=True)
class Dense:
    data: Node
    weight: Node
    weight_order: Axes  # where the output and input features are
    epilogue: Epilogue


@dataclass(frozen=True)
class Matmul:
    left: Node
    right: Node
    transposed: tuple[bool, bool]


@dataclass(frozen=True)
class Pool:
    data: Node
    algorithm: str
    order: Axes  # where N, C, H and W are in the Relay tensor
    window: Window


@dataclass(frozen=True)
class Softmax:
    data: Node
    algorithm: str
    axis: int


@dataclass(frozen=True)
class Unary:
    data: Node
    activation: Activation


@dataclass(frozen=True)
class Binary:
    left: Node  # has the result's shape
    right: Node
    right_shape: Axes  # with the result's rank
    algorithm: str


@dataclass(frozen=True)
class Reshape:
    data: Node


Layer = Convolution | Dense | Matmul | Pool | Softmax | Unary | Binary | Reshape


def read_layer(node: Node, taken: Collection[Node] = ()) -> tuple[Layer, list[Node]]:
    """The layer that starts at an operator, and all the operators that it covers."""
    if (reader := _READERS.get(str(node.op))) is None:
        raise Unsupported("unsupported operator")
    static_tensor(node, "float32", ranks=_RANKS)
    for source in node.inputs:
        static_tensor(source, "float32", ranks=range(_RANKS.stop))
    chain = Chain(node, taken)
    return reader(node, chain), chain.nodes


def _convolution(node: Node, chain: Chain) -> Convolution:
    found = in_layout(convolutions.read_convolution(node), *_LAYOUTS)
    require(found.is_regular or found.has_multiplier, "its groups are irregular")
    data, weight = node.inputs
    return Convolution(data, weight, found, _epilogue(chain, found.result.channel_axis))


def _product(node: Node, chain: Chain) -> Dense | Matmul:
    (left, right), found = node.inputs, convolutions.read_matrix_product(node)
    if found is None:
        raise Unsupported("an operand is no matrix")
    ranks = len(left.shape), len(right.shape)
    if ranks[1] == 2 and not found.transposed[0]:
        order = (0, 1) if found.transposed[1] else (1, 0)
        return Dense(left, right, order, _epilogue(chain, len(node.shape) - 1))
    require(ranks[0] == ranks[1], "its operands differ in rank")
    return Matmul(left, right, found.transposed)


def _epilogue(chain: Chain, channel_axis: int) -> Epilogue:
    result = chain.last.tensor
    bias = residual = activation = None
    if (add := chain.next("nn.bias_add", "add")) and chain.is_bias(add, channel_axis):
        bias = chain.other_operand(add)
        chain.nodes.append(add)
    if (add := chain.next("add")) and chain.other_operand(add).type == result:
        residual = chain.other_operand(add)
        chain.nodes.append(add)
    if last := chain.next(*_ACTIVATIONS):
        activation = _activation(last)
        chain.nodes.extend([last] if activation else [])
    elif swish := _swish(chain):
        activation = Activation("swish", 1.0)
        chain.nodes.extend(swish)
    return Epilogue(bias, residual, activation)


def _swish(chain: Chain) -> list[Node]:
    """The two operators of x * sigmoid(x), if nothing else uses x."""
    users = sorted(chain.last.users, key=lambda user: user.op != "sigmoid")
    if [user.op for user in users] != ["sigmoid", "multiply"] or users[0].users != users[1:]:
        return []
    return [] if any(user in chain.taken for user in users) else users


def _activation(node: Node) -> Activation | None:
    if node.op == "clip":
        low, high = node.attrs["a_min"], node.attrs["a_max"]
        return Activation("clip", float(low), float(high)) if low <= high else None
    return Activation(_ACTIVATIONS[str(node.op)], float(node.attrs.get("alpha", 0)))


def _unary(node: Node, _: Chain) -> Unary:
    if (activation := _activation(node)) is None:
        raise Unsupported("its bounds are reversed")
    return Unary(node.inputs[0], activation)


def _binary(node: Node, _: Chain) -> Binary:
    left, right = node.inputs
    rank = len(node.shape)
    if node.op == "nn.bias_add":
        axis = node.attrs["axis"] % rank
        shape = tuple(e if i == axis else 1 for i, e in enumerate(node.shape))
        return Binary(left, right, shape, "add")
    if left.type != node.type and node.op != "subtract":
        left, right = right, left
    require(left.type == node.type, "its first operand is broadcast")
    shape = (1,) * (rank - len(right.shape)) + right.shape
    return Binary(left, right, shape, _BINARY[str(node.op)])


def _pool(node: Node, _: Chain) -> Pool:
    found = convolutions.read_pool(node)
    require(found or "adaptive" not in str(node.op), "its result is not 1x1")
    found = in_layout(found, *_LAYOUTS)
    require(all(axis.dilation == 1 for axis in found.window), "its window is dilated")
    # ceil_mode lets the last window reach past the padding.
    window = Window(replace(a, after=max(a.after, a.overhang)) for a in found.window)
    require(all(max(a.before, a.after) < a.taps for a in window), "a window is all padding")
    algorithm = "avg_exclude_padding" if found.is_average else "max"
    if found.counts_padding and any(found.window.padding):
        require(window == found.window, "it counts its padding, and ceil_mode reaches past that")
        algorithm = "avg_include_padding"
    return Pool(node.inputs[0], algorithm, found.data.axes, window)


def _mean(node: Node, _: Chain) -> Pool:
    shape = node.inputs[0].shape
    require(len(shape) == 4, "its input is no image")
    axes = named_axes(node) or ()
    require(axes in ((2, 3), (1, 2)), "it is not a mean over height and width")
    order, size = (0, 1 if 3 in axes else 3, *axes), [shape[axis] for axis in axes]
    return Pool(node.inputs[0], "avg_exclude_padding", order, Window.over(size, size))


def _softmax(node: Node, _: Chain) -> Softmax:
    is_quantized = all(user.op == "qnn.quantize" for user in node.users) and node.users
    require(not is_quantized, "it stands for a quantized softmax, whose bits must not change")
    algorithm = "accurate" if node.op == "nn.softmax" else "log"
    return Softmax(node.inputs[0], algorithm, node.attrs["axis"] % len(node.shape))


_ACTIVATIONS = {
    "nn.relu": "relu",
    "nn.leaky_relu": "relu",
    "clip": "clip",
    "sigmoid": "logistic",
    "tanh": "tanh",
}
_BINARY = {"add": "add", "multiply": "mul", "subtract": "sub"}
_POOLS = [f"nn.{a}{b}_pool2d" for a in ("", "global_", "adaptive_") for b in ("avg", "max")]
_READERS: dict[str, Callable[[Node, Chain], Layer]] = {
    "nn.conv2d": _convolution,
    **dict.fromkeys(("nn.dense", "nn.matmul", "nn.batch_matmul"), _product),
    **dict.fromkeys(_POOLS, _pool),
    "mean": _mean,
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), _softmax),
    **dict.fromkeys(_ACTIVATIONS, _unary),
    **dict.fromkeys((*_BINARY, "nn.bias_add"), _binary),
    **dict.fromkeys(RESHAPES, lambda node, _: Reshape(node.inputs[0])),
}
