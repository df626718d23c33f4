"""Calls of c/sort.c in place of TVM's runtime, which stock's sorting operators call."""

import math

import tvm
from tvm import tir

from tvm_ext.ir.sizes import as_tir, most, read_extent
from tvm_ext.support.errors import Error

_RANKED_WORDS = 2  # `struct ranked`, in 64 bits
_INDEX_DTYPES = ("int32", "int64", "float32", "float64")


def own_code(call: tir.Call, symbol: str) -> tir.Stmt:
    """What stands for a `tvm_call_packed`."""
    function, *arguments = call.args
    tensors = [_Tensor(argument) for argument in arguments if isinstance(argument, tir.Call)]
    settings = [_plain(argument) for argument in arguments[len(tensors) :]]
    counts = values = indices = None
    match function.value.removeprefix("tvm.contrib.sort."):
        case "sort":
            (data, values), (axis, is_ascending) = tensors, settings
        case "argsort":
            (data, indices), (axis, is_ascending) = tensors, settings
        case "argsort_nms":
            (data, counts, indices), (axis, is_ascending) = tensors, settings
        case "topk":
            data, (_, axis, wanted, is_ascending) = tensors[0], settings
            values = None if wanted == "indices" else tensors[1]
            indices = None if wanted == "values" else tensors[-1]
        case _:
            raise Error(
                f"an operator calls {function.value} in TVM's runtime, which a standalone "
                "library lacks. Leave -libs out of the target, or build for TVM's runtime."
            )
    if indices and indices.dtype not in _INDEX_DTYPES:
        raise Error(f"cannot sort into {indices.dtype} indices. Ask for int32 or int64.")

    axis = int(axis) % len(data.shape)
    length, written = data.shape[axis], tensors[-1].shape[axis]
    stride, rows = math.prod(data.shape[axis + 1 :]), math.prod(data.shape[:axis])
    row, column = tir.Var("row", "int64"), tir.Var("column", "int64")
    valid, step = _long(length), _long(stride)
    if counts:
        valid = tir.min(counts.load(row * step + column).astype("int64"), valid)
    heap = tir.decl_buffer([max(most(written), 1) * _RANKED_WORDS], "uint64", "heap")
    null = tir.reinterpret("handle", tir.const(0, "uint64"))
    results = [
        t.address(row * _long(written) * step + column) if t else null for t in (values, indices)
    ]
    kinds = [tvm.DataType(tensor.dtype) for tensor in (data, indices or data)]
    sort_row = tir.call_extern(
        "int32",
        symbol,
        *(data.address(row * _long(length) * step + column), *results, heap.data),
        *(valid, _long(written), step, int(is_ascending)),
        *(number for kind in kinds for number in (kind.type_code, max(kind.bits, 8))),
    )
    statement = tir.For(column, _long(0), step, tir.ForKind.SERIAL, tir.Evaluate(sort_row))
    statement = tir.Allocate(heap.data, "uint64", heap.shape, tir.const(True), statement)
    kind = tir.ForKind.PARALLEL if most(rows) > 1 else tir.ForKind.SERIAL
    return tir.For(row, _long(0), _long(rows), kind, statement)


class _Tensor:
    """The meaning of a `tvm_stack_make_array`."""

    def __init__(self, made: tir.Call) -> None:
        data, shape, _, _, example, _ = made.args
        self.shape = [read_extent(extent) or 0 for extent in shape.args]
        self.dtype = str(example.dtype)
        stored = "int8" if self.dtype == "bool" else self.dtype
        self._buffer = tir.decl_buffer([_long(math.prod(self.shape))], stored, data=data)

    def load(self, index: tir.PrimExpr) -> tir.PrimExpr:
        return tir.BufferLoad(self._buffer, [index])

    def address(self, index: tir.PrimExpr) -> tir.PrimExpr:
        return tir.address_of(self.load(index))


def _plain(argument: tir.PrimExpr) -> int | str:
    return _plain(argument.value) if isinstance(argument, tir.Cast) else argument.value


def _long(number: int) -> tir.PrimExpr:
    return as_tir(number, "int64")
