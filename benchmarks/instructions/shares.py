"""Where the instructions of one inference go."""

import bisect
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.instructions.pricing import disassemble
from benchmarks.instructions.tracing import INSTRUCTION_BYTES, Block

_ROWS = 16
_PRODUCT = re.compile(r"(fmla|sdot|smlal2?|smmla) ")
_SPILL = re.compile(r"stu?[rp] q\d.*\[sp")


def describe(blocks: Sequence[Block], maps: str, listed: int) -> str:
    """The shares of mnemonics and functions, and the code of the `listed` most executed blocks."""
    listings, name_at = disassemble(blocks), _namer(maps)
    total = sum(block.executed for block in blocks)
    mnemonics: Counter[str] = Counter()
    functions: Counter[str] = Counter()
    spills: Counter[str] = Counter()
    for block, listing in zip(blocks, listings, strict=True):
        functions[name_at(block.address)] += block.executed
        spills[name_at(block.address)] += block.runs * _spills(listing)
        for instruction in listing:
            mnemonics[instruction.split()[0] + " [sp]" * ("[sp" in instruction)] += block.runs
    lines = [
        ", ".join(f"{name} {count / total:.1%}" for name, count in shares.most_common(_ROWS))
        for shares in (mnemonics, functions)
    ]
    worst = ", ".join(f"{name} {count:,}" for name, count in (+spills).most_common(_ROWS))
    lines.append(f"Vector stores to the stack in multiply-add loops: {worst or 'none'}")
    for block, listing in zip(blocks[:listed], listings, strict=False):
        share = f"{len(listing)} instructions, {block.runs:,} times, {block.executed / total:.1%}"
        lines += [f"{name_at(block.address)}: {share}", *(f"    {line}" for line in listing)]
    return "\n".join(lines)


def _spills(listing: Sequence[str]) -> int:
    """Of a block that multiplies and then jumps to its own start."""
    is_loop = listing[-1].endswith(f"#-{(len(listing) - 1) * INSTRUCTION_BYTES}")
    multiplies = any(map(_PRODUCT.match, listing))
    return sum(bool(_SPILL.match(line)) for line in listing) if is_loop and multiplies else 0


def _namer(maps: str) -> Callable[[int], str]:
    """The function at an address, or else its file, from the text of /proc/self/maps."""
    bases: dict[Path, int] = {}
    for fields in map(str.split, maps.splitlines()):
        if fields[5:] and Path(fields[5]).is_file():
            bases.setdefault(Path(fields[5]), int(fields[0].partition("-")[0], 16))
    starts = [(0, "unknown"), *((base, path.name) for path, base in bases.items())]
    for path, base in bases.items():
        symbols = subprocess.run(["aarch64-linux-gnu-nm", path], capture_output=True, text=True)
        for fields in map(str.split, symbols.stdout.splitlines()):
            if fields[1:2] in (["t"], ["T"]) and not fields[2].startswith("$"):
                starts.append((base + int(fields[0], 16), fields[2][:80]))
    starts.sort()
    return lambda address: starts[bisect.bisect(starts, address, key=lambda s: s[0]) - 1][1]
