"""A plan as the JSON graph that TVM's graph executor runs, one node per step.

The executor knows storages but no offsets; those are in the nodes' entry points. Zero-copy calls
replace the pointer of one tensor of the graph, so all access to a model input or output goes
through that tensor. The arena is a node without an operator that is no input.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

import tvm

from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.llvm import Entry, Pointer
from tvm_ext.codegen.lowering import Lowered
from tvm_ext.ir.graph import TensorType
from tvm_ext.memory.program import Compute, Copy, Plan, Role, Step

Reference = tuple[int, int]  # a node, and one of its results


@dataclass
class ExecutorGraph:
    lowered: Lowered
    plan: Plan
    prefix: str  # of the entry points' symbols
    nodes: list[dict] = field(default_factory=list)
    params: dict[str, tvm.nd.NDArray] = field(default_factory=dict)
    entries: dict[Entry, str] = field(default_factory=dict)
    weight_bytes: int = 0
    step_nodes: list[int] = field(default_factory=list)
    _results: list[list[tuple[TensorType, int]]] = field(default_factory=list)  # type, storage
    _arguments: list[int] = field(default_factory=list)
    _handles: dict[int, Reference] = field(default_factory=dict)  # by storage
    _producers: dict[int, Reference] = field(default_factory=dict)  # by tensor
    _variants: dict[tuple[Body, int], Body] = field(default_factory=dict)
    _names: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        program, places = self.lowered.program, self.plan.places
        self._types = dict(enumerate(self.lowered.types))
        self._output_types = {
            places[planned].storage: self.lowered.types[original]
            for original, planned in zip(program.outputs, self.plan.outputs, strict=True)
        }
        self._names.update(self.lowered.input_names)
        for name, tensor in zip(self.lowered.input_names, program.inputs, strict=True):
            self._arguments.append(self._declare(name, self._types[tensor], places[tensor].storage))
        read = {places[tensor].storage for step in self.plan.steps for tensor in step.inputs}
        for tensor, data in self.lowered.weights.items():
            if places[tensor].storage in read:
                name = self._unique(f"p{len(self.params)}")
                self.params[name] = data
                self.weight_bytes += self.plan.sizes[tensor]
                self._arguments.append(
                    self._declare(name, self._types[tensor], places[tensor].storage)
                )
        for index, storage in enumerate(self.plan.storages):
            if storage.role in (Role.ARENA, Role.EXTERNAL):
                name = self._unique(
                    f"{storage.role.value}_{index}" if index else storage.role.value
                )
                self._declare(name, TensorType((storage.size_bytes,), "uint8"), index)
            elif storage.role is Role.OUTPUT and not storage.size_bytes:  # no step need write it
                self._declare(self._unique(f"empty_{index}"), self._output_types[index], index)
        originals = {op.name: op for op in program.operations if isinstance(op, Compute)}
        for step in self.plan.steps:
            if isinstance(step, Compute) and step.external:
                self._add_region(step, originals[step.name])
            else:
                self._add_kernel(step)
            self.step_nodes.append(len(self.nodes) - 1)

    def to_json(self) -> str:
        results = [result for results in self._results for result in results]
        rows = [0]
        for node_results in self._results:
            rows.append(rows[-1] + len(node_results))
        heads = [self._handles[self.plan.places[tensor].storage] for tensor in self.plan.outputs]
        # The executor allocates every id up to the largest, so unused storages must leave no gap.
        ids = {storage: id for id, storage in enumerate(dict.fromkeys(s for _, s in results))}
        graph = {
            "nodes": self.nodes,
            "arg_nodes": self._arguments,
            "heads": [[*head, 0] for head in heads],
            "attrs": {
                "dltype": ["list_str", [tensor.dtype for tensor, _ in results]],
                "device_index": ["list_int", [tvm.cpu().device_type] * len(results)],
                "storage_id": ["list_int", [ids[storage] for _, storage in results]],
                "shape": ["list_shape", [tensor.shape for tensor, _ in results]],
            },
            "node_row_ptr": rows,
        }
        return json.dumps(graph, ensure_ascii=False)  # TVM's reader knows no \u escapes

    def _unique(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _declare(self, name: str, tensor_type: TensorType, storage: int) -> int:
        self._handles[storage] = (len(self.nodes), 0)
        self.nodes.append({"op": "null", "name": name, "inputs": []})
        self._results.append([(tensor_type, storage)])
        return len(self.nodes) - 1

    def _add_node(
        self,
        name: str,
        symbol: str,
        inputs: Sequence[Reference],
        results: list[tuple[TensorType, int]],
    ) -> None:
        attrs = {
            "func_name": symbol,
            "flatten_data": "0",
            "num_inputs": str(len(inputs)),
            "num_outputs": str(len(results)),
        }
        references = [[*reference, 0] for reference in inputs]
        self.nodes.append({"op": "tvm_op", "name": name, "attrs": attrs, "inputs": references})
        self._results.append(results)

    def _reference(self, tensor: int) -> Reference:
        storage = self.plan.places[tensor].storage
        if storage in self._output_types or tensor not in self._producers:
            return self._handles[storage]
        return self._producers[tensor]

    def _define(self, tensors: Sequence[int]) -> list[tuple[TensorType, int]]:
        """The results of the next node. The first writer of an output declares all of it."""
        results = []
        for index, tensor in enumerate(tensors):
            storage = self.plan.places[tensor].storage
            tensor_type = self._types.get(tensor, TensorType((self.plan.sizes[tensor],), "uint8"))
            self._producers[tensor] = (len(self.nodes), index)
            if storage not in self._handles:
                self._handles[storage] = self._producers[tensor]
                tensor_type = self._output_types[storage]
            results.append((tensor_type, storage))
        return results

    def _add_kernel(self, step: Step) -> None:
        node, places = len(self.nodes), self.plan.places
        results = self._define(step.results if isinstance(step, Compute) else step.results[:1])
        tensors = [*step.inputs, *step.results, *step.workspaces]
        body = None if isinstance(step, Copy) else self._body(step, tensors)
        # An empty tensor may lie in an output that is not declared yet; any pointer serves it.
        arena = self._handles[0]
        references = [self._reference(t) if self.plan.sizes[t] else arena for t in tensors]
        inputs = list(dict.fromkeys(r for r in references if r[0] != node))
        order = [*inputs, *((node, index) for index in range(len(results)))]
        pointers = tuple(
            Pointer(order.index(reference), places[tensor].offset)
            for reference, tensor in zip(references, tensors, strict=True)
        )
        copied = () if body else tuple(self.plan.sizes[tensor] for tensor in step.results)
        name = self._unique(step.name if body else f"copy_{step.name}")
        symbol = self.entries.setdefault(Entry(body, pointers, copied), f"{self.prefix}_{name}")
        self._add_node(name, symbol, inputs, results)

    def _body(self, step: Compute, tensors: list[int]) -> Body:
        """The step's body; if it works in place, the result leaves `tensors`."""
        body, places = self.lowered.bodies[step.name], self.plan.places
        for position in step.overwritable:
            source, result = step.inputs[position], step.results[0]
            if places[source] == places[result] and self.plan.sizes[source]:
                if (body, position) not in self._variants:
                    self._variants[body, position] = body.overwriting(position, len(step.inputs))
                del tensors[len(step.inputs)]
                return self._variants[body, position]
        return body

    def _add_region(self, step: Compute, original: Compute) -> None:
        inputs = []
        for tensor, typed_as in zip(step.inputs, original.inputs, strict=True):
            node, index = reference = self._reference(tensor)
            wanted = (self._types[typed_as], self.plan.places[tensor].storage)
            if self._results[node][index] != wanted:
                self._add_node(self._unique(f"{step.name}_view"), "__nop", [reference], [wanted])
                reference = (len(self.nodes) - 1, 0)
            inputs.append(reference)
        symbol = str(self.lowered.regions[step.name].attrs["global_symbol"])
        self._add_node(self._unique(step.name), symbol, inputs, self._define(step.results))
