"""The NPU and the memories around it, from a back end's name and Vela's own flags after it."""

import argparse
import configparser
import shlex
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tvm_ext.support.errors import Error, explained, import_extra

_DEFAULT_ACCELERATOR = "ethos-u55-128"
_DEFAULT_MEMORY_MODE = "Shared_Sram"
_ARM_FILE = "Arm/vela.ini"
# Arm's example systems, in that file, that keep weights in flash and tensors in SRAM.
ACCELERATORS = {
    f"ethos-{family}-{macs}": system
    for family, system, sizes in (
        ("u55", "Ethos_U55_High_End_Embedded", (32, 64, 128, 256)),
        ("u65", "Ethos_U65_Embedded", (256, 512)),
        ("u85", "Ethos_U85_SYS_Flash_High", (128, 256, 512, 1024, 2048)),
    )
    for macs in sizes
}


@dataclass(frozen=True)
class System:
    """All that Vela is told besides the model. Its text form is a back end's name."""

    accelerator: str
    configs: tuple[str, ...]  # absolute paths, or names of the files that come with Vela
    system_config: str
    memory_mode: str
    optimise: str
    arena_cache_size: int | None

    @staticmethod
    def parse(name: str) -> "System":
        """From "ethos-u65-256 --memory-mode Dedicated_Sram", for one."""
        with explained(f'cannot read the back end "{name}"', "Close its quotes."):
            first, *flags = shlex.split(name)
        accelerator = _DEFAULT_ACCELERATOR if first == "ethos-u" else first
        if accelerator not in ACCELERATORS:
            raise Error(f'unknown back end "{first}". Use ethos-u, {", ".join(ACCELERATORS)}.')
        given = _Parser(first).parse_args(flags)
        configs = tuple(map(_located, given.config or [_ARM_FILE]))
        sections = _sections(configs)
        return System(
            accelerator,
            configs,
            _chosen(sections, "System_Config", given.system_config, ACCELERATORS[accelerator]),
            _chosen(sections, "Memory_Mode", given.memory_mode, _DEFAULT_MEMORY_MODE),
            given.optimise,
            given.arena_cache_size,
        )

    @property
    def flags(self) -> list[str]:
        words = [word for config in self.configs for word in ("--config", config)]
        words += ["--system-config", self.system_config, "--memory-mode", self.memory_mode]
        words += ["--optimise", self.optimise]
        if self.arena_cache_size is not None:
            words += ["--arena-cache-size", str(self.arena_cache_size)]
        return words

    def config_texts(self) -> tuple[str, ...]:
        return tuple(map(_read, self.configs))

    def __str__(self) -> str:
        return shlex.join([self.accelerator, *self.flags])


def import_vela() -> ModuleType:
    return import_extra("ethosu.vela", extra="ethos-u", purpose='the back end "ethos-u"')


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str) -> None:
        super().__init__(name, add_help=False, allow_abbrev=False)
        self.add_argument("--config", action="append", metavar="FILE")
        self.add_argument("--system-config", metavar="NAME")
        self.add_argument("--memory-mode", metavar="NAME")
        self.add_argument("--arena-cache-size", type=_byte_count, metavar="BYTES")
        self.add_argument("--optimise", choices=("Performance", "Size"), default="Performance")

    def error(self, message: str) -> NoReturn:
        usage = " ".join(self.format_usage().split()[1:])
        raise Error(f'the back end "{self.prog}": {message}. Write it as {usage}.')


def _byte_count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) < 2**40):
        raise argparse.ArgumentTypeError(f'"{text}" is no number of bytes below 2^40')
    return int(text)


def _bundled(name: str) -> Path:
    return Path(str(import_vela().__file__)).parents[1] / "config_files" / name


def _located(name: str) -> str:
    if Path(name).suffix != ".ini":
        raise Error(f'Vela reads only .ini files, and "{name}" is none. Rename it.')
    is_bundled = name.count("/") == 1 and name[0] not in "/.~" and _bundled(name).is_file()
    return name if is_bundled else str(Path(name).expanduser().absolute())


def _read(config: str) -> str:
    with explained(f"cannot read Vela's configuration {config}", "Check the path."):
        return _bundled(config).read_text("utf-8")  # an absolute path replaces the folder


def _sections(configs: tuple[str, ...]) -> list[str]:
    parser = configparser.ConfigParser()
    for config in configs:
        with explained(f"{config} is no configuration of Vela's", f"Compare it with {_ARM_FILE}."):
            parser.read_string(_read(config), config)
    return parser.sections()


def _chosen(sections: list[str], kind: str, given: str | None, default: str) -> str:
    """The section that was named, or else the usual one, or else the only one."""
    names = [name.removeprefix(f"{kind}.") for name in sections if name.startswith(f"{kind}.")]
    if given is None and len(names) == 1:
        return names[0]
    if (wanted := default if given is None else given) in names:
        return wanted
    flag = "--" + kind.lower().replace("_", "-")
    remedy = f"Give {flag} one of {', '.join(names)}" if names else f"Add --config {_ARM_FILE}"
    raise Error(f"Vela's configuration has no section [{kind}.{wanted}]. {remedy}.")
