"""Exporting a library: finding the compiler that links it, and explaining its failures."""

import re
import shlex
import shutil
import sys
from pathlib import Path

from tvm.contrib import cc
from tvm.relay.backend.executor_factory import ExecutorFactoryModule
from tvm.target import Target

from tvm_ext.cli.machine import is_foreign, platform_of
from tvm_ext.support.errors import Error, explained
from tvm_ext.support.target import triple

_OBJECTS = "or write object files with -o model.tar and link them on the device"


def find_linker(target: Target, asked: str | None, output: Path) -> list[str]:
    """The command that links for the target; none for a .tar file, which holds objects."""
    if output.suffix.lower() == ".tar":
        return []
    if asked:
        with explained(f"cannot read --cc {asked}", "Check its quotes."):
            words = [asked] if shutil.which(asked) else shlex.split(asked)
        if not words or not shutil.which(words[0]):
            raise Error(f'--cc: there is no program "{asked}". Give the path of a C++ compiler.')
        return words
    machine = triple(target.host or target)
    if not is_foreign(machine):
        if (own := cc.get_cc()) and shutil.which(own):
            return [own]
        install = "xcode-select --install" if sys.platform == "darwin" else "apt install g++"
        raise Error(f"linking needs a C++ compiler. Install one ({install}), {_OBJECTS}.")
    architecture, system = platform_of(machine)
    debian = f"{re.sub(r'^armv.*', 'arm', architecture)}-linux-{machine.split('-')[-1]}"
    debian = debian.replace("linux-linux", "linux-gnu")
    for prefix in (machine, debian):
        for compiler in ("g++", "gcc"):
            if found := shutil.which(f"{prefix}-{compiler}"):
                return [found]
    package = f" (apt install g++-{debian.replace('_', '-')})" if system == "linux" else ""
    raise Error(
        f"linking for {machine} needs a cross compiler. Install one{package}, "
        f"name yours with --cc, {_OBJECTS}."
    )


def export(library: ExecutorFactoryModule, linker: list[str], folder: Path) -> Path:
    """Write the library into a scratch folder, under a name by which TVM tells its format."""
    path = folder / ("library.so" if linker else "library.tar")
    options = {"cc": linker[0], "options": linker[1:]} if linker else {}
    try:
        library.export_library(str(path), **options)
    except (RuntimeError, OSError) as error:
        lines = [line.strip() for line in str(error).split("Command line:")[0].splitlines()]
        said = " ".join([line for line in lines if line and line != "Compilation error:"][:2])
        raise Error(
            f"cannot export the library: {said[:300]}. Check that the temporary folder (TMPDIR) "
            "has room, and that --cc suits the target."
        ) from error
    return path
