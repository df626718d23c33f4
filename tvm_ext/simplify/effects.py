"""Which operators are plain functions of their arguments."""

import functools

from tvm import relay

# These mark a place in the graph or act on the machine; their values are beside the point.
_MARKERS = ("annotation.", "memory.", "vm.", "on_device", "device_copy", "call_lowered", "debug")


@functools.cache
def is_pure(op: str) -> bool:
    """Whether calls of the operator may be merged, or evaluated ahead of time."""
    return not op.startswith(_MARKERS) and not is_stateful(op)


@functools.cache
def is_stateful(op: str) -> bool:
    return bool(relay.op.get(op).get_attr("TOpIsStateful"))
