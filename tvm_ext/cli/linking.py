"""Exporting a library for TVM's runtime, and explaining the failures of its linker."""

from pathlib import Path

from tvm.relay.backend.executor_factory import ExecutorFactoryModule
from tvm.target import Target

from tvm_ext.support.compilers import find_compiler
from tvm_ext.support.errors import Error
from tvm_ext.support.microcontrollers import is_cortex_m

_OBJECTS = ", or write object files with -o model.tar and link them on the device"


def find_linker(target: Target, asked: str | None, output: Path) -> list[str]:
    """The command that links for the target; none for a .tar file, which holds objects."""
    if output.suffix.lower() == ".tar":
        return []
    if is_cortex_m(target):
        raise Error(
            "a Cortex-M loads no shared library. Add --standalone and name a .a file, which "
            "firmware links."
        )
    return find_compiler(target, asked, language="C++", otherwise=_OBJECTS)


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
