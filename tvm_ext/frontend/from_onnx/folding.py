"""Evaluating shape arithmetic at import, with ONNX's own NumPy implementation."""

from collections.abc import Mapping, Sequence

import onnx

from tvm_ext.frontend.from_onnx.node import Value
from tvm_ext.frontend.tensor import Tensor

# What exporters compute shapes, indices and masks with. Simplify folds the rest later.
_FOLDED = frozenset(
    """Abs Add And Ceil Clip ConstantOfShape Cos CumSum Div Equal Exp Expand Floor Gather
    GatherElements GatherND Greater GreaterOrEqual Less LessOrEqual Log Max Min Mod Mul Neg NonZero
    Not Or Pad Pow Reciprocal ReduceMax ReduceMin ReduceProd ReduceSum Round ScatterND Sign Sin
    Sqrt Sub Sum Tile Trilu Where Xor""".split()  # noqa: SIM905
)
_SMALL = 2**16  # elements; a constant is not blown up beyond this


def folded(
    node: onnx.NodeProto,
    opsets: Mapping[str, int],
    inputs: Sequence[Value],
    results: Sequence[Value],
) -> Sequence[Value]:
    """The converted results, or their values if the node reads only constants."""
    result = results[0]
    if node.op_type not in _FOLDED or not isinstance(result, Tensor) or result.array is not None:
        return results
    arrays = {}
    for name, operand in zip(node.input, inputs, strict=True):
        if isinstance(operand, Tensor) and operand.array is not None:
            arrays[name] = operand.array
        elif operand is not None:
            return results
    budget = max(_SMALL, sum(array.size for array in arrays.values()))
    if None not in result.dims and result.size > budget:
        return results

    from onnx.reference import ReferenceEvaluator  # slow to import, and many models need none

    graph = onnx.helper.make_graph(
        [node],
        "folded",
        [onnx.ValueInfoProto(name=name) for name in arrays],
        [onnx.ValueInfoProto(name=node.output[0])],
    )
    try:
        (array,) = ReferenceEvaluator(graph, opsets={"": opsets[""]}).run(None, arrays)
    except Exception:  # it lacks some old versions and corner cases; the converted form stands
        return results
    value = Tensor.of(array, result.dtype)
    return [value] if None in result.dims or value.dims == result.dims else results
