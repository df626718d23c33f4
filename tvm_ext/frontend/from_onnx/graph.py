"""Walking an ONNX graph: inlining functions and subgraphs, and converting node by node."""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from tvm import relay

from tvm_ext.frontend import limits, shapes
from tvm_ext.frontend.building import function, layer, model_inputs
from tvm_ext.frontend.errors import refuse_operators
from tvm_ext.frontend.fixing import Fixed
from tvm_ext.frontend.from_onnx import functions, operators
from tvm_ext.frontend.from_onnx.inert import is_inert
from tvm_ext.frontend.from_onnx.node import Converter, Node, Value
from tvm_ext.frontend.from_onnx.operators import Opsets
from tvm_ext.frontend.from_onnx.storage import dtype_name, read_tensor
from tvm_ext.ir.builder import (
    Tensor,
    elementwise,
)
from tvm_ext.ir.quantization import Arithmetic, with_arithmetic
from tvm_ext.support.errors import Error, Unsupported

Scope = MutableMapping[str, Value]
_QUANTIZED = ("Q", "Dequantize", "DynamicQuantize", "MatMulNBits", "GatherBlockQuantized")


def convert(
    model: onnx.ModelProto, path: Path, given: Mapping[str, Sequence[int]], fixed: Fixed
) -> relay.Function:
    graph, opsets = model.graph, operators.opsets(model.opset_import)
    refuse_operators(operators.unsupported(model))
    weights = {t.name for t in graph.initializer} | {
        t.values.name for t in graph.sparse_initializer
    }
    declared = {info.name: info.type for info in graph.input if info.name not in weights}
    for name, input_type in declared.items():
        if not input_type.HasField("tensor_type"):
            raise Unsupported(f'input "{name}" is no tensor, which is not supported')
    dims = {name: _dims(t.tensor_type) for name, t in declared.items()}
    dtypes = [dtype_name(t.tensor_type.elem_type) for t in declared.values()]
    inputs = model_inputs(dims, dtypes, given, fixed)
    outputs = []
    importer = _Importer(model, path)
    results = importer.run_graph(graph, dict(inputs), opsets, 0)
    for info, value in zip(graph.output, results, strict=True):
        if not isinstance(value, Tensor):
            raise Unsupported(f'output "{info.name}" is no tensor, which is not supported')
        outputs.append(value)
    main = function(inputs, outputs, [info.name for info in graph.output])
    return with_arithmetic(main, Arithmetic.ONNX) if importer.is_quantized else main


def _dims(tensor_type: onnx.TypeProto.Tensor) -> shapes.Declared:
    if not tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else str(dim.dim_param or shapes.UNNAMED)
        for dim in tensor_type.shape.dim
    ]


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self._path = path
        self._functions = functions.local_functions(model)
        self._layers = 0
        self.is_quantized = False
        # float16 results with the float32 values that they were rounded from. Like ONNX Runtime's
        # CPU kernels, the next operator reads the latter.
        self._unrounded: dict[Tensor, Tensor] = {}
        self._taken: Tensor | None = None  # whether the data take the branch that is being inlined

    def run_graph(
        self, graph: onnx.GraphProto, scope: Scope, opsets: Opsets, nesting: int
    ) -> list[Value]:
        for dense in graph.initializer:
            scope[dense.name] = read_tensor(dense, self._path)
        for sparse in graph.sparse_initializer:
            scope[sparse.values.name] = read_tensor(sparse, self._path)
        weights = {t.name for t in graph.initializer} - {info.name for info in graph.output}
        self._run_nodes(graph.node, scope, opsets, nesting, weights)
        return [_look_up(scope, info.name) for info in graph.output]

    def _run_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        scope: Scope,
        opsets: Opsets,
        nesting: int,
        weights: Collection[str] = (),
    ) -> None:
        """Each of `weights` leaves the scope with its last reader, which may have made a copy."""
        if nesting > limits.NESTING:
            raise Unsupported(f"functions and subgraphs are nested over {limits.NESTING} deep")
        self._layers += len(nodes)
        if self._layers > limits.LAYERS:
            raise Unsupported(f"the model unfolds into over {limits.LAYERS:,} layers")
        nodes = list(_in_order(nodes))
        if len(nodes) > limits.DEPTH:
            limits.check_paths((functions.layer_name(n), n.input, n.output) for n in nodes)
        last_readers = {name: proto for proto in nodes if weights for name in _reads(proto)}
        for proto in nodes:
            with layer(functions.layer_name(proto), proto.op_type):
                results = self._run_node(proto, scope, opsets, nesting)
                if any(proto.output[len(results) :]):
                    raise Unsupported(f"its output number {len(results) + 1} is not supported")
            for name in _reads(proto) if weights else ():
                if name in weights and last_readers[name] is proto:
                    scope.pop(name, None)
            scope.update(zip(proto.output, results, strict=False))

    def _run_node(
        self, proto: onnx.NodeProto, scope: Scope, opsets: Opsets, nesting: int
    ) -> Sequence[Value]:
        def run_subgraph(
            graph: onnx.GraphProto, arguments: Sequence[Value], taken: Tensor | None
        ) -> list[Value]:
            bound = dict(zip((info.name for info in graph.input), arguments, strict=True))
            outer = self._taken
            self._taken = (
                elementwise("logical_and", outer, taken) if outer and taken else outer or taken
            )
            results = self.run_graph(graph, ChainMap(bound, scope), opsets, nesting + 1)
            self._taken = outer
            return results

        inputs = [_look_up(scope, name) for name in proto.input]
        body = self._functions.get(functions.key(proto))
        if body is None:
            operator = operators.find(proto.domain, proto.op_type, opsets)
            if isinstance(operator, str):
                raise Unsupported(f"it needs the unsupported operator {operator}")
            attributes = operator.attributes(proto)
            if operator.converter is not None:
                attrs = {name: self._attribute(value) for name, value in attributes.items()}
                node = Node(
                    proto.op_type, operator.version, attrs, proto.output, run_subgraph, self._taken
                )
                self.is_quantized |= node.op.startswith(_QUANTIZED)
                results = self._apply(operator.converter, node, inputs)
                if operator.schema is None:
                    _refuse_unread(node)
                return results
            assert operator.schema is not None
            body = functions.definition(operator.schema, proto, attributes, inputs)
        inner: Scope = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        inner_opsets = {**opsets, **operators.opsets(body.opset_import)}
        self._run_nodes(functions.instantiate(body, proto), inner, inner_opsets, nesting + 1)
        pairs = zip(body.output, proto.output, strict=False)
        return [_look_up(inner, name) if wanted else None for name, wanted in pairs]

    def _apply(self, converter: Converter, node: Node, inputs: list[Value]) -> Sequence[Value]:
        while len(inputs) > converter.most_inputs:
            if inputs.pop() is not None:
                raise Unsupported(f"its input number {len(inputs) + 1} is not supported")
        halves = [x for x in inputs if isinstance(x, Tensor) and x.dtype == "float16"]
        widen = bool(halves) and not converter.exact_types
        if widen:
            model = inputs[converter.typed_like]
            rounded = not isinstance(model, Tensor) or model.dtype != "float32"
            for x in halves:
                if x not in self._unrounded:
                    self._unrounded[x] = x.astype("float32")
            inputs = [self._unrounded.get(x, x) if isinstance(x, Tensor) else x for x in inputs]
        result = converter.convert(node, *inputs)
        results = result if isinstance(result, tuple) else (result,)
        return [
            value and value.astype("float32")
            if number in converter.statistics
            else (self._rounded(value) if widen and rounded else value)
            for number, value in enumerate(results)
        ]

    def _rounded(self, value: Value) -> Value:
        if not isinstance(value, Tensor) or value.dtype != "float32":
            return value
        half = value.astype("float16")
        self._unrounded[half] = value
        return half

    def _attribute(self, proto: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, self._path)
        if proto.type == onnx.AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value


def _refuse_unread(node: Node) -> None:
    """ONNX Runtime adds attributes to its own operators without giving them a new version."""
    for name in node.attrs:
        if name not in node.read and not is_inert(node.op, name):
            raise Unsupported(f'its attribute "{name}" is not supported')


def _look_up(scope: Scope, name: str) -> Value:
    if name and name not in scope:
        raise Error(f'nothing in the model computes "{name}"')
    return scope[name] if name else None


def _reads(proto: onnx.NodeProto) -> list[str]:
    """With the names that its subgraphs read or return."""
    nodes = list(operators.within([proto]))
    returned = [info.name for node in nodes for a in node.attribute for info in a.g.output]
    return [name for node in nodes for name in node.input] + returned


def _in_order(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes after those that they read. The standard asks for that; graph editors forget."""
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    entered: set[int] = set()
    stack = [(i, False) for i in reversed(range(len(nodes)))]
    while stack:
        index, ready = stack.pop()
        if ready:
            yield nodes[index]
        elif index not in entered:
            entered.add(index)
            stack.append((index, True))
            stack.extend(
                (producers[name], False) for name in _reads(nodes[index]) if name in producers
            )
