"""Seeded random graphs for the layout passes, and checks that the passes keep their promises."""

import random
from string import ascii_uppercase

import numpy as np
import tvm
from tvm import relay

from testbed.interpreter import interpret
from tvm_ext.checking.comparison import assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.ir.graph import Graph, constant
from tvm_ext.ir.passes import typed
from tvm_ext.layout import ConvertLayout, PackLayouts, SinkLayoutTransforms
from tvm_ext.layout.dataflow import Dataflow
from tvm_ext.layout.planning import modelled_cost

_Tensor = tuple[relay.Expr, tuple[int, ...]]
_CONVOLVED = ((1, 6, 2, 4), (1, 8, 2, 4))  # few shapes, so that few kernels are compiled


class _Grower:
    """Adds one random operator at a time, to one of the newest tensors."""

    def __init__(self, seed: int, *, convolutions: bool) -> None:
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.input = relay.var("x", shape=_CONVOLVED[0])
        self.tensors: list[_Tensor] = [(self.input, _CONVOLVED[0])]
        self.steps = [self.unary, self.binary, self.reduce, self.cut, self.grow, self.reshape]
        self.steps += [self.transpose, *([self.convolve] * 2 if convolutions else [self.pack])]

    def step(self) -> None:
        x, shape = self.rng.choice(self.tensors[-3:])
        y = self.rng.choice(self.steps)(x, shape, self.rng.randrange(len(shape)))
        self.tensors.append((y, tuple(map(int, relay.transform.InferTypeLocal(y).shape))))

    def constant(self, *shape: int, low: float = -1) -> relay.Expr:
        return constant(self.numbers.uniform(low, 1, shape), "float32")

    def unary(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        if self.rng.random() < 0.3:  # minus infinity in a padding lane
            return relay.log(relay.abs(x) + self.constant(*shape, low=0.5))
        return self.rng.choice([relay.nn.relu, relay.sigmoid, relay.tanh, relay.cos])(x)

    def binary(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        alike = [y for y, own in self.tensors if own == shape]
        smaller = self.constant(*(self.rng.choice([1, extent]) for extent in shape[axis:]))
        other = self.rng.choice([self.rng.choice(alike), smaller])
        return self.rng.choice([relay.add, relay.subtract, relay.maximum])(x, other)

    def reduce(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        axes = sorted({axis, self.rng.randrange(len(shape))})
        function = self.rng.choice([relay.sum, relay.mean, relay.max, relay.min])
        if len(shape) > 3 and self.rng.random() < 0.2:
            return function(x, axes)
        return x - function(x, axes, keepdims=True)

    def cut(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        at = self.rng.choice([0, 4, self.rng.randrange(9)]) % shape[axis]
        if at and self.rng.random() < 0.5:
            return relay.concatenate(list(relay.split(x, [at], axis))[::-1], axis)
        end = self.rng.randint(at + 1, shape[axis])
        return relay.strided_slice(x, [at], [end], [self.rng.choice([1, 1, 2])], axes=[axis])

    def grow(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        if np.prod(shape) > 500 or self.rng.random() < 0.2:
            return relay.reverse(x, axis)
        if self.rng.random() < 0.5:
            return relay.concatenate([x, relay.sigmoid(x)], axis)
        widths = [(0, 0)] * len(shape)
        widths[axis] = self.rng.choice([(0, 2), (4, 0), (1, 1)])
        return relay.nn.pad(x, widths, self.rng.choice([0.0, 0.5]))

    def reshape(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        if len(shape) > 4 or (len(shape) > 2 and self.rng.random() < 0.5):
            return relay.reshape(x, [*shape[: max(axis - 1, 0)], -1, *shape[max(axis, 1) + 1 :]])
        factor = self.rng.choice([n for n in (1, 2, 3, 4) if shape[axis] % n == 0])
        return relay.reshape(x, [*shape[:axis], -1, factor, *shape[axis + 1 :]])

    def transpose(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        return relay.transpose(x, self.rng.sample(range(len(shape)), len(shape)))

    def pack(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        names = ascii_uppercase[: len(shape)]
        if len(shape) > 4 or (axis and self.rng.random() < 0.5):
            plain = names[:-1]
            packed = f"{plain}{shape[-1]}{plain[axis - 1].lower()}"
            other = self.rng.choice(["", f"2{plain[axis - 1].lower()}"])
            return relay.layout_transform(x, packed, plain + other)
        order = "".join(self.rng.sample(names, len(names)))
        return relay.layout_transform(
            x, names, f"{order}{self.rng.choice('24')}{names[axis].lower()}"
        )

    def convolve(self, x: relay.Expr, shape: tuple[int, ...], axis: int) -> relay.Expr:
        wanted = shape if shape in _CONVOLVED else self.rng.choice(_CONVOLVED)
        if len(shape) != 4:
            x, shape = relay.reshape(x, (1, -1, 1, 1)), (1, int(np.prod(shape)), 1, 1)
        if shape != wanted:
            widths = [(0, max(new - old, 0)) for old, new in zip(shape, wanted, strict=True)]
            x = relay.strided_slice(relay.nn.pad(x, widths), [0] * 4, wanted)
        if self.rng.random() < 0.3:
            return relay.nn.conv2d(x, self.constant(wanted[1], 1, 1, 1), groups=wanted[1])
        return relay.nn.conv2d(x, self.constant(self.rng.choice(_CONVOLVED)[1], wanted[1], 1, 1))


def random_graph(seed: int, *, convolutions: bool, steps: int = 16) -> tvm.IRModule:
    grower = _Grower(seed, convolutions=convolutions)
    for _ in range(steps):
        grower.step()
    results = relay.Tuple([x for x, _ in grower.tensors[-3:]])
    return typed(tvm.IRModule.from_expr(relay.Function([grower.input], results)))


def cost(mod: tvm.IRModule) -> int:
    return modelled_cost(Dataflow(Graph(mod["main"].body)))


def check_values(before: tvm.IRModule, after: tvm.IRModule) -> None:
    inputs = random_inputs(before)
    assert_close(interpret(before, inputs), interpret(after, inputs), rtol=1e-3, atol=1e-3)


def check_sinking(before: tvm.IRModule) -> bool:
    """Raise unless the pass keeps its promises; say whether it gained anything."""
    after = SinkLayoutTransforms()(before)
    check_values(before, after)
    assert cost(after) <= cost(before)
    tvm.ir.assert_structural_equal(SinkLayoutTransforms()(after), after)
    return cost(after) < cost(before)


def check_packing(before: tvm.IRModule) -> None:
    check_values(before, PackLayouts(4)(before))
    check_values(before, ConvertLayout({"nn.conv2d": ["NCHW4c", "default"]})(before))
