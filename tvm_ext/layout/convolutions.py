"""Every kind of convolution as TVM's two packed ones, with the weights rearranged once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.ir.builder import Tensor, emit
from tvm_ext.ir.convolutions import Convolution, Image, read_convolution
from tvm_ext.ir.graph import Kind
from tvm_ext.ir.layouts import Layout, Piece
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import is_free
from tvm_ext.ir.windows import Axis, Window
from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.placed import Placed
from tvm_ext.layout.variants import Emitted, Variant

CONVOLUTIONS = (
    "nn.conv1d",
    "nn.conv2d",
    "nn.conv2d_transpose",
    "nn.conv3d",
    "qnn.conv2d",
    "qnn.conv2d_transpose",
)
_FOLDING_STEPS = 1.5  # to add up the lanes of a sum
_WORTH_THINNING = (
    0.65  # of a padded block's steps, which could share a kernel with their neighbours
)


@dataclass(frozen=True)
class Packable:
    """A convolution on plain data of fixed shape. One in a single dimension has height 1."""

    op: Operation
    found: Convolution
    may_be_late: bool = False  # see ir/late_weights.py

    @staticmethod
    def read(op: Operation) -> "Packable | None":
        if op.name not in CONVOLUTIONS or not op.is_readable or op.is_dynamic:
            return None
        found = read_convolution(op.node)
        if found is None or (found.is_transposed and not found.is_regular):
            return None
        if len(found.window) == 3 and (found.groups > 1 or is_free(*found.data.extents)):
            return None
        if is_free(*found.data.extents[1:], *found.weight.extents):  # only the batch may be
            return None
        is_packed = any(image.is_packed for image in (found.data, found.weight, found.result))
        return None if is_packed else Packable(op, found)

    def gains_from_thin_result(self, block: int) -> bool:
        """Whether sums along the input's channels beat those in a block that is mostly padding."""
        found, outputs = self.found, self.found.result.channels
        if found.groups > 1 or self.op.results[0].dtype != "float32" or 2 * outputs > block:
            return False
        taps = math.prod(
            -(-a.taps // a.stride) if found.is_transposed else a.taps for a in found.window
        )
        steps = outputs * (-(-found.data.channels // block) * taps + _FOLDING_STEPS)
        has_pixels = math.prod(found.result.extents[2:]) >= block
        return has_pixels and steps <= _WORTH_THINNING * found.data.channels * taps

    def packed(
        self, block: int, *, input_block: int | None = None, is_thin: bool = False, cost: int = 0
    ) -> Variant:
        """Only a convolution without groups can read another block than it writes.

        A thin result is one block of just its channels.
        """
        op, found = self.op, self.found
        written = found.result.channels if is_thin else block
        data, result = _packed(found.data, input_block or block), _packed(found.result, written)

        def write(x: Placed, weight: Placed, *quantization: Placed) -> Emitted:
            depthwise = found.data.channels == found.result.channels == found.groups > 1
            x = x if depthwise else x.with_finite_padding()
            image, kernel = x.tensor, weight.tensor.transpose(*found.weight.axes)
            if len(found.window) == 1:
                image = image.reshape(*image.shape[:2], 1, *image.shape[2:])
                kernel = kernel.reshape(*kernel.shape[:2], 1, kernel.shape[2])
            image, kernel = self._in_working_dtype(image, kernel, quantization)
            physical = result.physical(op.results[0].shape)
            if found.is_transposed:
                y = self._transposed(image, kernel, block, physical)
            elif len(found.window) == 3:
                y = self._by_planes(image, kernel, written).reshape(*physical)
            elif self._is_late(image.shape[4], written):
                layout, window = found.weight.layout, found.window
                y = self._call(image, weight.tensor, layout, window, found.result.channels, written)
            else:
                # A depthwise weight may come as (channels, multiplier, height, width).
                per_group = found.data.channels // found.groups
                kernel = kernel.reshape(found.result.channels, per_group, *kernel.shape[2:])
                y = self._convolve(image, kernel, found.window.as_2d(), written).reshape(*physical)
            return Emitted(y, 0 if x.with_finite_padding() is x else None)

        return Variant((data, *(value.plain for value in op.operands[1:]), result), write, cost)

    def _is_late(self, input_block: int, block: int) -> bool:
        """Whether the weight is a constant of floats, whose packed form is only another order."""
        found, source = self.found, self.op.node.inputs[1]
        is_ordinary = len(found.window) == 2 and found.groups == 1 and found.is_regular
        fits = input_block == block and not any(n % block for n in found.weight.extents[:2])
        is_float = {port.dtype for port in self.op.ports} == {"float32"}
        is_constant = source.kind is Kind.CONSTANT
        return self.may_be_late and is_ordinary and fits and is_float and is_constant

    def _in_working_dtype(
        self, image: Tensor, kernel: Tensor, quantization: tuple[Placed, ...]
    ) -> tuple[Tensor, Tensor]:
        """Integers without their zero points. TVM's own 8-bit packed kernel saturates."""
        narrow = image.dtype in BYTE_DTYPES and kernel.dtype in BYTE_DTYPES
        if not narrow and not quantization:
            return image, kernel
        dtype = "int16" if narrow else "int32"
        image, kernel = image.astype(dtype), kernel.astype(dtype)
        if not quantization:
            return image, kernel
        image_zero, kernel_zero = (placed.tensor.astype(dtype) for placed in quantization[:2])
        count = kernel_zero.size
        if self.found.is_transposed or count == kernel.shape[0]:
            kernel_zero = kernel_zero.reshape(count, 1, 1, 1)
        elif count > 1:
            kernel_zero = kernel_zero.reshape(*kernel.shape[:2], 1, 1)
        return _less(image, image_zero), _less(kernel, kernel_zero)

    def _convolve(self, image: Tensor, kernel: Tensor, window: Window, block: int) -> Tensor:
        """`kernel` is OIHW, where I counts the channels of one group."""
        outputs, per_group = kernel.shape[:2]
        groups, input_block = self.found.groups, image.shape[4]
        blocks = -(-outputs // block)
        make = relay.nn.contrib_conv2d_nchwc
        if outputs == groups > 1 and per_group == 1:
            make, groups, input_block = relay.nn.contrib_depthwise_conv2d_nchwc, blocks * block, 1
        elif groups > 1:
            kernel, groups = _merge_groups(kernel, groups, block)
            wanted = -(-groups * kernel.shape[1] // block)
            image = image.resize([image.shape[0], wanted, *image.shape[2:]])
        pieces = (*map(Piece, range(4)), Piece(1, input_block), Piece(0, block))
        layout = Layout(pieces, "OIHW")
        weight = Placed(kernel, kernel.shape, Layout.plain(4)).to(layout).tensor
        channels = outputs if self.found.groups == 1 else weight.shape[0] * block
        result = self._call(
            image, weight, layout.spell("OIHW"), window, channels, block, groups, make
        )
        return result.resize([result.shape[0], blocks, *result.shape[2:]])

    def _call(
        self, image: Tensor, weight: Tensor, kernel_layout: str, window: Window, channels: int,
        block: int, groups: int = 1, make: Callable = relay.nn.contrib_conv2d_nchwc,
    ) -> Tensor:  # fmt: skip
        """TVM rounds `channels` up to whole blocks. Our kernels skip what that adds."""
        call = make(
            image.expr,
            weight.expr,
            **window.attrs("kernel_size"),
            groups=groups,
            channels=channels,
            data_layout=f"NCHW{image.shape[4]}c",
            kernel_layout=kernel_layout,
            out_layout=f"NCHW{block}c",
            out_dtype=self.op.results[0].dtype,
        )
        shape = (image.shape[0], -(-channels // block), *(axis.outputs for axis in window), block)
        return Tensor(self.op.spanned(call), shape, self.op.results[0].dtype)

    def _by_planes(self, image: Tensor, kernel: Tensor, block: int) -> Tensor:
        """In two dimensions: each plane is an image, whose channels are all the planes under it."""
        planes, *others = self.found.window
        batch, _, chunks, *rest = image.shape
        padded = image
        if planes.is_padded:
            widths = [(0, 0), (planes.before, max(planes.overhang, 0)), *[(0, 0)] * 4]
            padded = emit(relay.nn.pad, image, widths)
        reach = (planes.outputs - 1) * planes.stride + 1
        starts = (tap * planes.dilation for tap in range(planes.taps))
        under = [padded.sliced({1: slice(n, n + reach, planes.stride)}).expr for n in starts]
        shape = (batch, planes.outputs, planes.taps * chunks, *rest)
        stacked = Tensor(relay.concatenate(under, 2) if under[1:] else under[0], shape, image.dtype)
        outputs, _, *taps = kernel.shape
        kernel = kernel.resize([outputs, chunks * rest[-1], *taps]).transpose(0, 2, 1, 3, 4)
        flat = kernel.reshape(outputs, -1, *taps[1:])
        return self._convolve(stacked.reshape(-1, *shape[2:]), flat, Window(others), block)

    def _transposed(
        self, image: Tensor, kernel: Tensor, block: int, physical: tuple[int, ...]
    ) -> Tensor:
        """One ordinary convolution for each phase of the stride, then interleaved."""
        forward, groups = self.found.window, self.found.groups
        inputs, per_group = self.found.data.channels // groups, kernel.shape[0]
        kernel = _dilated(kernel, forward)
        rows, columns = (axis.stride for axis in forward)
        axes, begin = zip(*map(_phase, forward), strict=True)
        window = Window(axes)
        down, across = window.kernel
        kernel = kernel.resize([*kernel.shape[:2], down * rows, across * columns])
        kernel = kernel.reshape(per_group, groups, inputs, down, rows, across, columns)
        kernel = kernel.flip(3, 5).transpose(4, 6, 1, 0, 2, 3, 5)
        one_phase = [per_group * groups, inputs, down, across]
        kernel = kernel.reshape(rows * columns, *one_phase)
        lanes = physical[-1]
        if groups == 1:
            padded = kernel.resize([rows * columns, physical[1] * lanes, *one_phase[1:]])
            stacked = padded.reshape(math.prod(padded.shape[:2]), *one_phase[1:])
            # Thin phases of one row share a block, in which they are interleaved already.
            columns, lanes = (1, columns * lanes) if columns * lanes <= block else (columns, lanes)
            phases = self._convolve(image, stacked, window, lanes)
        else:
            kernels = (
                kernel.resize([1, *one_phase], [n, 0, 0, 0, 0]) for n in range(rows * columns)
            )
            parts = [self._convolve(image, k.reshape(*one_phase), window, block) for k in kernels]
            phases = parts[0]
            if parts[1:]:
                shape = (physical[0], len(parts) * physical[1], *phases.shape[2:])
                phases = Tensor(relay.concatenate([p.expr for p in parts], 1), shape, phases.dtype)
        batch, _, height, width, _ = phases.shape
        tiles = phases.reshape(batch, rows, columns, physical[1], height, width, lanes)
        whole = tiles.transpose(0, 3, 4, 1, 5, 2, 6)
        whole = whole.reshape(
            batch, physical[1], height * rows, width * forward.columns.stride, physical[-1]
        )
        return whole.resize(physical, [0, 0, *begin, 0])


def _packed(image: Image, block: int) -> Layout:
    """The planes of a volume lie outside its channels."""
    batch, channels, *spatial = image.axes
    axes = (batch, *spatial[:-2], channels, *spatial[-2:])
    return Layout((*map(Piece, axes), Piece(channels, block)), image.layout)


def _less(x: Tensor, zero_point: Tensor) -> Tensor:
    return x if zero_point.array is not None and not zero_point.array.any() else x - zero_point


def _phase(forward: Axis) -> tuple[Axis, int]:
    """The window of each phase of a transpose, and where the result begins once they interleave."""
    taps = -(-forward.span() // forward.stride)
    first = min(forward.before // forward.stride, taps - 1)
    last = (forward.before + forward.size - 1) // forward.stride
    pads = taps - 1 - first, max(last + 1 - forward.outputs, 0)
    return Axis(forward.outputs, 0, taps).padded(*pads), forward.before - first * forward.stride


def _dilated(kernel: Tensor, window: Window) -> Tensor:
    *channels, height, width = kernel.shape
    down, across = (axis.dilation for axis in window)
    spaced = kernel.reshape(*channels, height, 1, width, 1)
    spaced = spaced.resize([*channels, height, down, width, across])
    whole = spaced.reshape(*channels, height * down, width * across)
    return whole.resize([*channels, *(axis.span() for axis in window)])


def _merge_groups(kernel: Tensor, groups: int, block: int) -> tuple[Tensor, int]:
    """Join narrow groups, with zeros between them, until each holds whole blocks of channels."""
    inputs, outputs, size = kernel.shape[1], kernel.shape[0] // groups, kernel.shape[2:]
    joined = block // math.gcd(block, inputs, outputs)
    if joined == 1:
        return kernel, groups
    if groups * groups <= -(-groups // joined) * joined * joined:
        joined = groups
    merged = -(-groups // joined)
    by_group = kernel.reshape(groups, outputs, inputs, *size)
    by_group = by_group.resize([merged * joined, outputs, inputs, *size])
    diagonal = np.eye(joined, dtype=bool).reshape(1, joined, 1, joined, 1, 1, 1)
    spread = by_group.reshape(merged, joined, outputs, 1, inputs, *size).masked(diagonal, 0)
    return spread.reshape(merged * joined * outputs, joined * inputs, *size), merged
