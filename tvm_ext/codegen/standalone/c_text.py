"""Spelling values in C."""

import string
from collections.abc import Iterable
from importlib import resources

_PLAIN = frozenset(string.ascii_letters + string.digits + " !#%&'()+,-./:;<=>[]^_{|}~")


def quoted(text: str) -> str:
    """A string literal. It has no trigraph and no star, so it is harmless in a comment too."""
    raw = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if chr(b) in _PLAIN else f"\\{b:03o}" for b in raw) + '"'


def braced(values: Iterable[object]) -> str:
    """An initializer. C has no empty one."""
    return "{" + (", ".join(map(str, values)) or "0") + "}"


def packaged(name: str) -> str:
    """The text of a file in c/."""
    return (resources.files(__package__) / "c" / name).read_text(encoding="utf-8")
