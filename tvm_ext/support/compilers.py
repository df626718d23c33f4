"""Finding the C or C++ compiler for a target."""

import os
import re
import shlex
import shutil
import sys

from tvm.contrib import cc
from tvm.target import Target

from tvm_ext.support.errors import Error, explained
from tvm_ext.support.microcontrollers import is_cortex_m
from tvm_ext.support.platforms import is_foreign, platform_of
from tvm_ext.support.target import triple


def find_compiler(
    target: Target, asked: str | None, *, language: str, otherwise: str = ""
) -> list[str]:
    """The words of its command. `language` is "C" or "C++", and `otherwise` a further remedy."""
    if asked:
        with explained(f"cannot read --cc {asked}", "Check its quotes."):
            words = [os.fspath(asked)] if shutil.which(asked) else shlex.split(asked)
        if not words or not (found := shutil.which(words[0])):
            raise Error(
                f'--cc: there is no program "{asked}". Give the path of a {language} compiler.'
            )
        return [os.path.abspath(found), *words[1:]]
    machine, drivers = triple(target.host or target), ("g++", "gcc")[language == "C" :]
    is_other_libc = "musl" in machine and "musl" not in triple(Target("llvm"))
    if not is_foreign(machine) and not is_other_libc:
        if (own := cc.get_cc()) and shutil.which(own):
            return [own]
        install = f"apt install {drivers[0]}"
        install = "xcode-select --install" if sys.platform == "darwin" else install
        raise Error(f"linking needs a {language} compiler. Install one ({install}){otherwise}.")
    architecture, system = platform_of(machine)
    debian = f"{re.sub(r'^armv.*', 'arm', architecture)}-linux-{machine.split('-')[-1]}"
    debian = debian.replace("linux-linux", "linux-gnu")
    is_bare = is_cortex_m(target.host or target)
    debian = "arm-none-eabi" if is_bare else debian
    for prefix in (machine, machine.replace("-unknown-", "-"), debian):
        for driver in drivers:
            if found := shutil.which(f"{prefix}-{driver}"):
                return [found]
    if "musl" in machine:
        package = " (on Debian, musl-dev for that architecture, as in apt install musl-dev:arm64)"
    elif is_bare:
        package = " (apt install gcc-arm-none-eabi libnewlib-arm-none-eabi)"
    else:
        package = f" (apt install {drivers[0]}-{debian.replace('_', '-')})" * (system == "linux")
    raise Error(
        f"linking for {machine} needs a cross compiler. Install one{package}, or "
        f"name yours with --cc{otherwise}."
    )
