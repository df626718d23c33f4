"""From a file to a typed Relay module."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm.ir import diagnostics

from tvm_ext.frontend import fixing
from tvm_ext.frontend.cases import read_cases
from tvm_ext.frontend.errors import LayerError, Refusal
from tvm_ext.frontend.formats import Format, identify
from tvm_ext.frontend.shapes import checked_bounds
from tvm_ext.ir.passes import retyped
from tvm_ext.support import stock
from tvm_ext.support.errors import Error, Unsupported, explained, summarize

_RENDERER = threading.RLock()  # TVM has one for the whole process


def load(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    up_to: Mapping[str, int] | None = None,
    signature: str | None = None,
    fix: Mapping[str, Any] | None = None,
) -> tuple[tvm.IRModule, dict[str, tvm.nd.NDArray]]:
    """Read a model as `(mod, params)`.

    The inputs of `main` keep the model's names, order and layout. Weights are constants of the
    module, so `params` is empty.

    Args:
        path: An ONNX, TFLite or Relay text file, whatever its name.
        shapes: Shapes by input name, which fix free dimensions. A string in one names a
            dimension that stays free.
        up_to: A bound for each free dimension, by name. The module is then for
            `build_standalone`. Without `up_to`, a model with free dimensions is for the VM.
        signature: Which entry point of a TFLite file to read. The default is its only one, or
            else "serving_default".
        fix: Numbers or arrays by input name. These inputs become constants.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a model, got {type(path).__name__}. Save it to a file.")
    if not isinstance(shapes, Mapping | None):
        raise Error('shapes must map names to shapes, as in shapes={"input": (1, 3, 224, 224)}.')
    if not isinstance(up_to, Mapping | None):
        raise Error('up_to must map names to bounds, as in up_to={"sequence_length": 512}.')
    if not isinstance(fix, Mapping | None):
        raise Error('fix must map names to values, as in fix={"sample_rate": 16000}.')
    if not isinstance(signature, str | None):
        raise Error('signature must be a name, as in signature="serving_default".')
    try:
        with stock.quiet_and_offline(), _diagnostics_raised(), np.errstate(all="ignore"):
            bounds = None if up_to is None else checked_bounds(up_to)
            mod = _read(Path(path), shapes or {}, bounds, signature, fixing.as_arrays(fix or {}))
            with explained("its operators' types do not fit", ""):
                return retyped(mod), {}
    except Exception as error:
        # Names come from the file, and must not steer the terminal.
        message = "".join(c if c.isprintable() else "?" for c in _explained(error, bool(shapes)))
        raise Error(f"{path}: {message}") from error


def _explained(error: Exception, has_shapes: bool) -> str:
    if isinstance(error, Refusal):
        return str(error)
    fact, again = summarize(error).rstrip("."), "download or export the model again"
    if isinstance(error, MemoryError):
        return f"there is not enough memory to read it ({fact}). Free some, or use a smaller model."
    if not isinstance(error, Error):
        return f"the file is cut short or damaged ({fact}). {again.capitalize()}."
    if isinstance(error, Unsupported) or isinstance(error.__cause__, Unsupported):
        return f"{fact}. Export the model without this, or cut it before that point."
    if has_shapes:
        return f"{fact}. Check the input shapes; if they are right, {again}."
    # A runtime may accept what the format's rules do not.
    part = "layer" if isinstance(error, LayerError) else "model"
    return (
        f"{fact}. If the model runs in its own runtime, this form of the {part} is not "
        f"supported, so export it in another; if not, {again}."
    )


def _read(
    path: Path,
    shapes: Mapping[str, Any],
    bounds: Mapping[str, int] | None,
    signature: str | None,
    fixed: fixing.Fixed,
) -> tvm.IRModule:
    content = _content(path)
    file_format = identify(content)
    if signature is not None and file_format is not Format.TFLITE:
        raise Refusal("only TFLite models have signatures. Leave the signature out.")
    # Each importer is imported late: it takes a noticeable time, and most runs need only one.
    if file_format is Format.ONNX:
        from tvm_ext.frontend import from_onnx

        model = from_onnx.parse(content)
        del content
        return read_cases(lambda: from_onnx.convert(model, path, shapes, fixed), bounds)
    if file_format is Format.TFLITE:
        from tvm_ext.frontend import from_tflite

        return read_cases(partial(from_tflite.convert, content, shapes, signature, fixed), bounds)
    from tvm_ext.frontend import relay_text

    if bounds:
        raise Refusal("only ONNX and TFLite models can have bounds. Give fixed shapes.")
    return relay_text.convert(content, shapes, fixed)


def _content(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise Refusal("this is a folder. Give the model file inside it.")
        if path.is_char_device() or path.is_block_device():
            raise Refusal("this is a device. Give a model file.")
        return path.read_bytes()
    except FileNotFoundError:
        raise Refusal("no such file. Check the path.") from None
    except OSError as error:
        raise Refusal(
            f"cannot read it ({error.strerror}). Check the path and its rights."
        ) from None


@contextlib.contextmanager
def _diagnostics_raised() -> Iterator[None]:
    """Put TVM's complaints about types and syntax into the exception, not on the terminal."""

    def render(context: diagnostics.DiagnosticContext) -> None:
        for found in context.diagnostics:
            if found.level <= diagnostics.DiagnosticLevel.ERROR:
                line = f"line {found.span.line}: " if found.span and found.span.line else ""
                raise ValueError(f"{line}{found.message}")

    name, thread = "diagnostics.OverrideRenderer", threading.get_ident()
    renderer = diagnostics.DiagnosticRenderer(render)
    with _RENDERER:
        earlier = tvm.get_global_func(name, allow_missing=True)
        others = earlier or tvm.get_global_func("diagnostics.DefaultRenderer")
        tvm.register_func(
            name, lambda: renderer if threading.get_ident() == thread else others(), override=True
        )
        try:
            yield
        finally:
            if earlier is None:
                diagnostics.override_renderer(None)
            else:
                tvm.register_func(name, earlier, override=True)
