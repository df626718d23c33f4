"""Every kind of convolution as TVM's two packed ones, with the weights rearranged once."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_ext.layout.dataflow import Operation
from tvm_ext.layout.layouts import Layout, Piece
from tvm_ext.layout.terms import Placed, Term
from tvm_ext.layout.variants import Emitted, Variant

CONVOLUTIONS = (
    "nn.conv1d",
    "nn.conv2d",
    "nn.conv2d_transpose",
    "qnn.conv2d",
    "qnn.conv2d_transpose",
)


@dataclass(frozen=True)
class _Window:
    strides: tuple[int, ...]
    padding: tuple[int, ...]  # top, left, bottom, right
    dilation: tuple[int, ...]


class Convolution:
    """A convolution on plain data of fixed shape. One in a single dimension has height 1."""

    def __init__(self, op: Operation, orders: list[list[int]]) -> None:
        self.op = op
        self._data_axes, self._weight_axes, self._result_axes = orders
        self.groups: int = op.attrs["groups"]
        self.in_channels = op.operands[0].shape[self._data_axes[1]]
        self.out_channels = op.results[0].shape[self._result_axes[1]]

    @staticmethod
    def read(op: Operation) -> "Convolution | None":
        if op.name not in CONVOLUTIONS or not op.is_readable or op.is_dynamic:
            return None
        image = "W" if op.name == "nn.conv1d" else "HW"
        data, kernel = op.attrs["data_layout"], op.attrs["kernel_layout"]
        pairs = [(data, "NC"), (kernel, "OI"), (op.attrs["out_layout"] or data, "NC")]
        if any(sorted(text) != sorted(first + image) for text, first in pairs):
            return None
        found = Convolution(op, [[text.index(x) for x in first + image] for text, first in pairs])
        # Without `channels`, TVM gives a grouped transposed convolution too small a type.
        filters = op.operands[1].shape[kernel.index("O")] * found.groups
        return None if "transpose" in op.name and filters != found.out_channels else found

    def packed(self, block: int, *, input_block: int | None = None, cost: int = 0) -> Variant:
        """Only a convolution without groups can read another block than it writes."""
        op = self.op
        names = op.attrs["data_layout"]
        data = _packed(self._data_axes, input_block or block, names)
        result = _packed(self._result_axes, block, op.attrs["out_layout"] or names)

        def emit(x: Placed, weight: Placed, *quantization: Placed) -> Emitted:
            depthwise = self.in_channels == self.out_channels == self.groups > 1
            x = x if depthwise else x.with_finite_padding()
            image, kernel = x.term, weight.term.transpose(self._weight_axes)
            if op.name == "nn.conv1d":
                image = image.reshape([*image.shape[:2], 1, *image.shape[2:]])
                kernel = kernel.reshape([*kernel.shape[:2], 1, kernel.shape[2]])
            image, kernel = self._in_working_dtype(image, kernel, quantization)
            physical = result.physical(op.results[0].shape)
            if "transpose" in op.name:
                y = self._transposed(image, kernel, block, physical)
            else:
                # A depthwise weight may come as (channels, multiplier, height, width).
                per_group = self.in_channels // self.groups
                kernel = kernel.reshape([self.out_channels, per_group, *kernel.shape[2:]])
                y = self._convolve(image, kernel, self._window(), block).reshape(physical)
            return Emitted(y, 0 if x.with_finite_padding() is x else None)

        return Variant((data, *(value.plain for value in op.operands[1:]), result), emit, cost)

    def _window(self) -> _Window:
        strides, padding, dilation = (self.op.attrs[k] for k in ("strides", "padding", "dilation"))
        if self.op.name == "nn.conv1d":
            return _Window((1, *strides), (0, padding[0], 0, padding[-1]), (1, *dilation))
        return _Window(strides, padding * (4 // len(padding)), dilation)

    def _in_working_dtype(
        self, image: Term, kernel: Term, quantization: tuple[Placed, ...]
    ) -> tuple[Term, Term]:
        """Integers without their zero points. TVM's own 8-bit packed kernel saturates."""
        narrow = all(term.dtype in ("int8", "uint8") for term in (image, kernel))
        if not narrow and not quantization:
            return image, kernel
        dtype = "int16" if narrow else "int32"
        image, kernel = image.cast(dtype), kernel.cast(dtype)
        if not quantization:
            return image, kernel
        image_zero, kernel_zero = (placed.term.cast(dtype) for placed in quantization[:2])
        count = math.prod(kernel_zero.shape)
        if "transpose" in self.op.name or count == kernel.shape[0]:
            kernel_zero = kernel_zero.reshape([count, 1, 1, 1])
        elif count > 1:
            kernel_zero = kernel_zero.reshape([*kernel.shape[:2], 1, 1])
        return image.subtract(image_zero), kernel.subtract(kernel_zero)

    def _convolve(self, image: Term, kernel: Term, window: _Window, block: int) -> Term:
        """`kernel` is OIHW, where I counts the channels of one group."""
        outputs, per_group, *size = kernel.shape
        groups, input_block = self.groups, image.shape[4]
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
        weight = Placed(kernel, kernel.shape, Layout.plain(4)).to(layout).term
        call = make(
            image.expr,
            weight.expr,
            strides=window.strides,
            padding=window.padding,
            dilation=window.dilation,
            groups=groups,
            channels=weight.shape[0] * block,
            kernel_size=size,
            data_layout=f"NCHW{image.shape[4]}c",
            kernel_layout=layout.spell("OIHW"),
            out_layout=f"NCHW{block}c",
            out_dtype=self.op.results[0].dtype,
        )
        extents = [
            (
                image.shape[2 + i]
                + sum(window.padding[i::2])
                - (size[i] - 1) * window.dilation[i]
                - 1
            )
            // window.strides[i]
            + 1
            for i in range(2)
        ]
        shape = (image.shape[0], weight.shape[0], *extents, block)
        result = Term(self.op.spanned(call), shape, self.op.results[0].dtype)
        return result.resize([shape[0], blocks, *shape[2:]])

    def _transposed(self, image: Term, kernel: Term, block: int, physical: tuple[int, ...]) -> Term:
        """One ordinary convolution for each phase of the stride, then interleaved."""
        window, groups = self._window(), self.groups
        kernel = _dilated(kernel, window.dilation)
        per_group, _, *size = kernel.shape
        rows, columns = window.strides
        taps = [-(-size[i] // window.strides[i]) for i in range(2)]
        kernel = kernel.resize([*kernel.shape[:2], taps[0] * rows, taps[1] * columns])
        kernel = kernel.reshape(
            [per_group, groups, self.in_channels // groups, taps[0], rows, taps[1], columns]
        )
        kernel = kernel.flip(3).flip(5).transpose([4, 6, 1, 0, 2, 3, 5])
        one_phase = [self.out_channels, self.in_channels // groups, *taps]
        kernel = kernel.reshape([rows * columns, *one_phase])

        before, after, begin = [], [], []
        for i, stride in enumerate(window.strides):
            first = min(window.padding[i] // stride, taps[i] - 1)
            last = (window.padding[i] + physical[2 + i] - 1) // stride
            before.append(taps[i] - 1 - first)
            after.append(max(last - (image.shape[2 + i] - 1), 0))
            begin.append(window.padding[i] - first * stride)
        window = _Window((1, 1), (*before, *after), (1, 1))

        if groups == 1:
            padded = kernel.resize([rows * columns, physical[1] * block, *one_phase[1:]])
            stacked = padded.reshape([math.prod(padded.shape[:2]), *one_phase[1:]])
            phases = self._convolve(image, stacked, window, block)
        else:
            kernels = (
                kernel.resize([1, *one_phase], [n, 0, 0, 0, 0]) for n in range(rows * columns)
            )
            parts = [self._convolve(image, k.reshape(one_phase), window, block) for k in kernels]
            phases = parts[0]
            if parts[1:]:
                shape = (physical[0], len(parts) * physical[1], *phases.shape[2:])
                phases = Term(relay.concatenate([p.expr for p in parts], 1), shape, phases.dtype)
        batch, _, height, width, _ = phases.shape
        tiles = phases.reshape([batch, rows, columns, physical[1], height, width, block])
        whole = tiles.transpose([0, 3, 4, 1, 5, 2, 6])
        whole = whole.reshape([batch, physical[1], height * rows, width * columns, block])
        return whole.resize(physical, [0, 0, *begin, 0])


def _packed(axes: list[int], block: int, names: str) -> Layout:
    return Layout((*map(Piece, axes), Piece(axes[1], block)), names)


def _dilated(kernel: Term, dilation: tuple[int, ...]) -> Term:
    *channels, height, width = kernel.shape
    down, across = dilation
    spaced = kernel.reshape([*channels, height, 1, width, 1])
    spaced = spaced.resize([*channels, height, down, width, across])
    whole = spaced.reshape([*channels, height * down, width * across])
    return whole.resize([*channels, (height - 1) * down + 1, (width - 1) * across + 1])


def _merge_groups(kernel: Term, groups: int, block: int) -> tuple[Term, int]:
    """Join narrow groups, with zeros between them, until each holds whole blocks of channels."""
    inputs, outputs, size = kernel.shape[1], kernel.shape[0] // groups, kernel.shape[2:]
    joined = block // math.gcd(block, inputs, outputs)
    if joined == 1:
        return kernel, groups
    if groups * groups <= -(-groups // joined) * joined * joined:
        joined = groups
    merged = -(-groups // joined)
    by_group = kernel.reshape([groups, outputs, inputs, *size])
    by_group = by_group.resize([merged * joined, outputs, inputs, *size])
    diagonal = np.eye(joined, dtype=bool).reshape(1, joined, 1, joined, 1, 1, 1)
    spread = by_group.reshape([merged, joined, outputs, 1, inputs, *size]).masked(diagonal, 0)
    return spread.reshape([merged * joined * outputs, joined * inputs, *size]), merged
