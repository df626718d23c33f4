"""What the driver needs to run a region, read from the file that Vela wrote."""

import math
from dataclasses import dataclass

import numpy as np
import tflite

from tvm_ext.backends.npu_files import NpuRegion
from tvm_ext.ir.graph import TensorType
from tvm_ext.support.errors import Error

_OFFSETS = b"OfflineMemoryAllocation"  # three words, and then one for each tensor
_DTYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name[0] != "_"}


@dataclass(frozen=True)
class Span:
    """Bytes of the scratch memory."""

    offset: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A command stream addresses its inputs and outputs at fixed places in the scratch memory."""

    symbol: str
    stream: bytes
    weights: bytes
    scratch_bytes: int
    cache_bytes: int | None  # of fast memory, if the memory mode has that apart from the scratch
    inputs: tuple[Span, ...]  # in the order of the region's function
    outputs: tuple[Span, ...]
    states: tuple[tuple[Span, int], ...]  # each with the byte that it starts from
    operands: tuple[Span, ...]  # the tensors of Vela's operator after the four of the driver's

    @property
    def moved_first(self) -> int:
        """The input that may lie within the scratch memory before the call: the largest."""
        return max(range(len(self.inputs)), key=lambda number: self.inputs[number].size_bytes)


def read_launch(region: NpuRegion) -> Launch:
    model = tflite.Model.GetRootAs(region.compiled)
    graph = model.Subgraphs(0)

    def data(buffer: int) -> bytes:
        found = model.Buffers(buffer)
        return found.DataAsNumpy().tobytes() if found.DataLength() else b""

    def require(condition: object) -> None:
        if not condition:
            raise Error(
                f"Vela {region.vela_version} wrote {region.symbol} in a form that is unknown here. "
                'Install the version that the "ethos-u" extra names.'
            )

    entries = map(model.Metadata, range(model.MetadataLength()))
    tables = [data(entry.Buffer()) for entry in entries if entry.Name() == _OFFSETS]
    require(len(tables) == 1 and graph.OperatorsLength() == 1)
    offsets, operator = np.frombuffer(tables[0], "<i4")[3:], graph.Operators(0)

    def span(index: int) -> Span:
        tensor = graph.Tensors(index)
        elements = math.prod(map(tensor.Shape, range(tensor.ShapeLength())))
        size_bytes = TensorType((elements,), _DTYPES[tensor.Type()]).size_bytes
        require(offsets[index] >= 0 or not size_bytes)
        return Span(max(int(offsets[index]), 0), size_bytes)

    def first_byte(state: int) -> int:
        """States are int8 around any zero point, or int16 around 0."""
        found = graph.Tensors(state).Quantization()
        zero_point = found.ZeroPoint(0) if found and found.ZeroPointLength() else 0
        require(not zero_point or graph.Tensors(state).Type() == tflite.TensorType.INT8)
        return zero_point % 256

    stream, weights, scratch, cache, *read = operator.InputsAsNumpy().tolist()
    operands = tuple(map(span, [*read, *operator.OutputsAsNumpy().tolist()]))
    require(not span(scratch).offset)
    return Launch(
        symbol=region.symbol,
        stream=data(graph.Tensors(stream).Buffer()),
        weights=data(graph.Tensors(weights).Buffer()),
        scratch_bytes=max(x.offset + x.size_bytes for x in (span(scratch), *operands)),
        cache_bytes=None if cache == scratch else span(cache).size_bytes,
        inputs=tuple(span(graph.Inputs(port.index)) for port in region.inputs),
        outputs=tuple(span(graph.Outputs(port.index)) for port in region.outputs),
        states=tuple((span(x), first_byte(x)) for x in read if graph.Tensors(x).IsVariable()),
        operands=operands,
    )
