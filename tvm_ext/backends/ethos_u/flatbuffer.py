"""Writing a model as a .tflite file, and reading what Vela left of one."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from tvm_ext.backends.ethos_u.model import Model, Operator, Tensor

_SCHEMA_VERSION = 3
_DATA_ALIGNMENT = 16
_NPU_OPERATOR = b"ethos-u"
_TYPES = {"int8": tflite.TensorType.INT8, "int32": tflite.TensorType.INT32}
# For each operator: its table of options, and the version that takes int8.
_OPERATORS = {
    "ADD": ("AddOptions", 2),
    "AVERAGE_POOL_2D": ("Pool2DOptions", 2),
    "CONV_2D": ("Conv2DOptions", 3),
    "DEPTHWISE_CONV_2D": ("DepthwiseConv2DOptions", 3),
    "FULLY_CONNECTED": ("FullyConnectedOptions", 4),
    "MAXIMUM": ("MaximumMinimumOptions", 2),
    "MAX_POOL_2D": ("Pool2DOptions", 2),
    "MEAN": ("ReducerOptions", 2),
    "MINIMUM": ("MaximumMinimumOptions", 2),
    "MUL": ("MulOptions", 2),
    "PAD": ("PadOptions", 2),
    "QUANTIZE": ("QuantizeOptions", 2),
    "RESHAPE": (None, 1),
    "SOFTMAX": ("SoftmaxOptions", 2),
    "SUB": ("SubOptions", 2),
}


def serialize(model: Model) -> bytes:
    out = _Builder()
    used = (tensor for op in model.operators for tensor in (*op.inputs, op.output))
    index = {tensor: i for i, tensor in enumerate(dict.fromkeys([*model.inputs, *used]))}
    names = list(dict.fromkeys(operator.name for operator in model.operators))

    buffers = [out.table("Buffer")]  # the first is empty by convention
    tensors = [_tensor(out, tensor, buffers) for tensor in index]
    operators = [_operator(out, op, names.index(op.name), index) for op in model.operators]
    graph = out.table(
        "SubGraph",
        Name=out.CreateString("main"),
        Tensors=out.tables(tensors),
        Operators=out.tables(operators),
        Inputs=out.numbers([index[tensor] for tensor in model.inputs]),
        Outputs=out.numbers([index[tensor] for tensor in model.outputs]),
    )
    root = out.table(
        "Model",
        Version=_SCHEMA_VERSION,
        Description=out.CreateString("tvm_ext"),
        OperatorCodes=out.tables([_operator_code(out, name) for name in names]),
        Subgraphs=out.tables([graph]),
        Buffers=out.tables(buffers),
    )
    out.Finish(root, file_identifier=b"TFL3")
    return bytes(out.Output())


def results_on_cpu(compiled: bytes) -> list[str]:
    """The name of the result of each operator that is not the NPU's."""
    model = tflite.Model.GetRootAs(compiled)
    graph = model.Subgraphs(0)
    operators = map(graph.Operators, range(graph.OperatorsLength()))
    return [
        graph.Tensors(operator.Outputs(0)).Name().decode(errors="replace")
        for operator in operators
        if model.OperatorCodes(operator.OpcodeIndex()).CustomCode() != _NPU_OPERATOR
    ]


def border_names(compiled: bytes) -> tuple[list[str], list[str]]:
    """The names of a model's inputs and of its outputs."""
    graph = tflite.Model.GetRootAs(compiled).Subgraphs(0)

    def names(count: int, tensor_at: Any) -> list[str]:
        return [graph.Tensors(tensor_at(i)).Name().decode(errors="replace") for i in range(count)]

    return names(graph.InputsLength(), graph.Inputs), names(graph.OutputsLength(), graph.Outputs)


class _Builder(flatbuffers.Builder):
    def table(self, kind: str, **fields: Any) -> int:
        getattr(tflite, f"{kind}Start")(self)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(self, value)
        return getattr(tflite, f"{kind}End")(self)

    def tables(self, offsets: Sequence[int]) -> int:
        self.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.PrependUOffsetTRelative(offset)
        return self.EndVector()

    def numbers(self, values: Sequence[float], dtype: str = "int32") -> int:
        return self.CreateNumpyVector(np.array(values, dtype))


def _tensor(out: _Builder, tensor: Tensor, buffers: list[int]) -> int:
    dtype = "int8" if tensor.data is None else str(tensor.data.dtype)
    fields = {"Name": out.CreateString(tensor.name), "Shape": out.numbers(tensor.shape)}
    if dtype == "int8" or tensor.scale.quantization:
        quantization = tensor.quantization
        fields["Quantization"] = out.table(
            "QuantizationParameters",
            Scale=out.numbers(quantization.scales, "float32"),
            ZeroPoint=out.numbers([quantization.zero_point] * len(quantization.scales), "int64"),
            QuantizedDimension=quantization.axis,
        )
    if tensor.data is not None:
        content = tensor.data.tobytes()
        out.Prep(_DATA_ALIGNMENT, len(content))
        fields["Buffer"] = len(buffers)
        buffers.append(out.table("Buffer", Data=out.CreateByteVector(content)))
    return out.table("Tensor", Type=_TYPES[dtype], **fields)


def _operator(out: _Builder, operator: Operator, code: int, index: Mapping[Tensor, int]) -> int:
    fields = {
        "Inputs": out.numbers([index[tensor] for tensor in operator.inputs]),
        "Outputs": out.numbers([index[operator.output]]),
    }
    if options := _OPERATORS[operator.name][0]:
        fields["BuiltinOptions"] = out.table(options, **operator.options)
        fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, options)
    return out.table("Operator", OpcodeIndex=code, **fields)


def _operator_code(out: _Builder, name: str) -> int:
    code, version = getattr(tflite.BuiltinOperator, name), _OPERATORS[name][1]
    return out.table("OperatorCode", DeprecatedBuiltinCode=code, BuiltinCode=code, Version=version)
