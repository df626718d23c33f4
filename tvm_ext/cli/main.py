"""The entry point: parse, run the command, and turn every failure into a message."""

import importlib
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from tvm_ext.cli.arguments import parse
from tvm_ext.cli.supervisor import INTERRUPTED, supervised
from tvm_ext.cli.terminal import Terminal, complain
from tvm_ext.support.errors import Error, summarize
from tvm_ext.support.installation import problem_with_tvm


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0, 1 for a failure, 2 for a wrong command line, 130 after Ctrl-C."""
    options = parse(argv)
    if threads := getattr(options, "threads", None):
        os.environ["TVM_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    return supervised(lambda: run_command(options), show_logs=options.verbose)


def run_command(options: Namespace) -> int:
    try:
        if problem := problem_with_tvm():
            raise Error(problem)
        command = importlib.import_module(f"tvm_ext.cli.commands.{options.command}")
        with warnings.catch_warnings():
            if not options.verbose:
                warnings.showwarning = _show_warning
            command.run(options, Terminal())
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `tvm-ext ... | head`
        return 1
    except Exception as error:
        if options.verbose:
            traceback.print_exc()
        complain(_explain(error))
        return 1
    return 0


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, UserWarning):  # the other kinds speak to programmers
        complain(f"warning: {message}")


def _explain(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory. Use smaller inputs, or a larger machine."
    if isinstance(error, OSError):
        return f"{summarize(error)}. Check the path, its rights and the room on its disk."
    return f"{type(error).__name__}: {summarize(error)}. Run again with --verbose for the details."
