"""Running a command in a child process, because native code logs, crashes and ignores Ctrl-C."""

import collections
import contextlib
import errno
import mmap
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from tvm_ext.cli.terminal import complain, interrupted
from tvm_ext.support.errors import summarize

INTERRUPTED = 130
_SECONDS_TO_STOP = 3
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CAUSES: dict[int, str] = {
    signal.SIGILL: "the library has instructions that this CPU lacks. Compile the model here.",
    signal.SIGKILL: "the command was killed, perhaps for lack of memory. Use smaller inputs.",
    signal.SIGFPE: "the model divided an integer by zero. Check its inputs.",
}


def supervised(command: Callable[[], int], *, show_logs: bool) -> int:
    """The command's exit status. Its temporary files go, however it ends."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="tvm_ext-", ignore_cleanup_errors=True)
    except OSError as error:
        complain(f"no temporary folder ({error.strerror}). Set TMPDIR to a folder with room.")
        return 1
    # Neither the log nor the child's word that it has finished needs room on a disk.
    with folder, mmap.mmap(-1, 1) as has_finished:
        (watched, held), (logged, log) = os.pipe(), os.pipe()
        sys.stdout.flush()
        if (child := os.fork()) == 0:
            os.close(held)
            tempfile.tempdir = os.environ["TMPDIR"] = folder.name
            if not show_logs:
                sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
                os.dup2(log, 2)
            _be_child(command, watched, has_finished)
        os.close(log)
        last_words = _listen(logged)
        status = _wait(child)
        if status == INTERRUPTED:
            complain("interrupted. Earlier files are whole.")
        elif not has_finished[0]:  # LLVM also ends a process by calling exit()
            complain(_CAUSES.get(-status) or _crash(status, last_words()))
            return 1
        return status


def _listen(pipe: int) -> Callable[[], str]:
    """Drain the pipe from now on. The result gives its last line."""
    last: collections.deque[bytes] = collections.deque([b""], maxlen=1)

    def drain() -> None:
        with open(pipe, "rb") as lines:
            last.extend(filter(bytes.strip, lines))

    def last_line() -> str:
        reader.join(1)  # a process that the child started may keep the pipe open
        return last[0].decode(errors="replace").strip()

    (reader := threading.Thread(target=drain, daemon=True)).start()
    return last_line


def _be_child(command: Callable[[], int], watched: int, has_finished: mmap.mmap) -> NoReturn:
    def end_with_parent() -> None:
        os.read(watched, 1)
        os._exit(1)

    def interrupt(*_: object) -> NoReturn:
        # Once only, so that cleaning up goes undisturbed; and silently, since TVM turns the
        # exception into errors of its own.
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        interrupted.set()
        raise KeyboardInterrupt

    status = 1
    try:
        threading.Thread(target=end_with_parent, daemon=True).start()
        for number in _STOP_SIGNALS:
            signal.signal(number, interrupt)
        status = command()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        has_finished[0] = 1
        os._exit(status)


def _wait(child: int) -> int:
    stopping = False

    def stop(_: int, __: FrameType | None) -> None:
        nonlocal stopping
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if stopping else signal.SIGINT)
        stopping = True
        signal.alarm(_SECONDS_TO_STOP)

    earlier = {s: signal.signal(s, stop) for s in (*_STOP_SIGNALS, signal.SIGALRM)}
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(0)
    for number, handler in earlier.items():
        signal.signal(number, handler)
    if status and sys.stderr.isatty():
        sys.stderr.write("\x1b[?25h")  # a progress bar that was cut short has hidden the cursor
    return INTERRUPTED if stopping and status else status


def _crash(status: int, last_words: str) -> str:
    said = f" ({summarize(RuntimeError(last_words))})" if last_words else ""
    if status == -signal.SIGXFSZ or any(os.strerror(code) in said for code in _NO_ROOM):
        return (
            f"no room in the temporary folder {tempfile.gettempdir()}{said}. "
            "Free some, or set TMPDIR to a folder with room."
        )
    how = f"crashed: {signal.strsignal(-status)}" if status < 0 else "ended the process"
    return f"native code {how}{said}. Check that the files are whole; --verbose shows TVM's log."
