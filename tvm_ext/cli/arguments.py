"""The grammar of the command line."""

import argparse
import math
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from tvm_ext.support.text import printable

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_FOR_STANDALONE = ("--portable", "--name")
_MODEL = "an ONNX, TFLite or Relay text file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tvm-ext: {printable(message)}. See {self.prog} --help.\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="tvm-ext", description="Compile neural networks to libraries.")
    parser.add_argument("--version", action="version", version=f"tvm-ext {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *flags: str) -> argparse.ArgumentParser:
        # Without abbreviations, a new flag cannot break a script.
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for flag in (*flags, "--verbose"):
            sub.add_argument(flag, **_FLAGS[flag])
        return sub

    reading = ("--shape", "--signature", "--fix")
    building = ("--target", "--backend", "--records", "--memory-limit", "--report", "--dump")
    timing = ("--threads", "--seconds")

    sub = command("compile", "compile a model to a library", *reading, *building, "--input")
    sub.add_argument("model", type=_path, metavar="MODEL", help=_MODEL)
    sub.add_argument(
        "-o", "--output", type=_path, required=True, metavar="FILE", help=".so, .tar or .a"
    )
    for flag in ("--standalone", "--up-to", "--portable", "--name"):
        sub.add_argument(flag, **_FLAGS[flag])
    sub.add_argument("--cc", metavar="COMPILER", help="the compiler that links the library")
    sub.add_argument("--no-check", action="store_true", help="do not check the library's values")

    sub = command("run", "run a library on .npy or .npz inputs", "--threads")
    sub.add_argument("library", type=_path, metavar="LIBRARY")
    sub.add_argument("files", nargs="*", metavar="[NAME=]FILE", help="the inputs")
    sub.add_argument("--input", **_FLAGS["--input"])
    sub.add_argument("-o", "--output", type=_path, metavar="FILE", help=".npz, or .npy for one")

    sub = command("bench", "time a model or a library", *reading, *building, "--input", *timing)
    sub.add_argument("model", type=_path, metavar="FILE", help=f"{_MODEL}, or a library")
    sub.add_argument("--stock", action="store_true", help="also build and time it with stock TVM")

    sub = command("tune", "measure kernel choices into a records file", *reading, "--target")
    sub.add_argument("model", type=_path, metavar="MODEL", help=_MODEL)
    sub.add_argument("--records", type=_path, required=True, metavar="FILE", help="appended to")
    sub.add_argument("--seconds", type=_seconds, default=300, help="the budget (default: 300)")
    sub.add_argument("--rpc", metavar="HOST:PORT", help="measure on boards, by this RPC tracker")
    sub.add_argument("--key", help="the boards' key at the tracker")
    sub.add_argument("--threads", **_FLAGS["--threads"])

    command("demo", "compare stock TVM and tvm_ext on a built-in network", *building, *timing)
    options, rest = parser.parse_known_args(argv)
    # argparse takes no list of files that an option interrupts.
    if options.command == "run" and not any(word.startswith("-") for word in rest):
        options.input = [*options.files, *rest, *options.input]
    elif rest:
        commands.choices[options.command].error(f"unknown arguments: {' '.join(rest)}")
    if options.command == "compile" and not options.standalone:
        for flag in (flag for flag in _FOR_STANDALONE if vars(options)[flag[2:].replace("-", "_")]):
            commands.choices["compile"].error(f"{flag} needs --standalone")
    return options


def _version() -> str:
    try:
        return metadata.version("tvm_ext")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _threads(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,4}\s*", text) or not 1 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f'"{text}" is no number from 1 to 1024')
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f'"{text}" is no positive number, such as 60 or 0.5')
    return seconds


def _size_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d[\d_]{0,18}(?:\.\d+)?)\s*([kmg]i?)?b?", text.strip().lower())
    if not match or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f'"{text}" is no size, such as 262144, 256KiB or 1.5MB')
    return int(float(match[1].replace("_", "")) * _UNITS[match[2] or ""])


def _repeatable(metavar: str, text: str) -> dict:
    return {"action": "append", "default": [], "metavar": metavar, "help": f"{text}; repeatable"}


_FLAGS: dict[str, dict] = {
    "--target": {"help": 'such as "llvm -mcpu=haswell" (default: the CPU of this machine)'},
    "--shape": _repeatable("NAME=1,3,224,224", "fix the free dimensions of an input"),
    "--signature": {"metavar": "NAME", "help": "of a TFLite file (default: serving_default)"},
    "--fix": _repeatable("NAME=VALUE", "make an input a constant: a number, a list or a .npy file"),
    "--backend": _repeatable("NAME", "offload to dnnl or ethos-u, the first named first"),
    "--input": _repeatable("[NAME=]FILE", "input values, from a .npy or .npz file"),
    "--records": {"type": _path, "metavar": "FILE", "help": "use what tvm-ext tune measured"},
    "--memory-limit": {
        "type": _size_bytes,
        "metavar": "SIZE",
        "help": "fail if intermediate tensors need more, such as 256KiB",
    },
    "--report": {"type": _path, "metavar": "FILE", "help": "explain the build, as .html or .json"},
    "--dump": {
        "type": _path,
        "metavar": "DIR",
        "help": "write the Relay after each stage, and each kernel's TIR and assembly",
    },
    "--standalone": {
        "action": "store_true",
        "help": "write a .so or .a that needs only libc, and its C header",
    },
    "--up-to": _repeatable("DIMENSION=512", "leave a dimension free, with --standalone"),
    "--portable": {
        "action": "store_true",
        "help": "hold code for all CPUs of the architecture, and choose when it runs",
    },
    "--name": {"help": "what a standalone library's C names start with (default: the file's)"},
    "--threads": {
        "type": _threads,
        "metavar": "N",
        "help": "default: all the cores for a standalone library, and half for TVM's runtime",
    },
    "--seconds": {"type": _seconds, "default": 2, "help": "how long to time (default: 2)"},
    "--verbose": {"action": "store_true", "help": "show TVM's log, and tracebacks"},
}
