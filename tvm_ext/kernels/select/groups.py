"""Which elementwise operators and moves join which anchor."""

import heapq
from collections.abc import Callable
from dataclasses import replace

from tvm_ext.ir.graph import Graph, Kind, Node
from tvm_ext.ir.operators import read_moves
from tvm_ext.ir.quantization import BYTE_DTYPES
from tvm_ext.ir.sizes import FreeExtent, typical
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.select.anchors import Group, read_anchor
from tvm_ext.kernels.select.formulas import MOST_MEMBERS, Declined
from tvm_ext.kernels.select.fusible import is_elementwise, is_reshape, widens_bytes


class Groups:
    def __init__(self, graph: Graph, cpu: Cpu) -> None:
        self.nodes, self.cpu = graph.nodes, cpu
        self.order = {node: number for number, node in enumerate(graph.nodes)}
        self.declined: dict[Node, str] = {}  # the operators that could not be anchors, and why
        anchors: list[Group] = []
        for node in graph.calls():
            try:
                anchors += filter(None, [read_anchor(node, cpu)])
            except (Declined, FreeExtent) as reason:
                self.declined[node] = str(reason)
        # An integer convolution must see its 8-bit input, so no epilogue may widen it.
        self.claimed = {member for anchor in anchors for member in widening(anchor.node)}
        self.by_exit: dict[Node, Group] = {}
        self.stored: set[Node] = set()  # moves with a kernel of their own, which none looks through
        # Latest first: a residual add joins the later branch, whose result is then never stored.
        for anchor in reversed(anchors):
            group = replace(anchor, epilogue=self._epilogue(anchor.node))
            self.claimed.update(group.epilogue)
            self.by_exit[group.exit] = group

    def dissolve(self, group: Group) -> None:
        """Free the epilogue, and give the anchor another chance without it."""
        self.claimed.difference_update(group.epilogue)
        self.by_exit[group.node] = replace(group, epilogue=())

    def _epilogue(self, anchor: Node) -> tuple[Node, ...]:
        """The longest run of elementwise users of which only the last is used elsewhere."""
        members: list[Node] = []
        best = 0
        waiting = sorted({self.order[user] for user in anchor.users})
        seen, open_uses = {anchor}, len(anchor.users)
        while waiting and len(members) < MOST_MEMBERS:
            node = self.nodes[heapq.heappop(waiting)]
            if node in seen:
                continue
            joins = is_elementwise(node) or (is_reshape(node) and node.inputs[0] in seen)
            if not joins or node in self.claimed or node.tensor.elements != anchor.tensor.elements:
                break
            seen.add(node)
            members.append(node)
            open_uses -= sum(source in seen for source in node.inputs)
            # Readers look through a reshape, so the tensor that is stored must come before it.
            is_worth_storing = node.tensor.dtype != "bool" and not widens_bytes(node)
            if open_uses == 0 and is_worth_storing and not is_reshape(node):
                best = len(members)
            open_uses += len(node.users)
            for user in node.users:
                heapq.heappush(waiting, self.order[user])
        return (*self._widened_sides({anchor, *members[:best]}), *members[:best])

    def _widened_sides(self, inside: set[Node]) -> list[Node]:
        """What makes an epilogue's other operands from bytes, or from a row and a column."""
        sides: list[Node] = []
        for member in sorted(inside, key=self.order.__getitem__)[1:]:
            for side in dict.fromkeys(member.inputs):
                if side in inside or side in self.claimed or not _is_wide(side):
                    continue
                elements = typical(side.tensor.elements)
                is_outer = all(typical(x.tensor.elements) < elements for x in side.inputs)
                if is_outer and inside.issuperset(side.users):
                    sides.append(side)
                    continue
                chain = [side, *self.feeders(side, _is_wide)]
                if not (inside.issuperset(side.users) and all(map(_is_wide, chain))):
                    continue
                leaves = {source for node in chain for source in node.inputs} - {*chain}
                read = [leaf.tensor.dtype for leaf in leaves if leaf.kind is not Kind.CONSTANT]
                if read and {*read} <= {*BYTE_DTYPES} and leaves.isdisjoint(inside):
                    sides += chain
        return sides

    def feeders(self, root: Node, joins: Callable[[Node], bool] = is_elementwise) -> list[Node]:
        """The unclaimed nodes that only `root` needs, directly or through each other."""
        members: list[Node] = []
        inside = {root}
        waiting = sorted(-self.order[source] for source in root.inputs)
        while waiting and len(members) < MOST_MEMBERS:
            node = self.nodes[-heapq.heappop(waiting)]
            if node in inside or node in self.claimed or not inside.issuperset(node.users):
                continue
            if joins(node) or read_moves(node) is not None:
                inside.add(node)
                members.append(node)
                for source in node.inputs:
                    heapq.heappush(waiting, -self.order[source])
        return members

    def prologue(self, group: Group) -> list[Node]:
        return widening(group.node) or self.feeders(group.node)

    def producer(self, group: Group) -> Group | None:
        """The group whose result only this one reads, at most widened on the way."""
        chain = [group.node, *widening(group.node)]
        chain.append(chain[-1].inputs[0])
        if any(len(node.users) != 1 for node in chain[1:]):
            return None
        return self.by_exit.get(chain[-1])


def _is_wide(node: Node) -> bool:
    return is_elementwise(node) and node.tensor.dtype not in BYTE_DTYPES


def widening(anchor: Node) -> list[Node]:
    """The `subtract(cast(x), zero_point)` before an integer anchor, last first."""
    chain, node = [], anchor.inputs[0]
    if anchor.tensor.dtype == "float32":
        return []
    if node.op in ("subtract", "add") and node.inputs[1].kind is Kind.CONSTANT:
        chain, node = [node], node.inputs[0]
    widens = node.op == "cast" and node.inputs[0].tensor.dtype in ("int8", "uint8")
    same_size = widens and node.tensor.elements == anchor.inputs[0].tensor.elements
    return [*chain, node] if same_size and is_elementwise(node) else []
