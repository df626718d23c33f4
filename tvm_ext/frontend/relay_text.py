"""Reading Relay's text format."""

import contextlib
import faulthandler
import os
import re
import resource
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import tvm
from tvm import relay

from tvm_ext.frontend import fixing, limits, shapes
from tvm_ext.frontend.errors import Refusal, refuse_operators
from tvm_ext.frontend.formats import decode
from tvm_ext.ir.graph import TensorType, read_type
from tvm_ext.ir.modules import bind
from tvm_ext.ir.passes import with_functions
from tvm_ext.support.errors import summarize

_HEADER = '#[version = "0.0.5"]'
_NO_CODE = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_CALL = re.compile(r"(?<![\w.%@])([a-z_][\w.]*)\(")
_KEYWORDS = {"fn", "if", "match", "ref", "ref_read", "ref_write"}


def convert(
    content: bytes, given: Mapping[str, Sequence[int]], fixed: fixing.Fixed
) -> tvm.IRModule:
    text = re.sub(r"\r\n?", "\n", decode(content, errors="replace")).rstrip("\x1a \t\n")
    program, marker, metadata = text.partition("#[metadata]")
    program = program.replace("\N{NO-BREAK SPACE}", " ")
    code = _NO_CODE.sub(" ", program)
    if "meta[" in code and not marker:
        raise Refusal("its constants are missing. Write it with mod.astext(show_meta_data=True).")
    if not re.search(r"^\s*type\s", code, re.MULTILINE):  # or a call may be a constructor's
        known = {*map(str, tvm.ir.Op.list_op_names()), *_KEYWORDS}
        refuse_operators(name for name in _CALL.findall(code) if name not in known)
    text = f"{'' if '#[version' in code else _HEADER}{program}{marker}{metadata}\n"
    mod = _parse(text, is_module=bool(re.search(r"\bdef\s+@", code)))
    if "main" not in (name.name_hint for name in mod.get_global_vars()):
        raise Refusal("it has no function @main. Name its entry function so.")
    return _with_values(_with_shapes(mod, given), fixed)


def _with_values(mod: tvm.IRModule, fixed: fixing.Fixed) -> tvm.IRModule:
    types = {str(var.name_hint): read_type(var.type_annotation) for var in mod["main"].params}
    fixing.require_inputs(fixed, types)
    values = {}
    for name, value in fixed.items():
        if not isinstance(tensor := types[name], TensorType):
            raise Refusal(f'input "{name}" is no tensor of fixed shape. Give it one with --shape.')
        values[name] = fixing.fitted(name, value, tensor.shape, tensor.dtype)
    return bind(mod, values)


def _parse(text: str, *, is_module: bool) -> tvm.IRModule:
    def parse() -> tvm.IRModule:
        if is_module:
            return relay.parse(text, "")
        return relay.transform.InferType()(tvm.IRModule.from_expr(relay.parse_expr(text)))

    # On some malformed text, TVM's parser crashes or never ends. A child process tries it first.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child needs no other thread
        child = os.fork()
    if not child:
        try:
            _confine(seconds=5 + len(text) // 20_000, extra_bytes=2**30 + 64 * len(text))
            parse()
        finally:
            os._exit(0)
    remedy = "Correct it, or write it again with mod.astext()."
    if os.waitpid(child, 0)[1]:
        raise Refusal(f"the text is cut short, damaged or nested too deeply for TVM. {remedy}")
    try:
        return parse()
    except Exception as error:
        raise Refusal(
            f"this is no valid Relay: {summarize(error).rstrip('.')}. {remedy}"
        ) from error


def _confine(*, seconds: int, extra_bytes: int) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    caps = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds}
    with contextlib.suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        caps[resource.RLIMIT_AS] = pages * resource.getpagesize() + extra_bytes
    for kind, cap in caps.items():
        with contextlib.suppress(ValueError):  # a lower cap holds already
            resource.setrlimit(kind, (cap, cap))


def _with_shapes(mod: tvm.IRModule, given: Mapping[str, Sequence[int]]) -> tvm.IRModule:
    main = mod["main"]
    inputs = [var for var in main.params if isinstance(var.checked_type, relay.TensorType)]
    declared = {
        str(var.name_hint): [
            dim.value if isinstance(dim, tvm.tir.IntImm) else shapes.UNNAMED
            for dim in var.checked_type.shape
        ]
        for var in inputs
    }
    resolved = dict(zip(declared, shapes.resolve(declared, given), strict=True))
    fixed = {}
    for var in inputs:
        limits.check_shape(shape := resolved[var.name_hint])
        if shapes.UNNAMED in declared[var.name_hint]:
            fixed[var] = relay.var(var.name_hint, shape=shape, dtype=var.checked_type.dtype)
    if not fixed:
        return mod
    params = [fixed.get(var, var) for var in main.params]
    new = relay.Function(params, relay.bind(main.body, fixed), attrs=main.attrs, span=main.span)
    return relay.transform.DynamicToStatic()(with_functions(mod, {mod.get_global_var("main"): new}))
