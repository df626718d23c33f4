"""Refusing graphs on which TVM's recursive code would overflow the stack and end the process."""

import ctypes
import math
import resource
import threading

import tvm
from tvm import relay

from tvm_ext.ir.graph import Graph, Kind, Node, address
from tvm_ext.ir.lets import let_values
from tvm_ext.support.errors import Error

# Stack bytes per level of a graph, measured on TVM 0.19 for x86-64 and rounded up. Type inference
# does not recurse, but post_order_visit takes 227 and freeing a graph with skip connections 169.
_BYTES_TO_HOLD = 256
# FuseOps takes 380, and relay.build as a whole 974.
_BYTES_TO_COMPILE = 1024
# Type inference does recurse into branches and closures, with 1,277 bytes each.
_LEVELS_PER_NESTING = 6
_RESERVED_FRACTION = 1 / 8  # for our callers, Python and LLVM
_THREAD_STACK_BYTES = 2 << 20  # assumed where the C library does not tell


def require_compilable_depth(mod: tvm.IRModule) -> None:
    """Raise `Error` if the module is too deep to be fused and lowered."""
    _require(mod, _BYTES_TO_COMPILE, "compile")


def require_rewritable_depth(mod: tvm.IRModule) -> None:
    """Raise `Error` if the module is too deep even to be copied, visited and freed."""
    _require(mod, _BYTES_TO_HOLD, "handle")


def _require(mod: tvm.IRModule, bytes_per_level: int, verb: str) -> None:
    stack_bytes = _stack_bytes()
    limit = stack_bytes * (1 - _RESERVED_FRACTION) / bytes_per_level
    depths: dict[str, int] = {}
    for name in sorted(mod.get_global_vars(), key=lambda name: name.name_hint):
        if (depth := _depth(name, mod, depths)) > limit:
            needed_mib = math.ceil(stack_bytes * depth / limit / 2**20)
            raise Error(
                f"@{name.name_hint} is {depth:,} levels deep, but with a stack of "
                f"{stack_bytes / 2**20:g} MiB TVM can {verb} only {int(limit):,}. Split the model, "
                f"or start Python after ulimit -s {needed_mib * 1024} (in a thread: "
                "threading.stack_size)."
            )


def _depth(callee: relay.Expr, mod: tvm.IRModule, known: dict[str, int]) -> int:
    """The longest path through a function, with its callees and lets counted as inlined."""
    if isinstance(callee, relay.GlobalVar):
        name = str(callee.name_hint)
        if name not in known:
            known[name] = 0  # a recursive call is never inlined
            known[name] = _depth(mod[name], mod, known)
        return known[name]
    if not isinstance(callee, relay.Function):
        return 0
    graph = Graph.of(callee.body)
    bound = let_values(graph)
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        below = [depths[source] for source in node.inputs]
        if node.kind is Kind.VAR and address(node.expr) in bound:
            below = [depths.get(bound[address(node.expr)], 0)]
        if node.kind is Kind.CALL and node.op is None:
            own = 1 + _depth(node.expr.op, mod, known)
        elif isinstance(node.expr, relay.If | relay.Match | relay.Function):
            own = _LEVELS_PER_NESTING
        else:
            own = 1 if below else 0
        depths[node] = own + max(below, default=0)
    return depths[node]


def _stack_bytes() -> float:
    if threading.current_thread() is threading.main_thread():
        limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
        return math.inf if limit == resource.RLIM_INFINITY else limit
    # threading.stack_size() is about future threads, and resets the setting for all when asked.
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(_THREAD_STACK_BYTES)
    thread, attributes = ctypes.c_ulong(threading.get_ident()), (ctypes.c_uint64 * 16)()
    if hasattr(libc, "pthread_getattr_np") and libc.pthread_getattr_np(thread, attributes) == 0:
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        libc.pthread_attr_destroy(attributes)
    return size.value
