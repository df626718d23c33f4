"""Which convolutions are fused with a window."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tvm_ext.ir.graph import Node
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.kernels.emit.formula import Formula
from tvm_ext.kernels.isa.cpu import KIB
from tvm_ext.kernels.isa.depthwise import Depthwise
from tvm_ext.kernels.kernel import schedules_of
from tvm_ext.kernels.library.matmul import Matmul
from tvm_ext.kernels.library.sliding.kernel import Sliding
from tvm_ext.kernels.library.sliding.neighbour import Neighbour
from tvm_ext.kernels.loops import pairs, winograd
from tvm_ext.kernels.loops.contraction import Contraction
from tvm_ext.kernels.loops.panel import UPPER_HALVES
from tvm_ext.kernels.loops.window import (
    unit_window,
)
from tvm_ext.kernels.select.anchors import Contracting, Windowed
from tvm_ext.kernels.select.formulas import Declined
from tvm_ext.kernels.select.matcher import Draft, Fused, Matcher, Proposal

_EXACT_FLOAT = 2**24
_WORTH_KEEPING_BYTES = 96 * KIB  # a smaller tensor stays in cache between kernels anyway
_WORTH_PAIRING = 0.92  # the share of its time that a product may take on the whole image at once
_KEPT_WIDE_BYTES = 32 * KIB  # of weights, which each row would widen again


class _OnBytes(Depthwise):
    @property
    def total(self) -> str:
        return self.data


class SlidingMatcher(Matcher):
    def proposals(self, node: Node) -> Iterator[Proposal]:
        group = self.groups.by_exit.get(node)
        after: Contracting | None = None
        if isinstance(group, Contracting) and self._may_follow(group):
            after = group
            group = self.groups.producer(after)
        if not isinstance(group, Windowed):
            return
        before = self.groups.producer(group)
        if isinstance(before, Contracting):
            in_pairs = self._is_faster_in_pairs(before)
            if in_pairs and after is None:
                yield partial(self._fuse, before, group, None, in_pairs=True)
            # Pairs are worth a kernel of their own, too, while its result stays in cache.
            stays_cached = before.node.tensor.size_bytes <= 0.6 * self.cpu.l2_bytes
            if self._may_lead(before) and not (in_pairs and after and stays_cached):
                yield partial(self._fuse, before, group, after)
        yield partial(self._fuse, None, group, after)
        if after is None:
            yield partial(self._fuse, None, group, None, plain=True)

    def _is_faster_in_pairs(self, group: Contracting) -> bool:
        c, is_float = group.contraction, group.node.tensor.dtype == "float32"
        if self.cpu.fusion or group.matrices or not (group.is_plain_product and is_float):
            return False
        fits = pairs.size_bytes(c, c.window.pixels) <= self.cpu.l2_bytes // 2
        return fits and pairs.share(self.cpu, c) < _WORTH_PAIRING

    def _may_lead(self, group: Contracting) -> bool:
        """Row by row, a convolution rereads its weights or its input, so one must be small."""
        c = group.contraction
        if group.matrices or not group.weights or c.groups > 1 or winograd.applies(c):
            return False
        if self.cpu.fusion:
            return self.cpu.fusion > 0
        reread = min(c.weight_bytes, group.node.inputs[0].tensor.size_bytes)
        return group.node.tensor.shape[3] >= 6 and reread <= self.cpu.l2_bytes // 4

    def _may_follow(self, group: Contracting) -> bool:
        c, data = group.contraction, group.node.inputs[0].tensor
        if group.matrices or not group.is_plain_product or group.moves:
            return False
        if self.cpu.fusion:
            return self.cpu.fusion > 0 and c.inner == c.lanes
        large = data.size_bytes >= _WORTH_KEEPING_BYTES and data.shape[3] >= 16
        return large and c.inner == c.lanes and c.weight_bytes <= self.cpu.l2_bytes // 8

    def _fuse(
        self, before: Contracting | None, group: Windowed, after: Contracting | None, *,
        plain: bool = False, in_pairs: bool = False,
    ) -> Fused:  # fmt: skip
        for earlier, later in ((before, group), (group, after)):
            if earlier and later and earlier.node.tensor.shape != later.node.inputs[0].tensor.shape:
                raise Declined("the tensor between its layers is reshaped")
        draft, first, last = Draft(self.groups), None, None
        source = data = draft.cheap_input(before or group, plain=plain)
        if before:
            flat, data = draft.contraction(before, source), draft.between(before, group)
            c = _by_rows(flat, before)
            first = Neighbour(c, source, winograd.heights_for(c))
            if in_pairs:
                first = replace(first, product=self._in_pairs(flat, source, data))
        in_integers = data.dtype != "float32" and group.operation == "depthwise"
        step = self._integer_step(group, data) if in_integers else Depthwise()
        if group.operation == "max_pool" and data.dtype in BYTE_DTYPES and self.cpu.lanes >= 16:
            step = _OnBytes(data.dtype)  # a pixel's bytes then fill the narrowest register
        epilogue = draft.between(group, after) if after else draft.epilogue(group)
        if after:
            c = _by_rows(draft.contraction(after, epilogue), after)
            last = Neighbour(c, draft.epilogue(after))
        batch, chunks = group.node.tensor.shape[:2]
        geometry = (group.operation, batch, chunks, group.window, group.counted)
        kernel = Sliding(self.cpu, *geometry, data, epilogue, first, last, step)
        if group.operation == "depthwise" and group.weights is None:
            ((operand, _),) = draft.computed_weights(group).loads
            kernel = replace(kernel, computed=operand)
        return draft.finish(kernel, before, group, after)

    def _in_pairs(self, c: Contraction, data: Formula, epilogue: Formula) -> Matmul:
        product = Matmul(self.cpu, c, data, epilogue, paired=pairs.product_for(self.cpu, c))
        if not any(best.paired for best in schedules_of(product)[:1]):
            raise Declined("its image is too small for pairs")
        return product

    def _integer_step(self, group: Windowed, data: Formula) -> Depthwise:
        (low, high), weights = data.bounds(), group.node.inputs[1].value.astype("int64")
        inputs = min(low, 0), max(high, 0)  # padding is zero
        step = self.cpu.integer_depthwise(inputs, (int(weights.min()), int(weights.max())))
        greatest_sum = max(-low, high) * int(np.abs(weights).sum(axis=(2, 3)).max())
        if step.total == "float32" and greatest_sum >= _EXACT_FLOAT:
            raise Declined("its integer sums may reach 2^24, beyond which float32 rounds")
        return step


def _by_rows(c: Contraction, group: Contracting) -> Contraction:
    """A pointwise convolution is one long row, which this cuts into the image's again."""
    window, wide = unit_window(*group.node.tensor.shape[2:4]), replace(c, narrow="")
    if c.narrow in ("float16", UPPER_HALVES) or wide.weight_bytes <= _KEPT_WIDE_BYTES:
        c = wide
    return replace(c, window=window) if c.window.is_pointwise else c
