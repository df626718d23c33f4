"""Reading `relay.build`'s ways to give several targets, and a host."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import tvm
from tvm.target import Target

from tvm_ext.support.errors import Error, explained
from tvm_ext.support.target import architecture, resolve_target, triple

Targets: TypeAlias = Target | str | Mapping[Any, Any] | Sequence[Target | str] | None


def resolve_targets(target: Targets, host: Target | str | None = None) -> list[Target]:
    """The checked targets, with their host. There is at least one."""
    if isinstance(target, Mapping) and "kind" not in target:  # by device, and not one's options
        given = list(target.values())
    else:
        given = list(target) if isinstance(target, list | tuple | tvm.ir.Array) else [target]
    if not given:
        raise Error('the list of targets is empty. Give one such as "llvm -mcpu=haswell".')
    checked = [resolve_target(member) for member in given]
    if len(checked) == 1 and host is None:
        return checked
    if host is not None:
        resolve_target(host)
    with explained(f'cannot use the targets "{target}"', "Give them as to relay.build."):
        return list(
            Target.canon_multi_target_and_host(checked[0] if target is None else target, host)
        )


def has_foreign_host(target: Target) -> bool:
    """Whether the code that calls the kernels is for another machine, or of another kind."""
    host = target.host or target
    if host.kind.name != "llvm" or target.kind.name != "llvm":
        return host.kind.name != target.kind.name
    return architecture(triple(host)) != architecture(triple(target))
