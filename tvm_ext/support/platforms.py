"""Telling from a triple whether a library links and loads here."""

from tvm.target import codegen


def platform_of(triple: str) -> tuple[str, str]:
    """The architecture and the system: what decides whether a library links and loads."""
    architecture = triple.split("-")[0].replace("arm64", "aarch64").replace("amd64", "x86_64")
    systems = ("android", "linux", "darwin", "macos", "ios", "windows")
    system = next((name for name in systems if name in triple), "none")
    return architecture, system.replace("macos", "darwin")


def is_foreign(triple: str) -> bool:
    architecture, system = platform_of(triple)
    own_architecture, own_system = platform_of(codegen.llvm_get_system_triple())
    return architecture != own_architecture or system not in (own_system, "none")
