"""The host's half of the driver's double.

It expects each call as TFLite Micro would make it from Vela's file, which it reads by itself. It
answers with what LiteRT's reference kernels make of the inputs that it finds in the scratch memory.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_ext.backends import NpuRegion
from tvm_ext.checking.peers import run_litert

_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name[0] != "_"}


@dataclass(frozen=True)
class Call:
    region: int  # its position among the regions
    stream: int  # an address
    bases: list[tuple[int, int]]  # an address and a size: the weights, the scratch, the fast memory


class Npu:
    """`statuses` are what the first calls return; the others succeed."""

    def __init__(self, regions: Sequence[NpuRegion], statuses: Sequence[int] = ()) -> None:
        self.calls: list[Call] = []
        self._files = [_VelaFile(region) for region in regions]
        self._statuses = iter(statuses)

    def serve(self, calls: IO[bytes], answers: IO[bytes]) -> None:
        """Until the firmware ends. A call that is not as it should be is an AssertionError."""
        while head := calls.read(12):
            address, stream_bytes, count = struct.unpack("<3I", head)
            bases = list(struct.iter_unpack("<2I", calls.read(8 * count)))
            stream, weights, scratch = map(calls.read, (stream_bytes, bases[0][1], bases[1][1]))
            constants = [(file.stream, file.weights) for file in self._files]
            assert (stream, weights) in constants, "no file of Vela's has this stream and weights"
            call = Call(constants.index((stream, weights)), address, bases)
            self._files[call.region].check(call)
            result = self._files[call.region].answer(scratch)
            self.calls.append(call)
            answers.write(struct.pack("<i", next(self._statuses, 0)) + result)
            answers.flush()


class _VelaFile:
    def __init__(self, region: NpuRegion) -> None:
        model = schema.ModelT.InitFromPackedBuf(region.compiled, 0)
        (graph,) = model.subgraphs
        (operator,) = graph.operators
        (table,) = (m.buffer for m in model.metadata if m.name == b"OfflineMemoryAllocation")
        self._offsets = model.buffers[table].data.view("<i4")[3:].tolist()
        self._graph, self._source = graph, region.source
        tensors: list[int] = [*operator.inputs, *operator.outputs]
        self._operands = tensors[1:]
        constants = (model.buffers[graph.tensors[x].buffer].data for x in tensors[:2])
        self.stream, self.weights = (b"" if x is None else x.tobytes() for x in constants)

    def check(self, call: Call) -> None:
        wanted = self._operands[:8]
        addresses, sizes = map(list, zip(*call.bases, strict=True))
        assert len(addresses) == len(wanted), f"{len(addresses)} bases, not {len(wanted)}"
        assert call.stream % 16 == 0 and all(x % 16 == 0 for x in addresses), "the NPU's alignment"
        assert all(x % 32 == 0 for x in addresses[:3]), "a cache line's alignment"
        assert sizes == [self._like(x).nbytes for x in wanted], f"the sizes are {sizes}"
        offsets = [address - addresses[1] for address in addresses]
        assert offsets[3:] == [self._offsets[x] for x in wanted[3:]], f"the offsets are {offsets}"
        if wanted[1] == wanted[2]:
            assert offsets[2] == 0, "the fast memory is not the scratch"
        elif sizes[2]:
            assert not -sizes[2] < offsets[2] < sizes[1], "the fast memory overlaps the scratch"

    def answer(self, scratch: bytes) -> bytes:
        """The outputs, and rubbish around them."""
        for index in self._operands:
            if (tensor := self._graph.tensors[index]).isVariable:
                zero = tensor.quantization.zeroPoint[0] if tensor.quantization else 0
                assert (self._view(scratch, index) == zero).all(), "a state does not start at zero"
        source = schema.ModelT.InitFromPackedBuf(self._source, 0).subgraphs[0]
        by_name = {
            self._graph.tensors[x].name: x for x in (*self._graph.inputs, *self._graph.outputs)
        }
        read, written = (
            [by_name[source.tensors[x].name] for x in side]
            for side in (source.inputs, source.outputs)
        )
        outputs = run_litert(self._source, {str(x): self._view(scratch, x) for x in read})
        result = bytearray(b"\xa5" * len(scratch))
        for index, output in zip(written, outputs, strict=True):
            self._view(result, index)[...] = output
        return bytes(result)

    def _like(self, index: int) -> np.ndarray:
        tensor = self._graph.tensors[index]
        return np.empty(() if tensor.shape is None else tensor.shape, _DTYPES[tensor.type])

    def _view(self, scratch: bytes | bytearray, index: int) -> np.ndarray:
        like = self._like(index)
        return np.ndarray(like.shape, like.dtype, scratch, self._offsets[index])
