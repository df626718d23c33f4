"""Making a kernel of elementwise operators, moves and reductions alone."""

import math

from tvm_ext.ir.graph import Node
from tvm_ext.kernels.emit.steps import REDUCE
from tvm_ext.kernels.emit.view import moved
from tvm_ext.kernels.isa.cpu import Cpu
from tvm_ext.kernels.library.elementwise import Elementwise
from tvm_ext.kernels.select.formulas import Declined, Operands
from tvm_ext.kernels.select.groups import Fused, Groups, is_light
from tvm_ext.kernels.select.moves import read_moves
from tvm_ext.kernels.select.operators import DTYPES, read_reduction


def light_kernel(groups: Groups, root: Node, cpu: Cpu) -> Fused:
    if movement := read_moves(root):
        view = moved(movement[0].tensor.elements, movement[1])
        if view is None or view.is_contiguous:  # the memory stage makes it a view
            raise Declined
    elif not is_light(root):
        raise Declined
    if root.tensor.dtype not in DTYPES:
        raise Declined
    members, elements = [root, *groups.feeders(root, is_light)], root.tensor.elements
    for reduction in dict.fromkeys(filter(None, map(read_reduction, members))):
        whole = math.prod(reduction.shape)
        if elements not in (whole, whole // reduction.count):
            continue
        operands, collapses = Operands(groups.shuffles), elements != whole
        moves = (reduction.spreading,) if collapses else ()
        formula = operands.formula(root, members, moves=moves, reduction=reduction)
        if root not in operands.nodes and any(step.op == REDUCE for step in formula.steps):
            kept = moved(whole // reduction.count, [reduction.spreading])
            return Fused(Elementwise(cpu, whole, formula, kept, collapses), operands)
    operands = Operands(groups.shuffles)
    formula = operands.formula(root, members)
    view = formula.plain_load[1] if formula.plain_load else None
    if root in operands.nodes or (view and view.is_contiguous and len(members) == 1):
        raise Declined
    return Fused(Elementwise(cpu, elements, formula), operands)
