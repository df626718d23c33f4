"""Reading a model as often as it takes to learn how its free dimensions and branches relate."""

import warnings
from collections.abc import Callable, Mapping, Sequence

import tvm
from tvm import relay

from tvm_ext.frontend import limits, shapes
from tvm_ext.frontend.errors import LayerError, Refusal
from tvm_ext.frontend.for_the_vm import for_the_vm
from tvm_ext.ir.assumptions import Assumptions, Restart, assuming, tighten
from tvm_ext.ir.cases import join_cases, with_assumptions
from tvm_ext.ir.sizes import FreeExtent, is_free, symbols_of
from tvm_ext.support.errors import Unsupported


def read_cases(
    convert: Callable[[], relay.Function], bounds: Mapping[str, int] | None
) -> tvm.IRModule:
    """Without bounds, a model that is not of one fixed shape is written for the VM."""
    pending, cases = [Assumptions(bounds)], []
    for _ in range(limits.READINGS):
        assumed = pending.pop()
        try:
            function = _read(convert, assumed)
            if bounds is not None:
                _require_bounds(assumed)
            cases.append((function, assumed))
        except Restart as restart:
            pending += reversed(restart.cases)
        if len(cases) + len(pending) > limits.CASES:
            raise Unsupported(f"it has over {limits.CASES} ways through its branches")
        if not pending:
            break
    else:
        raise Refusal(
            f"its dimensions relate in too many ways; {shapes.ask_to_fix(assumed.inputs)}"
        )
    _warn_of_fixed([assumed for _, assumed in cases])
    if bounds is None and (cases[1:] or any(symbols_of(*s) for s in assumed.inputs.values())):
        return tvm.IRModule({"main": for_the_vm(cases)})
    return join_cases([with_assumptions(*case) for case in cases])


def _read(convert: Callable[[], relay.Function], assumed: Assumptions) -> relay.Function:
    try:
        with assuming(assumed):
            return convert()
    except LayerError as error:
        cause = error.__cause__
        has_free = any(symbols_of(*shape) for shape in assumed.inputs.values())
        # What NumPy and TVM raise on meeting a size has no type of ours.
        if not has_free or (isinstance(cause, Unsupported) and not isinstance(cause, FreeExtent)):
            raise
        blamed = cause.symbols if isinstance(cause, FreeExtent) else ()
        remedy = shapes.ask_to_fix(assumed.inputs, blamed, may_bound=False)
        raise Refusal(f"{str(error).rstrip('.')}; {remedy}") from error


def _warn_of_fixed(cases: Sequence[Assumptions]) -> None:
    """An exporter may call a dimension free, and yet trace its example's length into a layer."""
    for symbol, reason in cases[0].reasons.items():
        value, *others = {case.values.get(symbol, symbol.size) for case in cases}
        if (symbol.bound or 0) > 1 and not (others or is_free(value)):
            warnings.warn(
                f'"{symbol.name}" does not stay free, but is always {value}: {reason}. '
                "For other lengths, export the model again.",
                stacklevel=1,
            )


def _require_bounds(assumed: Assumptions) -> None:
    symbols = symbols_of(*(extent for shape in assumed.inputs.values() for extent in shape))
    endless = [s for s in symbols if s.bound is None and s not in assumed.values]
    for symbol in endless:
        tighten(assumed, symbol)
    if unnamed := list(filter(shapes.is_unnamed, endless)):
        raise Refusal(shapes.ask_to_fix(assumed.inputs, unnamed))
    if endless:
        raise Refusal(shapes.ask_to_bound(endless))
