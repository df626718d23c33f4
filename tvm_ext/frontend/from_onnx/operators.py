"""Finding what reads an operator at a model's operator set, or why nothing does."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx

from tvm_ext.frontend.errors import Refusal
from tvm_ext.frontend.from_onnx import converters, functions
from tvm_ext.frontend.from_onnx.node import AUDITED_OPSET, RUNTIME_ONLY, Converter
from tvm_ext.support.errors import Error

Opsets = Mapping[str, int]


@dataclass(frozen=True)
class Operator:
    schema: onnx.defs.OpSchema | None  # None outside the standard, where version 1 alone is known
    converter: Converter | None  # None if the standard's defining function is to be inlined

    @property
    def version(self) -> int:
        return self.schema.since_version if self.schema else 1

    @functools.cached_property
    def _defaults(self) -> dict[str, onnx.AttributeProto]:
        declared = self.schema.attributes if self.schema else {}
        return {name: known.default_value for name, known in declared.items()}

    def attributes(self, node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
        """The node's attributes and this version's defaults. One that it lacks is refused."""
        given = {a.name: a for a in node.attribute if not a.name.startswith("_")}
        if self.schema is None:
            return given
        if unknown := [name for name in given if name not in self._defaults]:
            raise Error(f'version {self.version} of the operator has no attribute "{unknown[0]}"')
        if not self.schema.min_input <= len(node.input) <= self.schema.max_input:
            raise Error(f"version {self.version} of it cannot have {len(node.input)} inputs")
        return {name: value for name, value in self._defaults.items() if value.type} | given


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> Opsets:
    return {_domain(entry.domain): entry.version for entry in imports}


def find(domain: str, op: str, versions: Opsets) -> Operator | str:
    """The operator, or its name for the list of unsupported ones."""
    return _find(_domain(domain), str(op), versions.get(_domain(domain), 1))


def unsupported(model: onnx.ModelProto) -> Iterator[str]:
    local, outer = functions.local_functions(model), opsets(model.opset_import)
    pending = [(model.graph.node, outer)]
    entered = set()
    while pending:
        nodes, versions = pending.pop()
        for node in within(nodes):
            key = functions.key(node)
            if node.domain == "com.microsoft.nchwc":
                raise Refusal(
                    "ONNX Runtime packed its weights for one CPU, and the file does not say which. "
                    "Use the original model, or save it at the level ORT_ENABLE_EXTENDED."
                )
            if key not in local:
                if isinstance(name := find(node.domain, node.op_type, versions), str):
                    yield name
            elif key not in entered:
                entered.add(key)
                pending.append((local[key].node, {**outer, **opsets(local[key].opset_import)}))


def within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes and all those of their subgraphs."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for attribute in node.attribute:
            pending.extend(attribute.g.node)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


@functools.lru_cache(maxsize=4096)
def _find(domain: str, op: str, opset: int) -> Operator | str:
    name = f"{domain}.{op}" if domain else op
    converter = converters.CONVERTERS.get(name)
    is_standard = 0 < opset < 2**31 and onnx.defs.has(op, opset, domain)
    if not (domain or is_standard) and (own := converters.CONVERTERS.get(f"{RUNTIME_ONLY}.{op}")):
        return Operator(None, own)
    if not onnx.defs.has(op, domain):
        return Operator(None, converter) if converter and domain and opset == 1 else name
    if not domain and opset > onnx.defs.onnx_opset_version():
        return f"{name} (opset {opset} is newer than the installed onnx package)"
    if not is_standard:
        return f"{name} (not in opset {opset})"
    schema = onnx.defs.get_schema(op, opset, domain)
    if converter and schema.since_version <= AUDITED_OPSET:
        return Operator(schema, converter)
    if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return Operator(schema, None)
    return f"{name} (version {schema.since_version})" if converter else name
