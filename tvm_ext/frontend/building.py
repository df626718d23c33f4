"""What both importers build a model from: its inputs, its named layers, and its outputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tvm
from tvm import relay

from tvm_ext.frontend import fixing, limits, shapes
from tvm_ext.frontend.errors import LayerError, Refusal
from tvm_ext.ir.builder import Tensor, building, supported
from tvm_ext.ir.fixed_inputs import with_fixed_inputs
from tvm_ext.ir.output_names import with_output_names
from tvm_ext.support.errors import Error, summarize


def model_inputs(
    declared: Mapping[str, shapes.Declared],
    dtypes: Sequence[str],
    given: Mapping[str, shapes.Given],
    fixed: fixing.Fixed,
) -> dict[str, Tensor]:
    """A variable for each input, or a constant if it is fixed."""
    fixing.require_inputs(fixed, declared)
    implied = {
        name: value.shape
        for name, value in fixed.items()
        if (dims := declared[name]) is None
        or (len(dims) == value.ndim and any(isinstance(dim, str) for dim in dims))
    }
    resolved = shapes.resolve(declared, {**implied, **given})
    return {
        name: Tensor.of(fixing.fitted(name, fixed[name], shape, supported(dtype)))
        if name in fixed
        else model_input(name, shape, dtype)
        for name, shape, dtype in zip(declared, resolved, dtypes, strict=True)
    }


def model_input(name: str, shape: Sequence[int], dtype: str) -> Tensor:
    limits.check_shape(shape)
    var = relay.Var(name, relay.TensorType(shape, supported(dtype)), _span_named(name))
    return Tensor(var, shape, dtype)


@contextlib.contextmanager
def layer(name: str, operator: str, number: int = 0) -> Iterator[None]:
    """Give the model's name to the operators that are emitted within, and to their errors.

    `number` becomes the column of their span, by which `ir/source_layers.py` finds them.
    """
    try:
        with building(_span_named(name, number), limits.check_tensor):
            yield
    except (Refusal, LayerError):  # the name of an inner layer has those of its callers
        raise
    except Exception as error:
        raise LayerError(f'{operator} "{name}": {summarize(error)}') from error


def of_operands(convert: Callable[..., Any]) -> Callable[..., Any]:
    """The converter of an operator that is a function of its operands alone."""
    return lambda _, *operands: convert(*operands)


def function(
    inputs: Mapping[str, Tensor], outputs: Sequence[Tensor], names: Sequence[str]
) -> relay.Function:
    if not outputs:
        raise Error("the model has no outputs")
    results = [output.expr for output in outputs]
    body = results[0] if len(results) == 1 else relay.Tuple(results)
    main = relay.Function([x.expr for x in inputs.values() if x.array is None], body)
    main = with_fixed_inputs(main, {name: x.array for name, x in inputs.items()})
    return with_output_names(main, names)


def _span_named(name: str, column: int = 0) -> relay.Span:
    return relay.Span(tvm.ir.SourceName(name), 0, 0, column, column)
