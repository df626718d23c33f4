"""DequantizePacked: weights in GGUF's blocks."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import relay

from tvm_ext.frontend import arrays, limits
from tvm_ext.frontend.from_onnx.node import Node, converts
from tvm_ext.frontend.from_onnx.storage import dtype_name
from tvm_ext.ir.builder import Tensor, elementwise, emit, supported

_IQ4_NL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_FP4 = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).reshape(-1)  # doubled


@converts("DequantizePacked", exact_types=True)
def dequantize_packed(node: Node, x: Tensor) -> Tensor:
    """The onnx package decodes constants of any format. Blocks of 32 may also come at run time."""
    shape, dtype = node["shape"], supported(dtype_name(node["output_dtype"]))
    limits.check_shape(shape)
    if x.array is not None or not x.size:
        attrs = {name: node[name] for name in ("format", "output_dtype", "shape")}
        call = onnx.helper.make_node(node.op, ["x"], ["y"], **attrs)
        (y,) = ReferenceEvaluator(call, opsets={"": node.version}).run(
            None, {"x": x.array if x.size else np.zeros(0, "uint8")}
        )
        return Tensor.of(y)
    size, decode = node.choice("format", _FORMATS)
    return decode(x.reshape(-1, size).astype("int32")).astype(dtype).reshape(*shape)


def _bytes(blocks: Tensor, start: int, count: int = 1) -> Tensor:
    return blocks.sliced({1: slice(start, start + count)})


def _half(blocks: Tensor, start: int) -> Tensor:
    bits = (_bytes(blocks, start) + _bytes(blocks, start + 1) * 256).astype("uint16")
    return emit(relay.reinterpret, bits, "float16").astype("float32")


def _nibbles(blocks: Tensor) -> Tensor:
    """Of the last 16 bytes: all the low halves, then all the high ones."""
    codes = arrays.unsqueeze(blocks.sliced({1: slice(-16, None)}), [1])
    return elementwise("bitwise_and", codes >> [[0], [4]], 15).reshape(-1, 32)


def _five_bits(blocks: Tensor, start: int) -> Tensor:
    fifths = elementwise(
        "bitwise_and", arrays.unsqueeze(_bytes(blocks, start, 4), [2]) >> range(8), 1
    )
    return (_nibbles(blocks) + fifths.reshape(-1, 32) * 16).astype("float32")


def _looked_up(table: np.ndarray | list[int], codes: Tensor) -> Tensor:
    return arrays.take(Tensor.of(table, "float32"), codes, 0)


def _signed_bytes(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * blocks.sliced({1: slice(-32, None)}).astype("int8").astype("float32")


_FORMATS = {  # the bytes of a block, and its values
    "gguf:q4_0": (18, lambda b: _half(b, 0) * (_nibbles(b) - 8).astype("float32")),
    "gguf:q4_1": (20, lambda b: _half(b, 0) * _nibbles(b).astype("float32") + _half(b, 2)),
    "gguf:q5_0": (22, lambda b: _half(b, 0) * (_five_bits(b, 2) - 16)),
    "gguf:q5_1": (24, lambda b: _half(b, 0) * _five_bits(b, 4) + _half(b, 2)),
    "gguf:q8_0": (34, _signed_bytes),
    "gguf:q8_1": (36, _signed_bytes),
    "gguf:iq4_nl": (18, lambda b: _half(b, 0) * _looked_up(_IQ4_NL, _nibbles(b))),
    "gguf:mxfp4": (
        17,
        lambda b: (
            _looked_up(2.0 ** np.arange(-128, 128), _bytes(b, 0)) * _looked_up(_FP4, _nibbles(b))
        ),
    ),
}
