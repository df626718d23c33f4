"""A program as the JSON graph that TVM's graph executor runs, one node per call.

The executor knows storages but no offsets; those are in the nodes' entry points. Zero-copy calls
replace the pointer of one tensor of the graph, so all access to a model input or output goes
through that tensor. The arena is a node without an operator that is no input.
"""

import itertools
import json
from collections.abc import Sequence

import tvm

from tvm_ext.codegen.description import Call, Description, Tensor
from tvm_ext.codegen.graph_executor.entry_points import Entry, Pointer
from tvm_ext.ir.graph import TensorType
from tvm_ext.memory.program import Role
from tvm_ext.support.text import UniqueNames

Reference = tuple[int, int]  # a node, and one of its results
Result = tuple[TensorType, int]  # with its storage


class ExecutorGraph:
    def __init__(self, program: Description, symbol_prefix: str) -> None:
        self.params: dict[str, tvm.nd.NDArray] = {}
        self.entries: dict[Entry, str] = {}
        self.symbols: dict[str, str] = {}  # by the name of a call, unless it is a region's
        self.nodes: list[dict] = []
        self._results: list[list[Result]] = []
        self._handles: dict[int, Reference] = {}  # by storage
        self._producers: dict[int, Reference] = {}  # by tensor
        self._outputs = {tensor.place.storage: tensor.type for tensor in program.outputs}
        self._names = UniqueNames([*dict(program.inputs), *(call.name for call in program.calls)])
        for name, tensor in program.inputs:
            self._declare(name, tensor.type, tensor.place.storage)
        for tensor, data in program.weights:
            self.params[name := self._names.take(f"p{len(self.params)}")] = data
            self._declare(name, tensor.type, tensor.place.storage)
        self._arguments = list(range(len(self.nodes)))
        for index, storage in enumerate(program.storages):
            if storage.role in (Role.ARENA, Role.EXTERNAL):
                name = self._names.take(storage.role.value + (f"_{index}" if index else ""))
                self._declare(name, TensorType((storage.size_bytes,), "uint8"), index)
            elif storage.role is Role.OUTPUT and not storage.size_bytes:  # no call need write it
                self._declare(self._names.take(f"empty_{index}"), self._outputs[index], index)
        for call in program.calls:
            if call.region is None:
                self._add_kernel(call, f"{symbol_prefix}_{call.name}")
            else:
                inputs = [self._as_its_type(tensor, call) for tensor in call.inputs]
                symbol = str(call.region.attrs["global_symbol"])
                self._add_node(call.name, symbol, inputs, self._define(call.results))
                self.nodes[-1]["attrs"]["Compiler"] = str(call.region.attrs["Compiler"])  # as TVM

    def to_json(self) -> str:
        results = list(itertools.chain(*self._results))
        # The executor allocates every id up to the largest, so unused storages must leave no gap.
        ids = {storage: id for id, storage in enumerate(dict.fromkeys(s for _, s in results))}
        graph = {
            "nodes": self.nodes,
            "arg_nodes": self._arguments,
            "heads": [[*self._handles[storage], 0] for storage in self._outputs],
            "attrs": {
                "dltype": ["list_str", [tensor.dtype for tensor, _ in results]],
                "device_index": ["list_int", [tvm.cpu().device_type] * len(results)],
                "storage_id": ["list_int", [ids[storage] for _, storage in results]],
                "shape": ["list_shape", [tensor.shape for tensor, _ in results]],
            },
            "node_row_ptr": list(itertools.accumulate(map(len, self._results), initial=0)),
        }
        return json.dumps(graph, ensure_ascii=False)  # TVM's reader knows no \u escapes

    def _declare(self, name: str, tensor_type: TensorType, storage: int) -> None:
        self._handles[storage] = (len(self.nodes), 0)
        self.nodes.append({"op": "null", "name": name, "inputs": []})
        self._results.append([(tensor_type, storage)])

    def _add_node(
        self, name: str, symbol: str, inputs: Sequence[Reference], results: list[Result]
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

    def _reference(self, tensor: Tensor) -> Reference:
        if tensor.place.storage in self._outputs or tensor.number not in self._producers:
            return self._handles[tensor.place.storage]
        return self._producers[tensor.number]

    def _define(self, tensors: Sequence[Tensor]) -> list[Result]:
        """The results of the next node. The first writer of an output declares all of it."""
        results = []
        for index, tensor in enumerate(tensors):
            storage, is_first = tensor.place.storage, tensor.place.storage not in self._handles
            self._producers[tensor.number] = (len(self.nodes), index)
            self._handles.setdefault(storage, (len(self.nodes), index))
            results.append((self._outputs[storage] if is_first else tensor.type, storage))
        return results

    def _add_kernel(self, call: Call, symbol: str) -> None:
        node = len(self.nodes)
        results = self._define(call.results if call.body else call.results[:1])
        # An empty tensor may lie in an output that is not declared yet; any pointer serves it.
        arena = self._handles[0]
        references = [self._reference(t) if t.size_bytes else arena for t in call.operands]
        inputs = list(dict.fromkeys(r for r in references if r[0] != node))
        order = [*inputs, *((node, index) for index in range(len(results)))]
        pointers = tuple(
            Pointer(order.index(reference), tensor.place.offset)
            for reference, tensor in zip(references, call.operands, strict=True)
        )
        copied = () if call.body else tuple(tensor.size_bytes for tensor in call.results)
        entry = Entry(call.body, pointers, copied)
        self.symbols[call.name] = self.entries.setdefault(entry, symbol)
        self._add_node(call.name, self.entries[entry], inputs, results)

    def _as_its_type(self, tensor: Tensor, call: Call) -> Reference:
        """External code reads the shapes of its arguments."""
        node, index = reference = self._reference(tensor)
        if self._results[node][index] == (wanted := (tensor.type, tensor.place.storage)):
            return reference
        self._add_node(self._names.take(f"{call.name}_view"), "__nop", [reference], [wanted])
        return len(self.nodes) - 1, 0
