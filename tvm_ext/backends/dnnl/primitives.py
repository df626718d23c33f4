"""Each layer as oneDNN primitives. Results stay in the layout that their primitive chose."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm_ext.backends.dnnl import layers
from tvm_ext.backends.dnnl import library as api
from tvm_ext.backends.dnnl.assembly import Cell, Word
from tvm_ext.backends.dnnl.program import Program, Tensor, plain_strides
from tvm_ext.ir.graph import Node
from tvm_ext.ir.windows import Window


class LayerWriter:
    """Adds one layer to a program. `needed_later` are the tensors that it must not overwrite."""

    def __init__(
        self,
        program: Program,
        operand: Callable[[Node], Tensor],
        shape: tuple[int, ...],
        needed_later: Sequence[Tensor],
    ) -> None:
        self.program = program
        self.operand = operand
        self.shape = shape  # of the result
        self.needed_later = needed_later

    def write(self, layer: layers.Layer) -> Tensor:
        match layer:
            case layers.Convolution():
                return self._convolution(layer)
            case layers.Dense():
                return self._dense(layer)
            case layers.Matmul():
                return self._matmul(layer)
            case layers.Pool():
                return self._pool(layer)
            case layers.Softmax():
                return self._softmax(layer)
            case layers.Unary():
                return self._unary(layer)
            case layers.Binary():
                return self._binary(layer)
            case layers.Reshape():
                return self.program.reshaped(self.operand(layer.data), self.shape)

    def _convolution(self, layer: layers.Convolution) -> Tensor:
        program, found = self.program, layer.geometry
        data = program.listed(self.operand(layer.data), found.data.axes)
        weight, weight_dims = self._grouped_weight(layer)
        strides, _, *geometry = self._geometry(found.window)
        plan = self._plan(
            "convolution_forward",
            *(api.INFERENCE, api.DIRECT),
            program.undecided(found.data.extents),
            program.undecided(weight_dims),
            program.plain([found.result.channels]) if layer.epilogue.bias else 0,
            program.undecided(found.result.extents),
            *(strides, *geometry),
            epilogue=layer.epilogue,
        )
        residual = self.operand(layer.epilogue.residual) if layer.epilogue.residual else None
        return self._weighted(plan, data, weight, layer.epilogue.bias, residual, self.shape)

    def _grouped_weight(self, layer: layers.Convolution) -> tuple[Tensor, list[int]]:
        """The weight, described as oneDNN lists it: [groups,] outputs, inputs, height, width."""
        weight, found = self.operand(layer.weight), layer.geometry
        dims = list(found.weight.extents)
        strides = [plain_strides(weight.shape)[axis] for axis in found.weight.axes]
        if found.groups > 1:
            outputs = found.result.channels // found.groups
            if found.is_regular:
                dims[:1], strides[:1] = [found.groups, outputs], [strides[0] * outputs, strides[0]]
            else:  # depthwise, written as (channels, multiplier)
                dims[2:2], strides[2:2] = [1], [1]
        weight = self.program.reshaped(weight, weight.shape)
        return replace(weight, descriptor=self.program.strided(dims, strides)), dims

    def _dense(self, layer: layers.Dense) -> Tensor:
        program = self.program
        weight = program.listed(self.operand(layer.weight), layer.weight_order)
        outputs, inputs = (weight.shape[axis] for axis in layer.weight_order)
        shape = (layer.data.tensor.elements // inputs, outputs)
        data = program.reshaped(self.operand(layer.data), (shape[0], inputs))
        plan = self._plan(
            "inner_product_forward",
            api.INFERENCE,
            data.descriptor,
            program.undecided([outputs, inputs]),
            program.plain([outputs]) if layer.epilogue.bias else 0,
            program.plain(shape),
            epilogue=layer.epilogue,
        )
        addend = layer.epilogue.residual
        residual = program.reshaped(self.operand(addend), shape) if addend else None
        result = self._weighted(plan, data, weight, layer.epilogue.bias, residual, shape)
        return program.reshaped(replace(result, is_plain=True), self.shape)

    def _weighted(
        self,
        plan: Cell,
        data: Tensor,
        weight: Tensor,
        bias: Node | None,
        residual: Tensor | None,
        shape: tuple[int, ...],
    ) -> Tensor:
        program = self.program
        arguments = {
            role: program.converted(tensor, program.chosen(plan, role))
            for role, tensor in ((api.SRC, data), (api.WEIGHTS, weight))
        }
        if bias is not None:
            arguments[api.BIAS] = program.reshaped(self.operand(bias), (bias.tensor.elements,))
        layout = program.chosen(plan, api.DST)
        # The primitive adds onto what its result holds, so the residual's memory is best for that.
        guarded = [*self.needed_later, *arguments.values()]
        if residual and residual.is_private and not any(residual.slots & t.slots for t in guarded):
            result = program.converted(program.listed(residual, data.order), layout)
        else:
            result = program.new(shape, data.order, layout)
            if residual:
                program.copy(program.listed(residual, data.order), result)
        program.execute(plan, {**arguments, api.DST: result})
        return result

    def _matmul(self, layer: layers.Matmul) -> Tensor:
        operands = []
        for node, transposed in zip((layer.left, layer.right), layer.transposed, strict=True):
            tensor = self._plain(node)
            order = (*tensor.order[:-2], *tensor.order[:-3:-1]) if transposed else tensor.order
            operands.append(replace(tensor, descriptor=self.program.plain(tensor.shape, order)))
        left, right = operands
        result = self._new_plain()
        plan = self._plan("matmul", left.descriptor, right.descriptor, 0, result.descriptor)
        self.program.execute(plan, {api.SRC: left, api.WEIGHTS: right, api.DST: result})
        return result

    def _pool(self, layer: layers.Pool) -> Tensor:
        program, order = self.program, layer.order
        data = program.listed(self.operand(layer.data), order)
        shape = self.shape
        if len(shape) != 4:  # a mean that drops its axes
            shape = tuple(1 if i in order[2:] else e for i, e in enumerate(data.shape))
        plan = self._plan(
            "pooling_forward",
            *(api.INFERENCE, api.POOLING[layer.algorithm], data.descriptor),
            program.undecided([shape[axis] for axis in order]),
            *self._geometry(layer.window),
        )
        result = program.new(shape, order, program.chosen(plan, api.DST))
        program.execute(plan, {api.SRC: data, api.DST: result})
        return result if shape == self.shape else program.reshaped(result, self.shape)

    def _softmax(self, layer: layers.Softmax) -> Tensor:
        data, result = self._plain(layer.data), self._new_plain()
        plan = self._plan(
            "softmax_forward",
            *(api.INFERENCE, api.SOFTMAX[layer.algorithm]),
            *(data.descriptor, result.descriptor, layer.axis),
        )
        self.program.execute(plan, {api.SRC: data, api.DST: result})
        return result

    def _unary(self, layer: layers.Unary) -> Tensor:
        data, activation = self.operand(layer.data), layer.activation
        result = self._new_like(data)
        plan = self._plan(
            "eltwise_forward",
            *(api.INFERENCE, api.ELTWISE[activation.algorithm]),
            *(data.descriptor, result.descriptor, activation.alpha, activation.beta),
        )
        self.program.execute(plan, {api.SRC: data, api.DST: result})
        return result

    def _binary(self, layer: layers.Binary) -> Tensor:
        program = self.program
        left, right = self.operand(layer.left), self.operand(layer.right)
        if right.shape == left.shape:
            right = program.converted(program.listed(right, left.order), left.descriptor)
        else:
            right = program.listed(program.reshaped(right, layer.right_shape), left.order)
        result = self._new_like(left)
        descriptors = left.descriptor, right.descriptor, result.descriptor
        plan = self._plan("binary", api.BINARY[layer.algorithm], *descriptors)
        program.execute(plan, {api.SRC: left, api.SRC_1: right, api.DST: result})
        return result

    def _plan(
        self, name: str, *arguments: Word | float, epilogue: layers.Epilogue | None = None
    ) -> Cell:
        """A primitive descriptor: oneDNN's choice of an implementation and its layouts."""
        program, attributes = self.program, self.program.attributes()
        if epilogue is not None:
            steps = program.create("dnnl_post_ops_create")
            if epilogue.residual:
                program.configure("dnnl_post_ops_append_sum", steps, 1.0, 0, 0)
            if last := epilogue.activation:
                algorithm = api.ELTWISE[last.algorithm]
                program.configure(
                    "dnnl_post_ops_append_eltwise", steps, algorithm, last.alpha, last.beta
                )
            program.configure("dnnl_primitive_attr_set_post_ops", attributes, steps)
        return program.create(
            f"dnnl_{name}_primitive_desc_create", program.engine, *arguments, attributes
        )

    def _geometry(self, window: Window) -> list[str]:
        """The strides, the kernel, the gaps between its taps, and the pads before and after."""
        axes = [(a.stride, a.taps, a.dilation - 1, a.before, a.after) for a in window]
        return [self.program.module.words(field) for field in zip(*axes, strict=True)]

    def _plain(self, node: Node) -> Tensor:
        return self.program.reshaped(self.operand(node), node.shape)

    def _new_plain(self) -> Tensor:
        order = tuple(range(len(self.shape)))
        result = self.program.new(self.shape, order, self.program.plain(self.shape))
        return replace(result, is_plain=True)

    def _new_like(self, tensor: Tensor) -> Tensor:
        result = self.program.new(tensor.shape, tensor.order, tensor.descriptor)
        return replace(result, is_plain=tensor.is_plain)
