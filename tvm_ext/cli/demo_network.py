"""A small EfficientNet: inverted residual blocks with squeeze-excite gates and SiLU."""

import math

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.passes import typed

# (channels out, expansion, kernel size, stride)
_BLOCKS = ((16, 1, 3, 1), (24, 6, 3, 2), (24, 6, 3, 1), (40, 6, 5, 2))
_STEM_CHANNELS, _HEAD_CHANNELS, _CLASSES = 32, 160, 100


def efficient_network(image_size: int = 224) -> tvm.IRModule:
    layers = _Layers()
    image = relay.var("input", shape=(1, 3, image_size, image_size))
    x = layers.silu(layers.normalized("stem", image, 3, _STEM_CHANNELS, size=3, stride=2))
    width = _STEM_CHANNELS
    for number, (channels, expansion, size, stride) in enumerate(_BLOCKS):
        name, wide, y = f"block{number}", width * expansion, x
        if expansion > 1:
            y = layers.silu(layers.normalized(f"{name}.expand", y, width, wide))
        y = layers.normalized(f"{name}.depthwise", y, wide, wide, size, stride, groups=wide)
        y = layers.gated(f"{name}.gate", layers.silu(y), wide, width // 4)
        y = layers.normalized(f"{name}.project", y, wide, channels)
        x = layers.named(x + y) if (channels, stride) == (width, 1) else y
        width = channels
    x = layers.silu(layers.normalized("head", x, width, _HEAD_CHANNELS))
    return typed(tvm.IRModule.from_expr(layers.classifier(x)))


class _Layers:
    """Draws the weights, and names each operator after the layer that is being built."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._layer = ""

    def named(self, call: relay.Call) -> relay.Call:
        span = relay.Span(relay.SourceName(self._layer), 0, 0, 0, 0)
        return relay.Call(call.op, call.args, call.attrs, None, span)

    def silu(self, x: relay.Expr) -> relay.Expr:
        return self.named(x * self.named(relay.sigmoid(x)))

    def normalized(
        self, name: str, x: relay.Expr, inputs: int, outputs: int,
        size: int = 1, stride: int = 1, groups: int = 1,
    ) -> relay.Expr:  # fmt: skip
        self._layer = name
        weight = self._weight(outputs, inputs // groups, size, size)
        shape = {"kernel_size": size, "strides": stride, "padding": size // 2, "groups": groups}
        x = self.named(relay.nn.conv2d(x, weight, channels=outputs, **shape))
        scale, variance = self._vector(outputs, around=1), self._vector(outputs, around=1)
        norm = relay.nn.batch_norm(x, scale, self._vector(outputs), self._vector(outputs), variance)
        return relay.TupleGetItem(self.named(norm.astuple()), 0)

    def gated(self, name: str, x: relay.Expr, channels: int, squeezed: int) -> relay.Expr:
        self._layer = name
        gate = self.named(relay.mean(x, axis=[2, 3], keepdims=True))
        gate = self._pointwise(
            self.silu(self._pointwise(gate, channels, squeezed)), squeezed, channels
        )
        return self.named(x * self.named(relay.sigmoid(gate)))

    def classifier(self, x: relay.Expr) -> relay.Expr:
        self._layer = "classifier"
        x = self.named(relay.nn.batch_flatten(self.named(relay.nn.global_avg_pool2d(x))))
        x = self.named(relay.nn.dense(x, self._weight(_CLASSES, _HEAD_CHANNELS)))
        return self.named(relay.nn.bias_add(x, self._vector(_CLASSES)))

    def _pointwise(self, x: relay.Expr, inputs: int, outputs: int) -> relay.Expr:
        weight = self._weight(outputs, inputs, 1, 1)
        x = self.named(relay.nn.conv2d(x, weight, channels=outputs, kernel_size=1))
        return self.named(relay.nn.bias_add(x, self._vector(outputs)))

    def _weight(self, *shape: int) -> relay.Constant:
        """Scaled so that activations neither vanish nor grow, and the outputs prove something."""
        deviation = math.sqrt(3 / math.prod(shape[1:]))
        return relay.const(self._rng.normal(0, deviation, shape).astype("float32"))

    def _vector(self, length: int, around: float = 0) -> relay.Constant:
        return relay.const(self._rng.uniform(around - 0.1, around + 0.1, length).astype("float32"))
