"""Where code is timed: in the worker itself, or on a board that TVM's RPC tracker lends."""

import itertools
import re
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tvm
from tvm import rpc

from tvm_ext.support.errors import Error, explained
from tvm_ext.tuning.worker import Step

QUEUE_SECONDS = 120.0  # others may be using the boards
_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class Farm:
    host: str
    port: int
    key: str

    @staticmethod
    def parse(address: str | None, key: str | None) -> "Farm | None":
        if address is None and key is None:
            return None
        if address is None or not key:
            raise Error(
                'tuning on boards needs both the tracker and their key, as in rpc="HOST:9190", '
                'key="pi5". Give both, or neither to tune on this machine.'
            )
        match = re.fullmatch(r"\[?([^\s/\[\]]+?)\]?:([0-9]{1,5})", str(address).strip())
        if not match or not 0 < int(match[2]) < 2**16:
            raise Error(f'"{address}" is no address of a tracker. Give it as HOST:PORT.')
        return Farm(match[1], int(match[2]), key)

    def __str__(self) -> str:
        return f"the RPC tracker at {self.host}:{self.port}"

    def connect(self) -> tuple[rpc.TrackerSession, int]:
        """The tracker, and how many boards it has under the key."""
        with explained(f"cannot reach {self}", "Check the address, and that the tracker runs."):
            # TVM would try a closed port again and again for a minute.
            socket.create_connection((self.host, self.port), _CONNECT_SECONDS).close()
            tracker = rpc.connect_tracker(self.host, self.port)
            servers = tracker.summary()["server_info"]
        keys = [server["key"].removeprefix("server:") for server in servers]
        if self.key not in keys:
            raise Error(
                f'{self} has no board with the key "{self.key}" (its keys: '
                f"{', '.join(sorted(set(keys))) or 'none'}). Start an RPC server with that key."
            )
        return tracker, keys.count(self.key)


class Device:
    """Holds a board for as long as it, or anything loaded through it, is alive."""

    def __init__(self, farm: Farm | None, seconds: float) -> None:
        """A board ends the session after `seconds`, which frees it from a candidate that hangs."""
        self.board = farm and farm.connect()[0].request(farm.key, session_timeout=seconds)
        self.cpu = self.board.cpu() if self.board else tvm.cpu()
        self._numbers = itertools.count()

    @property
    def threads(self) -> int:
        lookup = self.board.get_function if self.board else tvm.get_global_func
        return int(lookup("runtime.NumThreads")())

    def load(self, module: tvm.runtime.Module) -> tvm.runtime.Module:
        if not self.board:
            return module
        with tempfile.TemporaryDirectory(prefix="tvm_ext-") as folder:
            path = Path(folder, f"candidates{next(self._numbers)}.tar")
            module.export_library(str(path))
            return self.load_archive(path)

    def load_archive(self, path: Path) -> tvm.runtime.Module:
        """Object files are linked where they run, so no cross compiler is needed."""
        if not self.board:
            return tvm.runtime.load_module(str(path))
        self.board.upload(str(path))
        return self.board.load_module(path.name)


def survey(farm: Farm | None) -> Iterator[Step | tuple[int, int]]:
    """A job: how many devices there are, and how many threads TVM uses on one."""
    yield Step(3 * _CONNECT_SECONDS)
    boards = farm.connect()[1] if farm else 1
    yield Step(QUEUE_SECONDS)
    yield boards, Device(farm, QUEUE_SECONDS).threads
