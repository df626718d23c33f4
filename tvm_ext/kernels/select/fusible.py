"""Which of the operators that the table spells in steps a formula can hold."""

from tvm_ext.ir.graph import Kind, Node
from tvm_ext.ir.operators import TABLE, has_steps, read_moves, read_reduction
from tvm_ext.ir.operators.axes import Reduction
from tvm_ext.ir.operators.table import COMPARISONS

DTYPES = {"float32", "int8", "uint8", "int16", "int32", "int64"}


def is_reshape(node: Node) -> bool:
    return read_moves(node) == ()


def is_elementwise(node: Node) -> bool:
    if not has_steps(node) or TABLE[str(node.op)].reduces:
        return False
    values = node.inputs
    if node.op == "where":  # formulas cannot load booleans that are computed elsewhere
        condition, values = values[0], values[1:]
        compared = condition.op in COMPARISONS and is_elementwise(condition)
        if not (compared or (condition.kind is Kind.CONSTANT and condition.tensor.dtype == "bool")):
            return False
    takes = all(value.tensor.dtype in DTYPES for value in values)
    return takes and (node.tensor.dtype in DTYPES or node.op in COMPARISONS)


def fusible_reduction(node: Node) -> Reduction | None:
    fits = has_steps(node) and node.tensor.dtype in ("float32", "int32")
    return read_reduction(node) if fits else None
