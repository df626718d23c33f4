"""Writing LLVM IR that calls C functions.

TVM can run such a module in process and export it like its own, with no C compiler. Every
argument is a 64-bit word or a float, which is how 64-bit Linux passes pointers and integers alike.
"""

import contextlib
import itertools
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tvm


@dataclass(frozen=True)
class Cell:
    """A global word that starts as 0. As an operand, it stands for what it holds."""

    name: str

    @property
    def address(self) -> str:
        return address_of(self.name)


Word = int | str | Cell  # a literal, an LLVM value, or the content of a cell

_ESCAPES = np.array([list(b"\\%02X" % byte) for byte in range(256)], np.uint8).view("S3").ravel()
_CHUNK_BYTES = 1 << 22


def address_of(symbol: str) -> str:
    return f"ptrtoint (ptr {symbol} to i64)"


class Routine:
    """A function that returns 0, or -1 after `fail_if`."""

    def __init__(self, module: "Module", signature: str) -> None:
        self.module = module
        self._lines = [f"define {signature} noinline optnone {{"]
        self._numbers = itertools.count()
        module.routines.append(self)

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def compute(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        return name

    def word(self, operand: Word) -> str:
        return (
            self.compute(f"load i64, ptr {operand.name}")
            if isinstance(operand, Cell)
            else str(operand)
        )

    def combine(self, operation: str, a: Word, b: Word) -> str:
        """A binary instruction, as in "add" or "icmp eq"."""
        return self.compute(f"{operation} i64 {self.word(a)}, {self.word(b)}")

    def select(self, condition: str, a: Word, b: Word) -> str:
        return self.compute(f"select i1 {condition}, i64 {self.word(a)}, i64 {self.word(b)}")

    def load(self, address: Word, offset_bytes: int = 0) -> str:
        return self.compute(f"load i64, ptr {self._pointer(address, offset_bytes)}")

    def store(self, value: Word, address: Word, offset_bytes: int = 0) -> None:
        self.emit(f"store i64 {self.word(value)}, ptr {self._pointer(address, offset_bytes)}")

    def keep(self, value: Word) -> Cell:
        cell = self.module.cell()
        self.store(value, cell.address)
        return cell

    def stack(self, words: int) -> str:
        return self.compute(f"ptrtoint ptr {self.compute(f'alloca i64, i64 {words}')} to i64")

    def call(self, function: Word, *arguments: Word | float, returns_int: bool = False) -> str:
        """Call the C function at an address. The result is a word, widened from a C int if so."""
        listed = ", ".join(
            f"float {_float(a)}" if isinstance(a, float) else f"i64 {self.word(a)}"
            for a in arguments
        )
        callee = self._pointer(function, 0)
        if not returns_int:
            return self.compute(f"call i64 {callee}({listed})")
        return self.compute(f"sext i32 {self.compute(f'call i32 {callee}({listed})')} to i64")

    def libc(self, name: str, *arguments: Word) -> str:
        self.module.declarations[f"declare void @{name}()"] = None
        return self.call(address_of(f"@{name}"), *arguments)

    def tvm(self, name: str, *arguments: Word) -> str:
        """Call the TVM runtime, through the pointer that it fills in when it loads a library."""
        self.module.declarations[f"@__{name} = linkonce global ptr null"] = None
        return self.call(Cell(f"@__{name}"), *arguments)

    @contextlib.contextmanager
    def when(self, operation: str, a: Word, b: Word = 0) -> Iterator[None]:
        """A block that runs if the comparison holds, as in `when("eq", pointer)`."""
        condition, label = self.combine(f"icmp {operation}", a, b), f"b{next(self._numbers)}"
        self.emit(f"br i1 {condition}, label %{label}, label %{label}.end\n{label}:")
        yield
        self.emit(f"br label %{label}.end\n{label}.end:")

    def fail_if(self, operation: str, a: Word, b: Word = 0, *, message: str | None = None) -> None:
        """Without a message, the error that a callee set stands."""
        with self.when(operation, a, b):
            if message is not None:
                self.tvm("TVMAPISetLastError", self.module.text(message))
            self.emit(f"ret i32 -1\nb{next(self._numbers)}:")

    def source(self) -> str:
        return "\n".join([*self._lines, "ret i32 0", "}"])

    def _pointer(self, address: Word, offset_bytes: int) -> str:
        moved = self.combine("add", address, offset_bytes) if offset_bytes else self.word(address)
        return self.compute(f"inttoptr i64 {moved} to ptr")


class Module:
    def __init__(self) -> None:
        self.routines: list[Routine] = []
        self.declarations: dict[str, None] = {}
        self._data: dict[bytes, str] = {}

    def cell(self, words: int = 1) -> Cell:
        cell = Cell(f"@cell{len(self.declarations)}")
        self.declarations[f"{cell.name} = internal global [{words} x i64] zeroinitializer"] = None
        return cell

    def data(self, content: bytes) -> str:
        """The address of read-only bytes. Equal ones are stored once."""
        return address_of(self._data.setdefault(content, f"@data{len(self._data)}"))

    def text(self, string: str) -> str:
        return self.data(string.encode(errors="surrogateescape") + b"\0")

    def words(self, values: Sequence[int]) -> str:
        return self.data(struct.pack(f"<{len(values)}q", *values))

    def load(self, triple: str) -> tvm.runtime.Module:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "region.ll")
            with path.open("wb") as file:
                parts = [_header(triple), *self.declarations, *(r.source() for r in self.routines)]
                file.write("\n".join([*parts, ""]).encode())
                # As strings, weights load in seconds; TIR makes an LLVM object of each element.
                for content, name in self._data.items():
                    file.write(f'{name} = internal constant [{len(content)} x i8] c"'.encode())
                    for start in range(0, len(content), _CHUNK_BYTES):
                        chunk = np.frombuffer(content[start : start + _CHUNK_BYTES], np.uint8)
                        file.write(_ESCAPES[chunk].tobytes())
                    file.write(b'", align 64\n' if len(content) > 128 else b'", align 8\n')
            return tvm.runtime.load_module(str(path))


def _float(value: float) -> str:
    with np.errstate(over="ignore"):
        return "0x" + struct.pack(">d", float(np.float32(value))).hex().upper()


def _header(triple: str) -> str:
    """The data layout and triple that TVM itself would write for this CPU."""
    empty = tvm.tir.PrimFunc([], tvm.tir.Evaluate(0))
    plain = f"llvm -mtriple={triple}"
    probe = tvm.IRModule({"probe": empty.with_attr("global_symbol", "probe")})
    source = tvm.target.codegen.build_module(probe, plain).get_source("ll")
    flags = ["!llvm.module.flags = !{!0}", f'!0 = !{{i32 2, !"tvm_target", !"{plain}"}}']
    return "\n".join([*re.findall(r"^target .*", source, re.MULTILINE), *flags])
