"""All the weights of a library as one file of bytes, which the assembler includes."""

import ctypes
import zlib
from pathlib import Path

import numpy as np
import tvm

from tvm_ext.memory.program import ALIGNMENT, aligned


class Weights:
    """Equal contents are stored once, whichever program they belong to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets_by_checksum: dict[tuple[int, int], list[int]] = {}
        self.size_bytes = 0
        path.touch()

    def add(self, array: tvm.nd.NDArray, size_bytes: int) -> int:
        """The offset of the array's bytes."""
        if not size_bytes:
            return 0
        tensor = array.handle.contents
        memory = (ctypes.c_uint8 * size_bytes).from_address(tensor.data + tensor.byte_offset)
        raw = np.ctypeslib.as_array(memory)
        similar = self._offsets_by_checksum.setdefault((size_bytes, zlib.crc32(raw.data)), [])
        for offset in similar:
            if np.array_equal(raw, np.memmap(self._path, np.uint8, "r", offset, size_bytes)):
                return offset
        similar.append(self.size_bytes)
        with self._path.open("ab") as file:
            file.write(raw.data)
            file.write(bytes(aligned(size_bytes) - size_bytes))
        self.size_bytes += aligned(size_bytes)
        return similar[-1]

    def assembly(self, symbol: str, section: str) -> str:
        """To be assembled in the file's folder."""
        return f"""\
    .section {section},"a",%progbits
    .balign {ALIGNMENT}
    .globl {symbol}
    .hidden {symbol}
{symbol}:
    .incbin "{self._path.name}"
    .byte 0
    .section .note.GNU-stack,"",%progbits
"""
