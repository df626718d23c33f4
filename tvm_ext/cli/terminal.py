"""Results go to standard output; progress and errors to standard error."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from tvm_ext.support.text import printable

Advance = Callable[[float | None, str], None]  # the fraction done, if known, and what goes on
interrupted = threading.Event()


def complain(message: str) -> None:
    print(f"tvm-ext: {printable(message)}", file=sys.stderr, flush=True)


class Terminal:
    def __init__(self) -> None:
        self._results = Console(markup=False, emoji=False, highlight=False)
        self._progress = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self.shows_progress = self._progress.is_terminal
        if not self._results.is_terminal:
            self._results.width = 160

    def say(self, line: str) -> None:
        self._results.print(printable(line), soft_wrap=True)

    def show(self, table: RenderableType) -> None:
        self._results.print(table)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Advance]:
        """A bar that goes when the step ends; where there is no terminal, nothing."""
        columns = (
            SpinnerColumn(),
            TextColumn(printable(title).replace("{", "{{").replace("}", "}}"), markup=False),
            BarColumn(bar_width=20),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        bar = Progress(*columns, console=self._progress, transient=True, refresh_per_second=4)
        task = bar.add_task("", total=None)

        def advance(fraction: float | None, text: str) -> None:
            total = None if fraction is None else 1
            bar.update(task, total=total, completed=fraction, description=printable(text))

        with bar if self.shows_progress else contextlib.nullcontext():
            yield advance
        if interrupted.is_set():  # TVM drops a KeyboardInterrupt that arises in a callback
            raise KeyboardInterrupt
