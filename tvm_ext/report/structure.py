"""The final graph as plain data: its operators, their layouts, and the transforms among them."""

import contextlib
from typing import Any

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, TensorType
from tvm_ext.ir.passes import typed
from tvm_ext.ir.sizes import is_free
from tvm_ext.report.snapshot import Snapshot

Entry = dict[str, Any]
_LAYOUT_ATTRIBUTES = ("dst_layout", "out_layout", "data_layout", "layout")


def describe(snapshot: Snapshot | None, explained: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The operators of `main` and its transforms, with the reasons that our passes gave."""
    if snapshot is None or "main" not in snapshot.relay_functions:
        return [], []
    mod = snapshot.module()
    # Instruments must not see this inference; a module that has no types is drawn without.
    with contextlib.suppress(tvm.TVMError), tvm.transform.PassContext():
        mod = typed(mod)
    graph = Graph.of(mod["main"].body)
    return _operators(graph, snapshot.relay_functions), _transforms(graph, list(explained))


def count_transforms(mod: tvm.IRModule, explained: list[Entry]) -> int:
    """How many transforms `describe` would list for this typed module."""
    return len(_transforms(Graph.of(mod["main"].body), list(explained)))


def _operators(graph: Graph, functions: dict[str, relay.Function]) -> list[Entry]:
    entries: list[Entry] = []
    sources: dict[Node, list[int]] = {}  # tuples and their items pass their sources on
    for node in graph.nodes:
        inputs = list(dict.fromkeys(i for source in node.inputs for i in sources[source]))
        if node.kind not in (Kind.CALL, Kind.VAR):
            sources[node] = inputs
            continue
        first = node.type[0] if isinstance(node.type, tuple) and node.type else node.type
        tensor = first if isinstance(first, TensorType) else None
        op, backend = _identify(node, functions)
        sources[node] = [len(entries)]
        entries.append(
            {
                "op": op,
                "layer": str(node.expr.name_hint) if node.kind is Kind.VAR else node.layer,
                "dtype": tensor and tensor.dtype,
                "shape": tensor and [repr(n) if is_free(n) else n for n in tensor.shape],
                "layout": _layout(node, tensor, [entries[i] for i in inputs]),
                "backend": backend,
                "inputs": inputs,
            }
        )
    return entries


def _identify(node: Node, functions: dict[str, relay.Function]) -> tuple[str, str | None]:
    if node.kind is Kind.VAR or node.op:
        return node.op or "input", None
    callee, name = node.expr.op, "function"
    if isinstance(callee, relay.GlobalVar):
        name = str(callee.name_hint)
        callee = functions.get(name)
    attrs = (callee.attrs if isinstance(callee, relay.Function) else None) or {}
    if "Compiler" in attrs:
        return "region", str(attrs["Compiler"]).removeprefix("tvm_ext_")
    return str(attrs["Composite"]) if "Composite" in attrs else name, None


def _layout(node: Node, tensor: TensorType | None, inputs: list[Entry]) -> str | None:
    """Relay's types have no layout: it is the operator's own, or that of an input of its rank."""
    for attribute in _LAYOUT_ATTRIBUTES if node.op else ():
        if layout := node.attrs.get(attribute):
            return str(layout)
    if tensor is None or node.op == "transpose":
        return None
    alike = (x for x in inputs if x["layout"] and len(x["shape"] or ()) == len(tensor.shape))
    return next((entry["layout"] for entry in alike), None)


def _transforms(graph: Graph, explained: list[Entry]) -> list[Entry]:
    """Read from the graph, since a later pass may have removed or added some."""
    transforms = []
    for node in graph.calls("layout_transform", "transpose"):
        sizes = [n.type.size_bytes for n in (node, *node.inputs) if isinstance(n.type, TensorType)]
        layouts = node.attrs.get("src_layout"), node.attrs.get("dst_layout")
        matches = [entry for entry in explained if entry["size_bytes"] in sizes]
        if node.op == "layout_transform":
            named = [entry for entry in explained if (entry["from"], entry["to"]) == layouts]
            matches = [entry for entry in named if entry in matches] or named
        elif len(node.type.shape if isinstance(node.type, TensorType) else ()) < 5:
            continue  # the model's own
        if matches:
            explained.remove(matches[0])
            transforms.append(matches[0])
        elif node.op == "layout_transform":
            transforms.append(_unexplained(node, sizes[0] if sizes else None))
    return transforms


def _unexplained(node: Node, size_bytes: int | None) -> Entry:
    """A transform that another's pass left. The neighbour that was not converted forces it."""
    source, old, new = node.inputs[0], node.attrs["src_layout"], node.attrs["dst_layout"]
    while source.kind is Kind.ITEM:
        source = source.inputs[0]
    user = next(iter(node.users), None)
    while user is not None and user.kind is Kind.TUPLE:
        user = next(iter(user.users), None)
    if user is None:
        cause, reason = source, "outputs keep the model's layout"
    elif source.kind is Kind.CALL:
        asked = user.op and new in (user.attrs.get(key) for key in _LAYOUT_ATTRIBUTES)
        cause = source if len(new) > len(old) or (len(new) == len(old) and asked) else user
        reason = f"{_name(source)} gives {old}, and {_name(user)} takes {new}"
    else:
        kind = "a constant that was not folded" if source.kind is Kind.CONSTANT else "an input"
        cause, reason = user, f"{_name(user)} takes {new}, from {kind}"
    layer = cause.layer
    return {"layer": layer, "from": old, "to": new, "size_bytes": size_bytes, "reason": reason}


def _name(node: Node) -> str:
    return node.op or "a function"
