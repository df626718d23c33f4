"""A process that runs jobs, so that a crash or a hang costs one job. It talks over two pipes.

A job is a generator. It yields results, and before each risky part a `Step`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any

from tvm_ext.support.errors import Error, summarize

_START_SECONDS = 120.0
_SERVE = "import sys; from tvm_ext.tuning.worker import serve; serve(*map(int, sys.argv[1:]))"


@dataclass(frozen=True)
class Step:
    seconds: float  # silence beyond this is a hang
    suspects: tuple[Any, ...] = ()  # who is to blame if the job ends here


@dataclass(frozen=True)
class End:
    failure: str | None = None
    suspects: tuple[Any, ...] = ()


class Worker:
    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.suspects: tuple[Any, ...] = ()
        self.overdue_at = 0.0
        self._start()  # importing TVM takes seconds, which an early start hides

    def submit(self, job: Callable[..., Iterator[Any]], *arguments: Any) -> None:
        self._start()
        self._expect(Step(_START_SECONDS))
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            self.jobs.send((job, arguments))

    def receive(self) -> Any:
        """The next result, `Step` or `End`; waits until it is overdue. Raises the job's `Error`."""
        if not self.replies.poll(max(self.overdue_at - time.monotonic(), 0)):
            self.close()
            return End("it hung", self.suspects)
        try:
            message = self.replies.recv()
        except (EOFError, OSError):
            status = self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return End(f"it crashed ({cause})", self.suspects)
        if isinstance(message, Error):
            raise message
        if isinstance(message, Step):
            self._expect(message)
        elif isinstance(message, End):
            return End(message.failure, self.suspects)
        return message

    def result(self, job: Callable[..., Iterator[Any]], *arguments: Any) -> tuple[Any, str | None]:
        """Run a job to its end: its last result, and why it failed if it did."""
        self.submit(job, *arguments)
        result = None
        while not isinstance(message := self.receive(), End):
            result = result if isinstance(message, Step) else message
        return result, message.failure

    def close(self) -> int:
        """End the process, and return its status. The next job starts a new one."""
        process, self.process = self.process, None
        if process is None:
            return 0
        process.kill()
        self.jobs.close()
        self.replies.close()
        return process.wait()

    def _expect(self, step: Step) -> None:
        self.suspects, self.overdue_at = step.suspects, time.monotonic() + step.seconds

    def _start(self) -> None:
        if self.process is not None:
            return
        their_jobs, self.jobs = connection.Pipe(duplex=False)
        self.replies, their_replies = connection.Pipe(duplex=False)
        with their_jobs, their_replies:
            ends = (their_jobs.fileno(), their_replies.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, *map(str, (*ends, os.getpid()))],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                # -c puts the working folder first on the path; let it be one that is there anyway.
                cwd=os.path.dirname(os.__file__),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=ends,
                start_new_session=True,  # or Ctrl-C would look like a candidate's crash
            )


def ready(workers: Sequence[Worker], until: float) -> list[Worker]:
    """The workers whose `receive` will not wait; none if the time `until` comes first."""
    limit = min(until, *(worker.overdue_at for worker in workers))
    spoke = connection.wait([w.replies for w in workers], max(limit - time.monotonic(), 0))
    return [w for w in workers if w.replies in spoke or w.overdue_at <= time.monotonic()]


def serve(jobs_pipe: int, replies_pipe: int, parent: int) -> None:
    jobs = connection.Connection(jobs_pipe, writable=False)
    replies = connection.Connection(replies_pipe, readable=False)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while True:
        job, arguments = jobs.recv()
        try:
            for message in job(*arguments):
                replies.send(message)
            replies.send(End())
        except Error as error:
            replies.send(error)
        except Exception as error:
            replies.send(End(summarize(error)))


def _die_with(parent: int) -> None:
    """A candidate that hangs would outlive a killed run."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
