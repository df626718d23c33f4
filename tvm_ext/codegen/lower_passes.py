"""Giving our kernels to the passes in the `PassContext`'s "tir.add_lower_pass"."""

from collections.abc import Sequence

import tvm
from tvm import tir

from tvm_ext.support.errors import explained

_LAST_PHASE = 3


def users_passes() -> Sequence[tuple[int, tvm.transform.Pass]]:
    """Each with its phase."""
    return tvm.transform.PassContext.current().config.get("tir.add_lower_pass") or ()


def with_users_passes(function: tir.PrimFunc) -> tir.PrimFunc:
    """The function after each phase's passes; itself if they change nothing."""
    if not (added := users_passes()):
        return function
    name = str(function.attrs["global_symbol"])
    mod = tvm.IRModule({name: function})
    with explained(f"a pass of tir.add_lower_pass failed on {name}", _REMEDY):
        for _, step in sorted(added, key=lambda pair: min(int(pair[0]), _LAST_PHASE)):
            mod = tvm.transform.Sequential([step], name="tir.add_lower_pass")(mod)
        if tvm.ir.structural_equal(mod[name], function):
            return function
        # Our kernels have their vectors already; a pass may have asked for more.
        return tir.transform.VectorizeLoop()(mod)[name]


_REMEDY = (
    "Our kernels are flat and vectorised in every phase. Let the pass skip them, or put "
    "tvm_ext.transform.SelectKernels in disabled_pass."
)
