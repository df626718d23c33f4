"""What the partitioner needs from each of our back ends."""

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from tvm import relay

from tvm_ext.base.graph import Node


class Unsupported(Exception):
    """A back end declines an operator. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass(frozen=True)
class Match:
    """Calls that a back end runs as one layer. Only the last one's result is used elsewhere."""

    kind: str
    nodes: tuple[Node, ...]


class Backend(abc.ABC):
    compiler: str  # its code generator is registered as relay.ext.<compiler>
    minor_kinds: frozenset[str] = frozenset()  # layers that are not worth a region of their own
    options: Mapping[str, str] = MappingProxyType({})  # attributes for each composite function

    @abc.abstractmethod
    def match(self, node: Node, taken: Collection[Node]) -> Match:
        """The layer that starts at this operator and avoids `taken`, or raise `Unsupported`."""

    def review(self, region: Callable[[], relay.Function]) -> dict[int, str]:
        """Which of a finished region's calls, by position, must go back to the host, and why."""
        return {}
