"""The C header of a library."""

from collections.abc import Sequence
from string import Template

from tvm_ext.codegen.standalone.c_text import packaged, quoted
from tvm_ext.codegen.standalone.contents import Contents
from tvm_ext.codegen.standalone.names import Names
from tvm_ext.codegen.standalone.ports import Port
from tvm_ext.support.microcontrollers import ARENA_SECTION
from tvm_ext.support.text import UniqueNames


def write_header(contents: Contents) -> str:
    names = contents.names
    sets = ", ".join(code.name for code in contents.instruction_sets)
    ports = [
        *(_comment("Input ", port) for port in contents.inputs),
        *(_comment("Output", port) for port in contents.outputs),
    ]
    if len(contents.cases) > 1:
        ports += ["", "The inputs have one of these sets of shapes:"]
        ports += [f"  {case.spelled(quoted)}" for case in contents.cases]
    fixed_bytes = contents.context_bytes + contents.tensor_bytes
    constants = [
        "/* Positions in the arrays of inputs and of outputs. */",
        _positions(names, "input", contents.inputs),
        _positions(names, "output", contents.outputs),
        "",
        "/* Enough for an arena without states, as a constant. */",
        f"#define {names.macro('arena_bytes')}(threads) "
        f"({fixed_bytes}u + {contents.thread_bytes}u * (size_t)(threads))",
    ]
    further = Template(packaged("bare_metal.h.in")).substitute(
        name=names.model, arena_section=ARENA_SECTION, size=names.macro("arena_bytes")
    )
    return Template(packaged("model.h.in")).substitute(
        further=further * contents.system.is_bare,
        name=names.model,
        machine=quoted(f"{contents.triple}: {sets}")[1:-1],
        ports="\n".join(f" * {line}".rstrip() for line in ports),
        types=packaged("types.h"),
        constants="\n".join(constants),
    )


def _comment(side: str, port: Port) -> str:
    return f"{side} {quoted(port.name)}: {port.spelled(quoted)}"


def _positions(names: Names, side: str, ports: Sequence[Port]) -> str:
    count = names.macro(f"{side}s")
    unique = UniqueNames()
    members = [f"{names.macro(side)}_{unique.take(port.name.upper())}" for port in ports]
    return "enum {\n" + "".join(f"  {member},\n" for member in members) + f"  {count}\n}};"
