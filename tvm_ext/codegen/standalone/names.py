"""The C names of a library, which let several link into one program."""

import re
from dataclasses import dataclass

from tvm_ext.support.errors import Error

# With "_create" or "_destroy" these are functions of libc's; the last would clash with our types.
_TAKEN = {"cnd", "epoll", "memfd", "mtx", "pthread", "sem", "thrd", "timer", "tss", "tvm_ext"}


@dataclass(frozen=True)
class Names:
    model: str

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not re.fullmatch(r"[A-Za-z]\w*", self.model, re.A):
            raise Error(
                f'the name "{self.model}" starts the names of C functions. '
                'Use letters, digits and "_", with a letter first.'
            )
        if self.model in _TAKEN:
            raise Error(f'C has names that start with "{self.model}_" already. Choose another.')

    @staticmethod
    def like(stem: str) -> "Names":
        """After a file: "libmobile-net" gives "mobile_net"."""
        name = re.sub(r"\W", "_", stem, flags=re.ASCII)
        name = name if name.startswith("library") else name.removeprefix("lib") or name
        return Names(name if name[:1].isalpha() and name not in _TAKEN else f"model_{name}")

    def macro(self, what: str) -> str:
        return f"{self.model}_{what}".upper()

    def private(self, what: str) -> str:
        """Of a symbol that the library's objects share."""
        return f"tvm_ext_{len(self.model)}{self.model}_{what}"
