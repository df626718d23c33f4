"""The flash, RAM and stack of a library for a microcontroller, read from its objects."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_ext.codegen.standalone.toolchain import run_llvm
from tvm_ext.ir.mutator import post_order

_WRITE, _ALLOCATE, _NO_BITS = 1, 2, 8  # ELF's flags and type of sections


@dataclass(frozen=True)
class Footprint:
    """Of the library alone: without libc, the NPU's driver, and the caller's buffers."""

    flash_bytes: int
    ram_bytes: int
    stack_bytes: int  # the deepest chain of calls


def measure(objects: Sequence[Path]) -> Footprint:
    """The objects have a section for each function and variable, and a note of each frame."""
    options = "--elf-output-style=JSON", "--sections", "--symbols", "--relocations"
    files = json.loads(run_llvm("readobj", *options, *objects))
    sections = [entry["Section"] for file in files for entry in file["Sections"]]
    loaded = [section for section in sections if section["Flags"]["Value"] & _ALLOCATE]
    return Footprint(
        sum(section["Size"] for section in loaded if section["Type"]["Value"] != _NO_BITS),
        sum(section["Size"] for section in loaded if section["Flags"]["Value"] & _WRITE),
        _deepest(objects, files),
    )


def _deepest(objects: Sequence[Path], files: Sequence[Any]) -> int:
    """A section may call whatever it refers to, so a table of functions leads to all of them."""
    Section = tuple[int, int]  # the numbers of an object, and of a section in it
    symbols = [[entry["Symbol"] for entry in file["Symbols"]] for file in files]
    exported = {
        symbol["Name"]["Name"]: (number, symbol["Section"]["Value"])
        for number, table in enumerate(symbols)
        for symbol in table
        if symbol["Binding"]["Value"] and symbol["Section"]["Value"]
    }
    frames: dict[Section | None, int] = defaultdict(int)
    callees: dict[Section | None, list[Section | None]] = defaultdict(list)
    for number, (path, file, table) in enumerate(zip(objects, files, symbols, strict=True)):
        sizes = dict(_frames(path))
        for symbol in table:
            if symbol["Type"]["Name"] == "Function" and (home := symbol["Section"]["Value"]):
                # GCC names a clone f.part.0 in the object, and f.part in its notes.
                name = symbol["Name"]["Name"]
                size = sizes.get(name, sizes.get(re.sub(r"\.\d+", "", name), 0))
                frames[number, home] = max(frames[number, home], size)
        for group in file["Relocations"]:
            source = number, file["Sections"][group["SectionIndex"]]["Section"]["Info"]
            for entry in group["Relocs"]:
                symbol = table[entry["Relocation"]["Symbol"]["Value"]]
                home = symbol["Section"]["Value"]
                target = (number, home) if home else exported.get(symbol["Name"]["Name"])
                callees[source] += [target] * (target not in (None, source))
    callees[None] = list(exported.values())
    depths: dict[Section | None, int] = {}
    for section, below in post_order(None, callees.__getitem__):
        depths[section] = frames[section] + max((depths.get(x, 0) for x in below), default=0)
    return depths[None]


def _frames(path: Path) -> Iterator[tuple[str, int]]:
    """A C compiler writes them beside the object, and llc into it."""
    if (notes := path.with_suffix(".su")).exists():
        for line in notes.read_text(errors="replace").splitlines():
            place, size, _ = line.split("\t")
            yield place.rpartition(":")[2], int(size)
    else:
        (file,) = json.loads(run_llvm("readobj", "--elf-output-style=JSON", "--stack-sizes", path))
        for entry in file["StackSizes"]:
            yield from ((name, entry["Entry"]["Size"]) for name in entry["Entry"]["Functions"])
