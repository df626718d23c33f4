"""Checking that two modules give the same values."""

import tvm

from tvm_ext.checking.comparison import Mismatch, assert_close
from tvm_ext.checking.inputs import random_inputs
from tvm_ext.checking.unoptimised import evaluate
from tvm_ext.ir.modules import Arrays, as_module, bind
from tvm_ext.support.errors import Error


def assert_equivalent(
    a: tvm.IRModule,
    b: tvm.IRModule,
    *,
    params: Arrays | None = None,
    inputs: Arrays | None = None,
    rtol: float = 1e-3,
    atol: float = 1e-4,
    seed: int = 0,
) -> None:
    """Run both modules on this CPU; raise `Error` on the first output of `b` that differs.

    Both modules run unoptimised, so the comparison does not depend on any pass that it might be
    checking. Integers must be equal. An output of `a` that is all NaN is an error too.

    Args:
        a: The reference.
        b: The module to check. It may take fewer inputs than `a`.
        params: Weights by name, which are bound in both modules.
        inputs: Values by name. Inputs that are not given are drawn from `seed`.
        rtol: The gap allowed in a float, relative to its value in `a`.
        atol: The gap allowed beyond that.
        seed: Of the random inputs.
    """
    a, b = bind(as_module(a), params), bind(as_module(b), params)
    names_a, names_b = ([str(var.name_hint) for var in mod["main"].params] for mod in (a, b))
    if unknown := [name for name in inputs or {} if name not in names_a]:
        raise Error(f"inputs has {unknown}, but the module takes {names_a}. Use those names.")
    if unknown := [name for name in names_b if name not in names_a]:
        raise Mismatch(f"only the second module takes {unknown}. Give weights in params={{...}}.")
    values = random_inputs(a, given=inputs, seed=seed)
    assert_close(evaluate(a, values), evaluate(b, values), rtol=rtol, atol=atol)
