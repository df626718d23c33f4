"""The pass that turns the float operators between dequantize and quantize into integer layers.

Integers travel forward from each dequantize, through all that only moves or selects them. A
quantize then reaches back, through activations and reshapes, to the operator that computes.
"""

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.builder import Tensor, building, emit, spanned
from tvm_ext.ir.convolutions import read_pool
from tvm_ext.ir.graph import Graph, Kind, Node, same, with_body
from tvm_ext.ir.mutator import rewrite
from tvm_ext.ir.operators import Family, family_of, has_elements, input_shape, read_reduction
from tvm_ext.ir.passes import module_pass, open_functions, with_functions
from tvm_ext.ir.quantization import Arithmetic, arithmetic_of
from tvm_ext.quantized import weights
from tvm_ext.quantized.calls import scalars, with_attrs_of
from tvm_ext.quantized.grids import Grid, OnGrid, Walk

_LAYERS = ("nn.conv2d", "nn.conv2d_transpose", "nn.dense")
_BINARY = {"add": relay.qnn.add, "subtract": relay.qnn.subtract, "multiply": relay.qnn.mul}
_UNARY = {"sigmoid": relay.qnn.sigmoid, "tanh": relay.qnn.tanh}
_SELECTING = (
    *("transpose", "strided_slice", "take", "gather", "gather_nd", "reverse", "tile", "repeat"),
    *("broadcast_to", "max", "min", "nn.depth_to_space", "nn.space_to_depth"),
    *("nn.max_pool2d", "nn.global_max_pool2d"),
)
_LOOK_BACK = 8  # operators between a quantize and the one that computes


def FuseQdq() -> tvm.transform.Pass:
    """Run the layers of a function that `load` has marked in integers, and keep its weights small.

        quantize(conv(dequantize(x), dequantize(w)) + b)  ->  requantize(qnn.conv2d(x, w) + b')
        conv(x, dequantize(w))                            ->  conv(x, float(w)) * scale

    Each result is within one step of the float operators'. Under LiteRT's arithmetic, whose
    importer writes the integer layers itself, only the weights are concerned.
    """
    return module_pass("FuseQdq", _fuse_module, opt_level=0)


def _fuse_module(mod: tvm.IRModule) -> tvm.IRModule:
    changed = {}
    for name, function in open_functions(mod):
        if (arithmetic := arithmetic_of(function)) is not Arithmetic.TVM:
            fusion = _Fusion(follows_data=arithmetic is Arithmetic.ONNX)
            fused = with_body(function, rewrite(Graph.of(function.body), fusion.rebuild))
            if not same(fused, function):
                changed[name] = fused
    return with_functions(mod, changed) if changed else mod


class _Fusion:
    def __init__(self, *, follows_data: bool) -> None:
        self.follows_data, self.walk = follows_data, Walk()
        self.splits: dict[Node, relay.Expr] = {}

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        fused = None
        if node.kind is Kind.ITEM or (node.op and node.is_static and has_elements(node)):
            with building(node.expr.span):
                fused = self._fused(node)
        self.walk.new[node] = fused.expr if fused else node.with_inputs(inputs)
        return self.walk.new[node]

    def _fused(self, node: Node) -> Tensor | None:
        walk = self.walk
        if node.op in _LAYERS:
            return weights.fuse_layer(walk, node)
        if node.op == "take" and (rows := weights.fuse_lookup(walk, node)):
            return rows
        if not self.follows_data:
            return None
        if node.op == "qnn.quantize":
            grid = Grid.read(node.inputs[1], node.inputs[2], node.tensor.dtype)
            return self._quantized(node.inputs[0], grid, _LOOK_BACK) if grid else None
        if node.op == "qnn.dequantize":
            levels, scale, zero = node.inputs
            grid = Grid.read(scale, zero, levels.tensor.dtype)
            if grid and node.tensor.dtype == "float32":
                walk.bytes[node] = OnGrid(walk.tensor(levels), grid)
            return None
        if moved := self._moved(node):
            walk.bytes[node] = moved
            return moved.real()
        return None

    def _moved(self, node: Node) -> OnGrid | None:
        """op(dequantize(x)) -> dequantize(op(x)), where op only moves or selects. Bit-exact."""
        walk, source = self.walk, node.inputs[0] if node.inputs else None
        if source and node.kind is Kind.ITEM:
            return self._part(node) if source.op == "split" and source.is_static else None
        if source and node.op == "concatenate" and source.kind is Kind.TUPLE:
            parts = [walk.bytes[part] for part in source.inputs if part in walk.bytes]
            grids = [part.grid for part in parts]
            if len(parts) < len(source.inputs) or not all(map(grids[0].same_as, grids)):
                return None
            joined = emit(relay.concatenate, [part.levels for part in parts], node.attrs["axis"])
            return OnGrid(joined, grids[0])
        if source is None or source not in walk.bytes:
            return None
        levels, grid = walk.bytes[source].levels, walk.bytes[source].grid
        if node.op == "nn.relu":
            return OnGrid(_clipped(levels, node, grid), grid)
        if node.op == "nn.pad" and scalars(node.inputs[1]) == [0]:
            return OnGrid(with_attrs_of(node, "nn.pad", levels, levels.like(grid.zero)), grid)
        return OnGrid(self._selected(node, levels), grid) if _selects(node) else None

    def _part(self, item: Node) -> OnGrid | None:
        split = item.inputs[0]
        if (whole := self.walk.bytes.get(split.inputs[0])) is None:
            return None
        if split not in self.splits:
            call = relay.Call(split.expr.op, [whole.levels.expr], split.expr.attrs)
            self.splits[split] = spanned(call, split.expr.span)
        part = relay.TupleGetItem(self.splits[split], item.index)
        return OnGrid(Tensor(part, item.shape, whole.grid.dtype), whole.grid)

    def _selected(self, node: Node, levels: Tensor) -> Tensor:
        if family_of(node) is Family.RESHAPE:
            return levels.reshape(*node.shape)
        others = (self.walk.new[other] for other in node.inputs[1:])
        call = relay.Call(node.expr.op, [levels.expr, *others], node.expr.attrs)
        return Tensor(spanned(call, node.expr.span), node.shape, levels.dtype)

    def _quantized(self, node: Node, grid: Grid, budget: int) -> Tensor | None:
        """The node's levels on a grid, if they can be had without its real values."""
        walk = self.walk
        if not node.is_static or not budget:
            return None
        with building(node.expr.span):
            if known := walk.bytes.get(node) or walk.sums.get(node):
                return known.moved_to(grid)
            if node.op in ("nn.relu", "clip"):
                levels = self._quantized(node.inputs[0], grid, budget - 1)
                return levels and _clipped(levels, node, grid)
            if _selects(node):
                levels = self._quantized(node.inputs[0], grid, budget - 1)
                return levels and self._selected(node, levels)
            if node.op == "concatenate" and node.inputs[0].kind is Kind.TUPLE:
                parts = [
                    self._quantized(part, grid, budget - 1)
                    or emit(relay.qnn.quantize, walk.tensor(part), *grid.operands, -1, grid.dtype)
                    for part in node.inputs[0].inputs
                ]
                return emit(relay.concatenate, parts, node.attrs["axis"])
            if node.op in ("add", "nn.bias_add") and (biased := self._biased(node, grid)):
                return biased.moved_to(grid)
            return self._computed(node, grid)

    def _biased(self, node: Node, grid: Grid) -> OnGrid | None:
        """A layer's sums, with a constant bias as integers."""
        position = int(node.inputs[1].kind is Kind.CONSTANT)
        sums, bias = self.walk.sums.get(node.inputs[1 - position]), node.inputs[position]
        if sums is None or bias.kind is not Kind.CONSTANT or sums.levels.shape != node.shape:
            return None
        axis, shape = sums.grid.axis, input_shape(node, position)
        if any(n != 1 for at, n in enumerate(shape, len(node.shape) - len(shape)) if at != axis):
            return None
        with np.errstate(all="ignore"):
            steps = bias.value.reshape(-1).astype("float64") / sums.grid.scale
            whole = np.rint(steps)
            lost = np.abs((steps - whole) * sums.grid.scale / grid.scale)
        # A dead channel's bias nearly fills int32. Kernels may start it off by one more reach.
        if not ((np.abs(whole) + 2 * sums.reach < 2**31) & (lost < 0.25)).all():
            return None
        levels = Tensor.of(np.broadcast_to(whole, node.shape[axis]), "int32")
        return OnGrid(emit(relay.nn.bias_add, sums.levels, levels, axis), sums.grid)

    def _computed(self, node: Node, grid: Grid) -> Tensor | None:
        """The qnn operator for one whose operands all have the result's dtype."""
        operands = [self.walk.bytes[x] for x in node.inputs if x in self.walk.bytes]
        if len(operands) < len(node.inputs) or {x.grid.dtype for x in operands} != {grid.dtype}:
            return None
        levels = [x.levels for x in operands]
        parameters = [part for x in operands for part in x.grid.operands] + [*grid.operands]
        if build := (_BINARY | _UNARY).get(str(node.op)):
            return emit(build, *levels, *parameters)
        if node.op == "nn.leaky_relu":
            return emit(relay.qnn.leaky_relu, *levels, node.attrs["alpha"], *parameters)
        if window := _averaged_window(node):
            return emit(relay.qnn.avg_pool2d, *levels, *parameters, **window).reshape(*node.shape)
        return None


def _selects(node: Node) -> bool:
    """Whether each element of the result is one of the first input's, whatever its scale."""
    if node.op == "image.resize2d":
        extrapolates = node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
        keeps_dtype = not node.attrs["out_dtype"]
        return node.attrs["method"] == "nearest_neighbor" and keeps_dtype and not extrapolates
    return node.op in _SELECTING or family_of(node) is Family.RESHAPE


def _clipped(levels: Tensor, node: Node, grid: Grid) -> Tensor:
    bounds = (node.attrs["a_min"], node.attrs["a_max"]) if node.op == "clip" else (0, np.inf)
    low, high = map(grid.level, bounds)
    return levels if high - low == 255 else levels.clip(low, high)


def _averaged_window(node: Node) -> dict[str, object] | None:
    """The attributes of the `avg_pool2d` that computes this average."""
    if node.op == "nn.avg_pool2d":
        return dict(node.attrs)
    if node.op == "nn.global_avg_pool2d" and (pool := read_pool(node)):
        sizes, layout = pool.window.kernel, pool.data.layout
    elif node.op == "mean" and (mean := read_reduction(node)) and len(mean.shape) == 4:
        layouts: dict[tuple[int, ...], str] = {(2, 3): "NCHW", (1, 2): "NHWC"}
        sizes, layout = tuple(mean.shape[axis] for axis in mean.axes), layouts.get(mean.axes, "")
    else:
        return None
    window = {"pool_size": sizes, "strides": (1, 1), "padding": (0, 0), "dilation": (1, 1)}
    return {**window, "layout": layout} if layout else None
