"""Our packer as an algorithm of the AOT executor's memory planner, USMP."""

from collections.abc import Sequence

import tvm
from tvm.tir.usmp.utils import BufferInfo, PoolAllocation

from tvm_ext.ir.graph import address
from tvm_ext.memory.packing import Box, pack
from tvm_ext.memory.program import ALIGNMENT


def allocate(
    buffers: Sequence[BufferInfo], memory_pressure: tvm.tir.IntImm
) -> tvm.ir.container.Map:
    """TVM's default algorithm chooses the pools; each workspace pool is repacked if that helps."""
    default = tvm.get_global_func("tir.usmp.algo.greedy_by_size")(buffers, memory_pressure)
    allocations = dict(default.items())
    pools: dict[int, list[BufferInfo]] = {}
    for buffer in sorted(buffers, key=_rank):
        if isinstance(pool := allocations[buffer].pool_info, tvm.WorkspacePoolInfo):
            pools.setdefault(address(pool), []).append(buffer)
    for members in pools.values():
        before = [int(allocations[buffer].byte_offset) for buffer in members]
        after = _offsets(members)
        if _height(members, after) < _height(members, before):
            for buffer, offset in zip(members, after, strict=True):
                allocations[buffer] = PoolAllocation(allocations[buffer].pool_info, offset)
    return tvm.runtime.convert(allocations)


def _rank(buffer: BufferInfo) -> tuple[bool, int, str]:
    """Tensors, which are numbered as they are computed, and then workspaces."""
    name = str(buffer.name_hint)
    return not name.startswith("sid_"), len(name), name


def _height(buffers: list[BufferInfo], offsets: list[int]) -> int:
    return max(at + int(buffer.size_bytes) for buffer, at in zip(buffers, offsets, strict=True))


def _offsets(buffers: list[BufferInfo]) -> list[int]:
    """USMP gives conflicts, not lifetimes. In any order, a buffer that lives from its own position
    to that of its last conflict keeps them all; in the order of execution it gains none."""
    index = {address(buffer): i for i, buffer in enumerate(buffers)}
    conflicts = [{i} for i in range(len(buffers))]
    for i, buffer in enumerate(buffers):
        for j in (index.get(address(other), i) for other in buffer.conflicts):
            conflicts[i].add(j)
            conflicts[j].add(i)
    position = {i: at for at, i in enumerate(_order_of_birth(conflicts))}
    alignment = max(ALIGNMENT, *(int(buffer.alignment) for buffer in buffers))
    items = []
    for i, buffer in enumerate(buffers):
        size = max(-(-int(buffer.size_bytes) // alignment), 1) * alignment
        items.append([Box(position[i], max(position[j] for j in conflicts[i]) + 1, 0, size)])
    return pack(items)


def _order_of_birth(conflicts: list[set[int]]) -> list[int]:
    """The next buffer conflicts with all that are still live, and reaches least into the future."""
    order: list[int] = []
    waiting, live = set(range(len(conflicts))), set[int]()
    while waiting:
        missed = {i: len(live - conflicts[i]) for i in waiting}
        fewest = min(missed.values())
        future = {i for i in waiting if missed[i] > fewest}
        order.append(min((len(conflicts[i] & future), i) for i in waiting - future)[1])
        waiting.remove(order[-1])
        live = {i for i in (*live, order[-1]) if conflicts[i] & waiting}
    return order
