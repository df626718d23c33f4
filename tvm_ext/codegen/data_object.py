"""An ELF object file that holds one array of bytes, written without a copy of them in memory."""

import struct
from collections.abc import Sequence
from pathlib import Path

from tvm_ext.support.elf import MAGIC

Piece = bytes | memoryview
_LITTLE_ENDIAN, _X86_64 = 1, 62
_BYTES, _SYMBOLS, _STRINGS = 1, 2, 3  # types of sections
_LOADED, _LARGE = 0x2, 0x1000_0000  # their flags
_GLOBAL_OBJECT = 0x11
_NEAR_BYTES = 1 << 30  # more would put x86-64 code out of reach of its own data


def can_imitate(model: bytes) -> bool:
    return model.startswith(MAGIC) and model[5] == _LITTLE_ENDIAN


def write_data_object(path: Path, model: bytes, symbol: str, pieces: Sequence[Piece]) -> None:
    """`model` is another object file for the target, which lends its machine and its ABI."""
    is_64_bit, size = model[4] == 2, sum(map(len, pieces))
    word = "Q" if is_64_bit else "I"
    header, section = struct.Struct(f"<16sHHI3{word}I6H"), struct.Struct(f"<II4{word}II2{word}")
    identity, kind, machine, version, _, _, _, abi, *_ = header.unpack_from(model)
    is_large = machine == _X86_64 and size > _NEAR_BYTES
    data_name, flags = (".lrodata", _LOADED | _LARGE) if is_large else (".rodata", _LOADED)

    names = "\0".join(["", symbol, data_name, ".symtab", ".strtab", ".note.GNU-stack", ""]).encode()
    if is_64_bit:
        entry = struct.pack("<IBBHQQ", 1, _GLOBAL_OBJECT, 0, 1, 0, size)
    else:
        entry = struct.pack("<IIIBBH", 1, 0, size, _GLOBAL_OBJECT, 0, 1)
    symbols = bytes(len(entry)) + entry

    def row(name: str, *fields: int) -> bytes:
        kind, flags, *others = fields
        return section.pack(names.rindex(f"\0{name}\0".encode()) + 1, kind, flags, 0, *others)

    symbols_at = header.size + 5 * section.size
    names_at = symbols_at + len(symbols)
    data_at = names_at + len(names)
    table = [  # type, flags, offset, size, link, info, alignment, size of an entry
        bytes(section.size),
        row(data_name, _BYTES, flags, data_at, size, 0, 0, 1, 0),
        row(".symtab", _SYMBOLS, 0, symbols_at, len(symbols), 3, 1, 4 << is_64_bit, len(entry)),
        row(".strtab", _STRINGS, 0, names_at, len(names), 0, 0, 1, 0),
        row(".note.GNU-stack", _BYTES, 0, data_at, 0, 0, 0, 1, 0),  # the stack is not executable
    ]
    sizes = (header.size, 0, 0, section.size, len(table))
    head = header.pack(identity, kind, machine, version, 0, 0, header.size, abi, *sizes, 3)
    with path.open("wb") as file:
        file.writelines([head, *table, symbols, names, *pieces])
