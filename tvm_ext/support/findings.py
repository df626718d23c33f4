"""How a stage tells a report what it decided and why, without knowing the report."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Listener = Callable[[str, Any], None]
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def publish(topic: str, finding: Any) -> None:
    """Hand JSON-ready data to whoever listens. A later finding on a topic is the newer one."""
    for listener in _listeners.get():
        listener(topic, finding)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
