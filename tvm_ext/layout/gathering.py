"""Moving channels across blocks without unpacking them, for TVM's kernels."""

import numpy as np
import tvm
from tvm import relay

from tvm_ext.ir.builder import Tensor, building, emit
from tvm_ext.ir.channel_moves import ChannelMove, ends_chain, moved_inputs, read_channel_move
from tvm_ext.ir.graph import Graph, Node
from tvm_ext.ir.mutator import Mutator
from tvm_ext.ir.operators import TRANSFORMS
from tvm_ext.ir.passes import graph_pass


def GatherChannels(block: int) -> tvm.transform.Pass:
    """Replace unpacking, moving channels and packing again by one gather. Bit-exact.

    pack(slice(shuffle(concatenate(unpack(a), unpack(b))))) -> take(concatenate(a, b), table)

    `build` has a kernel for such chains, which needs no table.
    """
    return graph_pass("GatherChannels", lambda graph: _Gatherer(graph, block).mutate(graph.result))


class _Gatherer(Mutator[relay.Expr]):
    def __init__(self, graph: Graph, block: int) -> None:
        super().__init__()
        order = {node: position for position, node in enumerate(graph.nodes)}
        self._moves: dict[Node, ChannelMove] = {}
        for node in graph.nodes:
            move = ends_chain(node, block) and read_channel_move(node, order, self._moves)
            if move and _saves_transforms(move):
                self._moves[node] = move

    def sources(self, node: Node) -> list[Node]:
        return self._moves[node].sources if node in self._moves else list(node.inputs)

    def rebuild(self, node: Node, inputs: list[relay.Expr]) -> relay.Expr:
        if node not in self._moves:
            return node.with_inputs(inputs)
        with building(node.expr.span):
            return _gathered(self._moves[node], inputs).reshape(*node.shape).expr


def _saves_transforms(move: ChannelMove) -> bool:
    """The gather costs about one. Those that something else needs would stay."""
    needed = set()
    for node in reversed(move.chain[:-1]):
        if any(user in needed or moved_inputs(user) is None for user in node.users):
            needed.add(node)
    saved = sum(node.op in TRANSFORMS and node not in needed for node in move.chain)
    return saved > 1 and any(move.origins)


def _gathered(move: ChannelMove, inputs: list[relay.Expr]) -> Tensor:
    """Join the blocks that are read, and then pick each element by its address."""
    batch, _, rows, columns, lanes = move.chain[-1].shape
    pieces, starts, blocks = [], {}, 0  # a start is where a source's channel 0 would lie
    for number, (source, expr) in enumerate(zip(move.sources, inputs, strict=True)):
        if read := [o[1] // lanes for o in move.origins if o and o[0] == number]:
            tensor = Tensor(expr, source.shape, source.tensor.dtype)
            pieces.append(tensor.sliced({1: slice(min(read), max(read) + 1)}))
            starts[number] = (blocks - min(read)) * lanes
            blocks += pieces[-1].shape[1]
    joined = emit(relay.concatenate, pieces, 1) if pieces[1:] else pieces[0]
    joined = joined.resize([batch, blocks + (None in move.origins), rows, columns, lanes])
    channels = np.array([starts[o[0]] + o[1] if o else blocks * lanes for o in move.origins])
    block, lane = np.divmod(channels.reshape(-1, 1, lanes), lanes)
    pixel = np.arange(rows * columns).reshape(-1, 1)
    table = Tensor.of((block * rows * columns + pixel) * lanes + lane, "int32")
    # Fused with the gather, the join would branch for each element.
    flat = emit(relay.annotation.stop_fusion, joined).reshape(batch, -1)
    return emit(relay.take, flat, table, axis=1, mode="fast")
