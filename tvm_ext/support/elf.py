"""Checking a library before the system loads it. This file must import without TVM.

The loader crashes on a cut file, and calls a foreign one missing.
"""

import os
import struct

from tvm_ext.support.errors import Error

MAGIC = b"\x7fELF"
HEAD_BYTES = 64
_MACHINES = {3: "i386", 40: "arm", 62: "x86_64", 183: "aarch64", 243: "riscv64"}


def require_own_machine(head: bytes) -> None:
    if head.startswith(MAGIC) and len(head) >= 20:
        machine, own = _MACHINES.get(int.from_bytes(head[18:20], "little")), os.uname().machine
        if machine and not own.replace("arm64", "aarch64").startswith(machine):
            raise Error(
                f"cannot run here: it is for {machine}, and this machine is {own}. "
                "Run it there, or compile without --target."
            )


def require_whole(head: bytes, size_bytes: int) -> None:
    """Linkers put the table of sections last."""
    if len(head) >= HEAD_BYTES:
        is_32_bit = head[4] == 1
        fields = ("<I10xHH", head, 32) if is_32_bit else ("<Q10xHH", head, 40)
        table_offset, entry_bytes, entries = struct.unpack_from(*fields)
        if size_bytes >= table_offset + entry_bytes * entries:
            return
    raise Error("the library is cut short. Copy or compile it again.")
