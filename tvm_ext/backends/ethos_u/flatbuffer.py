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


def serialize(model: Model) -> bytes:
    out = _Builder()
    used = (x for op in model.operators for x in (*op.inputs, *op.intermediates, *op.outputs) if x)
    index = {tensor: i for i, tensor in enumerate(dict.fromkeys([*model.inputs, *used]))}
    codes = list(dict.fromkeys((op.name, op.version) for op in model.operators))

    buffers = [out.table("Buffer")]  # the first is empty by convention
    tensors = [_tensor(out, tensor, buffers) for tensor in index]
    operators = [
        _operator(out, op, codes.index((op.name, op.version)), index) for op in model.operators
    ]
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
        OperatorCodes=out.tables([_operator_code(out, *code) for code in codes]),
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

    def numbers(self, values: Sequence[float] | np.ndarray, dtype: str = "int32") -> int:
        return self.CreateNumpyVector(np.array(values, dtype))


def _tensor(out: _Builder, tensor: Tensor, buffers: list[int]) -> int:
    fields = {"Name": out.CreateString(tensor.name), "Shape": out.numbers(tensor.shape)}
    if tensor.is_quantized:
        quantization = tensor.quantization
        zero_points = np.broadcast_to(quantization.zero_point, len(quantization.scales))
        fields["Quantization"] = out.table(
            "QuantizationParameters",
            Scale=out.numbers(quantization.scales, "float32"),
            ZeroPoint=out.numbers(zero_points, "int64"),
            QuantizedDimension=quantization.axis,
        )
    if tensor.data is not None:
        content = tensor.data.tobytes()
        out.Prep(_DATA_ALIGNMENT, len(content))
        fields["Buffer"] = len(buffers)
        buffers.append(out.table("Buffer", Data=out.CreateByteVector(content)))
    kind = getattr(tflite.TensorType, tensor.dtype.upper())
    return out.table("Tensor", Type=kind, IsVariable=tensor.is_state, **fields)


def _operator(out: _Builder, operator: Operator, code: int, index: Mapping[Tensor, int]) -> int:
    fields = {
        "Inputs": out.numbers([index[x] if x else -1 for x in operator.inputs]),
        "Outputs": out.numbers([index[x] for x in operator.outputs]),
    }
    if operator.intermediates:
        fields["Intermediates"] = out.numbers([index[x] for x in operator.intermediates])
    if table := operator.options_table:
        options = {
            name: out.numbers(value) if isinstance(value, list | tuple) else value
            for name, value in operator.options.items()
        }
        fields["BuiltinOptions"] = out.table(table, **options)
        fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, table)
    return out.table("Operator", OpcodeIndex=code, **fields)


def _operator_code(out: _Builder, name: str, version: int) -> int:
    code = getattr(tflite.BuiltinOperator, name)
    short = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return out.table("OperatorCode", DeprecatedBuiltinCode=short, BuiltinCode=code, Version=version)
