"""Which of the operators that the table spells in steps a formula can hold."""

from tvm_ext.ir.graph import Kind, Node, TensorType
from tvm_ext.ir.operators import TABLE, Family, has_elements, has_steps, read_moves, read_reduction
from tvm_ext.ir.operators.axes import Reduction
from tvm_ext.ir.operators.table import COMPARISONS
from tvm_ext.ir.quantization import BYTE_DTYPES

DTYPES = {"float32", "int8", "uint8", "int16", "int32", "int64"}
NO_STRIDES = "strides cannot describe the order in which it reads its input"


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


def why_unmatched(node: Node) -> str:
    """The reason for a call that is no anchor, and that no formula can hold."""
    if node.op is None:
        return ""
    row = TABLE.get(node.op)
    if not node.is_static:
        return "its shapes are not fixed"
    if row is None or not (row.steps or row.moves):
        return f"{node.op} has no kernel of ours"
    if isinstance(node.type, TensorType) and not has_elements(node, *node.inputs):
        return "it has an empty tensor"
    if row.moves:
        return NO_STRIDES
    values = node.inputs[1:] if node.op == "where" else (*node.inputs, node)
    if foreign := [value.tensor.dtype for value in values if value.tensor.dtype not in DTYPES]:
        return f"{foreign[0]} has no kernel of ours"
    if node.op == "where":
        return "its condition is neither a comparison nor a constant"
    if node.tensor.dtype != "float32":
        return f"{node.op} on {node.tensor.dtype} has no kernel of ours"
    if row.family is Family.POOL:
        return "its windows differ in size"
    if row.reduces:
        return "it reduces no axis"
    return f"{node.op} with these operands has no kernel of ours"


def widens_bytes(node: Node) -> bool:
    """Each reader does that for itself, so the wide tensor is never stored."""
    if node.op != "cast" or not is_elementwise(node) or node.tensor.dtype in (*BYTE_DTYPES, "bool"):
        return False
    return node.inputs[0].tensor.dtype in BYTE_DTYPES
