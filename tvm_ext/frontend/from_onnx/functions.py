"""Operators that are defined by other operators: a model's own, and the standard's."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from tvm_ext.frontend.from_onnx.node import Value
from tvm_ext.ir.builder import (
    Tensor,
)
from tvm_ext.ir.graph import DYNAMIC

Key = tuple[str, str, str]


def local_functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(body.domain, body.name, body.overload): body for body in model.functions}


def key(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def layer_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def definition(
    schema: onnx.defs.OpSchema,
    call: onnx.NodeProto,
    attributes: Mapping[str, onnx.AttributeProto],
    inputs: Sequence[Value],
) -> onnx.FunctionProto:
    """The standard's own definition of an operator, for these attributes and input types."""
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [_type(value).SerializeToString() for value in inputs]
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            min(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            call.SerializeToString(),
            types,
        )
    else:
        serialized = schema.get_function_with_opset_version(min(schema.function_opset_versions))  # type: ignore[attr-defined]
    body = onnx.FunctionProto.FromString(serialized)
    if not body.node:
        raise ValueError("the standard does not define it for these attributes and types")
    body.attribute_proto.extend(attributes.values())
    for node in body.node:
        node.name = ""
    return body


def instantiate(body: onnx.FunctionProto, call: onnx.NodeProto) -> Sequence[onnx.NodeProto]:
    """A copy of the function's nodes, with the caller's attributes and name."""
    given = {attribute.name: attribute for attribute in (*body.attribute_proto, *call.attribute)}
    nodes = onnx.GraphProto(node=body.node).node
    for node in nodes:
        node.name = "/".join(filter(None, (layer_name(call), node.name)))
    pending = list(nodes)
    while pending:
        node = pending.pop()
        for index, attribute in reversed(list(enumerate(node.attribute))):
            name, reference = attribute.name, attribute.ref_attr_name
            if not reference:
                pending.extend(attribute.g.node)
            elif reference in given:
                attribute.CopyFrom(given[reference])
                attribute.name = name
            else:
                del node.attribute[index]
    return nodes


def _type(value: Value) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(next(iter(value), None)))
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    dims = [None if extent == DYNAMIC else extent for extent in value.dims]
    return onnx.helper.make_tensor_type_proto(element, dims)
