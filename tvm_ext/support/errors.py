"""The errors that users see. Each names the thing, the fact and the remedy."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from types import ModuleType


class Error(Exception):
    """The base of every error that tvm_ext raises."""

    __module__ = "tvm_ext"


class Unsupported(Error):
    """The model may be sound, but needs what we lack or exceeds a limit."""


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(
            f'{purpose} needs the package {module}. Install tvm_ext\'s "{extra}" extra, '
            f'as in pip install ".[{extra}]".'
        ) from error


def summarize(error: BaseException) -> str:
    """The gist of an exception on one line, without the C++ stack that TVM puts in front."""
    stack_line = re.compile(r'\s*(\d+: |File "|Traceback |Stack trace|\[bt\]|at /|-{5,})')
    lines = [line.strip() for line in str(error).splitlines() if not stack_line.match(line)]
    gist = " ".join(filter(None, lines)) or type(error).__name__
    return gist if len(gist) <= 400 else gist[:397] + "..."


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turn another library's exception into an `Error`: "<what>: <its gist>. <remedy>"."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(f"{what}: {summarize(error).rstrip('.')}. {remedy}") from error
