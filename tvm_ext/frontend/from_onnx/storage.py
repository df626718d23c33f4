"""Reading an ONNX file and the tensors that it holds or points to."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tvm_ext.frontend import limits
from tvm_ext.frontend.errors import Refusal
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.support.errors import Unsupported


def parse(content: bytes) -> onnx.ModelProto:
    model = onnx.ModelProto.FromString(content)
    if not model.HasField("graph") or not (model.opset_import or model.ir_version < 3):
        raise ValueError("it has no graph or no operator set")
    return model


def dtype_name(element_type: int) -> str:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise Unsupported(f"element type {element_type} is unknown")
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name


def read_tensor(proto: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path) -> Tensor:
    if isinstance(proto, onnx.SparseTensorProto):
        limits.check_shape(proto.dims, elements=limits.MADE_ELEMENTS)
        values, indices = (read_tensor(p, model_path).value for p in (proto.values, proto.indices))
        dense = np.zeros(tuple(proto.dims), values.dtype)
        dense.flat[
            np.ravel_multi_index(indices.T, dense.shape) if indices.ndim > 1 else indices
        ] = values
        return Tensor.of(dense)
    limits.check_shape(proto.dims)
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        raw = _external_bytes(proto, model_path)
        proto = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=raw)
    return Tensor.of(numpy_helper.to_array(proto))


def _external_bytes(proto: onnx.TensorProto, model_path: Path) -> bytes:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = entries.get("location", "")
    path = (model_path.parent / location).resolve()
    # A download cache links the model and its data alike into one other folder.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    escapes = Path(location).is_absolute() or ".." in Path(location).parts
    if escapes or not any(path.is_relative_to(folder) for folder in folders):
        raise Refusal(
            f'its external data "{location}" lies outside the model\'s folder. '
            "Save the model with its data beside it."
        )
    if not path.is_file():
        raise Refusal(f'its external data "{location}" is missing. Put that file beside the model.')
    packed = re.match(r"(?:u?int|float)([246])(?!\d)", dtype_name(proto.data_type))
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).itemsize
    bits = int(packed[1]) if packed else 8 * itemsize
    offset, length = int(entries.get("offset", 0)), -(-math.prod(proto.dims) * bits // 8)
    if not 0 <= offset <= path.stat().st_size - length:
        raise Refusal(f'its external data "{location}" is cut short. Download that file again.')
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
