"""Reading Relay operators as the layers that we run on oneDNN. Whatever else is declined."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tvm_ext.backends.backend import (
    RESHAPES,
    Chain,
    Unsupported,
    four_sided,
    is_per_channel,
    require,
    static_tensor,
)
from tvm_ext.ir.graph import Node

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
class Window:
    order: Axes  # where N, C, H and W are in the Relay tensor
    strides: Axes
    padding: Axes  # top, left, bottom, right


@dataclass(frozen=True)
class Convolution:
    data: Node
    weight: Node
    weight_order: Axes  # where O, I, H and W are
    groups: int
    dilation: Axes
    window: Window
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
    size: Axes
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
    attrs = node.attrs
    data, weight = node.inputs
    order = _order(attrs["data_layout"], attrs["out_layout"])
    kernel_layout, groups = attrs["kernel_layout"], attrs["groups"]
    require(sorted(kernel_layout) == sorted("OIHW"), f"its weights are in {kernel_layout}")
    weight_order = tuple(kernel_layout.index(axis) for axis in "OIHW")
    outputs, inputs = (weight.tensor.shape[axis] for axis in weight_order[:2])
    channels, result_channels = data.tensor.shape[order[1]], node.tensor.shape[order[1]]
    # Relay also writes a depthwise weight as (channels, multiplier).
    is_depthwise = groups == channels == outputs and outputs * inputs == result_channels
    is_regular = inputs * groups == channels and outputs == result_channels
    require(is_depthwise or (is_regular and outputs % groups == 0), "its groups are irregular")
    padding = four_sided(attrs["padding"])
    require(min(padding) >= 0, "its padding is negative")
    window = Window(order, attrs["strides"], padding)
    return Convolution(
        data, weight, weight_order, groups, attrs["dilation"], window, _epilogue(chain, order[1])
    )


def _product(node: Node, chain: Chain) -> Dense | Matmul:
    left, right = node.inputs
    flags = bool(node.attrs.get("transpose_a")), bool(node.attrs.get("transpose_b", True))
    ranks = len(left.tensor.shape), len(right.tensor.shape)
    if ranks[1] == 2 and ranks[0] >= 1 and not flags[0]:
        order = (0, 1) if flags[1] else (1, 0)
        return Dense(left, right, order, _epilogue(chain, len(node.tensor.shape) - 1))
    require(ranks[0] == ranks[1] >= 2, "its operands differ in rank")
    return Matmul(left, right, flags)


def _epilogue(chain: Chain, channel_axis: int) -> Epilogue:
    result = chain.last.tensor
    bias = residual = activation = None
    if (add := chain.next("nn.bias_add", "add")) and add.type == result:
        other = chain.other_operand(add)
        if add.op == "add":
            is_bias = is_per_channel(other.tensor, result, channel_axis)
        else:
            on_channels = add.attrs["axis"] % len(result.shape) == channel_axis
            is_bias = on_channels and add.inputs[0] is chain.last
        if is_bias:
            bias = other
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
    rank = len(node.tensor.shape)
    if node.op == "nn.bias_add":
        axis = node.attrs["axis"] % rank
        shape = tuple(e if i == axis else 1 for i, e in enumerate(node.tensor.shape))
        return Binary(left, right, shape, "add")
    if left.type != node.type and node.op != "subtract":
        left, right = right, left
    require(left.type == node.type, "its first operand is broadcast")
    shape = (1,) * (rank - len(right.tensor.shape)) + right.tensor.shape
    return Binary(left, right, shape, _BINARY[str(node.op)])


def _pool(node: Node, _: Chain) -> Pool:
    attrs = node.attrs
    order = _order(attrs["layout"], attrs["out_layout"])
    require(set(attrs["dilation"]) == {1}, "its window is dilated")
    size, strides, asked = attrs["pool_size"], attrs["strides"], four_sided(attrs["padding"])
    padding = list(asked)
    for i, axis in enumerate(order[2:]):  # ceil_mode lets the last window reach past the padding
        reach = (node.tensor.shape[axis] - 1) * strides[i] + size[i]
        padding[i + 2] = max(asked[i + 2], reach - node.inputs[0].tensor.shape[axis] - asked[i])
    require(all(0 <= p < size[i % 2] for i, p in enumerate(padding)), "a window is all padding")
    algorithm = "max" if node.op == "nn.max_pool2d" else "avg_exclude_padding"
    if attrs.get("count_include_pad") and any(asked):
        require(tuple(padding) == asked, "it counts its padding, and ceil_mode reaches past that")
        algorithm = "avg_include_padding"
    return Pool(node.inputs[0], algorithm, size, Window(order, strides, tuple(padding)))


def _global_pool(node: Node, _: Chain) -> Pool:
    data = node.inputs[0]
    require(len(data.tensor.shape) == 4, "its input is no image")
    if node.op == "mean":
        axes = {axis % 4 for axis in node.attrs["axis"] or ()}
        is_spatial = axes in ({2, 3}, {1, 2}) and not node.attrs["exclude"]
        require(is_spatial, "it is not a mean over height and width")
        order = _order("NCHW" if 3 in axes else "NHWC")
    else:
        order = _order(node.attrs["layout"], node.attrs["out_layout"])
        require(all(node.tensor.shape[axis] == 1 for axis in order[2:]), "its result is not 1x1")
    size = tuple(data.tensor.shape[axis] for axis in order[2:])
    algorithm = "max" if "max" in str(node.op) else "avg_exclude_padding"
    return Pool(data, algorithm, size, Window(order, (1, 1), (0, 0, 0, 0)))


def _softmax(node: Node, _: Chain) -> Softmax:
    is_quantized = all(user.op == "qnn.quantize" for user in node.users) and node.users
    require(not is_quantized, "it stands for a quantized softmax, whose bits must not change")
    algorithm = "accurate" if node.op == "nn.softmax" else "log"
    return Softmax(node.inputs[0], algorithm, node.attrs["axis"] % len(node.tensor.shape))


def _order(layout: str, out_layout: str = "") -> Axes:
    require(layout in _LAYOUTS, f"its layout is {layout}, not NCHW or NHWC")
    require(out_layout in ("", layout), "it changes the layout")
    return tuple(layout.index(axis) for axis in "NCHW")


_ACTIVATIONS = {
    "nn.relu": "relu",
    "nn.leaky_relu": "relu",
    "clip": "clip",
    "sigmoid": "logistic",
    "tanh": "tanh",
}
_BINARY = {"add": "add", "multiply": "mul", "subtract": "sub"}
_GLOBAL_POOLS = [f"nn.{a}_{b}_pool2d" for a in ("global", "adaptive") for b in ("avg", "max")]
_READERS: dict[str, Callable[[Node, Chain], Layer]] = {
    "nn.conv2d": _convolution,
    **dict.fromkeys(("nn.dense", "nn.matmul", "nn.batch_matmul"), _product),
    **dict.fromkeys(("nn.max_pool2d", "nn.avg_pool2d"), _pool),
    **dict.fromkeys((*_GLOBAL_POOLS, "mean"), _global_pool),
    **dict.fromkeys(("nn.softmax", "nn.log_softmax"), _softmax),
    **dict.fromkeys(_ACTIVATIONS, _unary),
    **dict.fromkeys((*_BINARY, "nn.bias_add"), _binary),
    **dict.fromkeys(RESHAPES, lambda node, _: Reshape(node.inputs[0])),
}
