"""The C source of a library: tables that describe the model, its programs, and the runtime."""

from collections.abc import Sequence

from tvm_ext.backends.ethos_u import driver
from tvm_ext.codegen.standalone.c_text import braced, packaged, quoted
from tvm_ext.codegen.standalone.cases import are_listed
from tvm_ext.codegen.standalone.contents import Contents, InstructionSet
from tvm_ext.codegen.standalone.features import Feature
from tvm_ext.codegen.standalone.header import write_header
from tvm_ext.codegen.standalone.ports import Port
from tvm_ext.codegen.standalone.programs import NPU_CACHE
from tvm_ext.support.microcontrollers import ARENA_SECTION

_MESSAGE_CHARACTERS = 400


def write_source(contents: Contents) -> str:
    """One translation unit, so that all but the interface is static."""
    names, cases, sets = contents.names, contents.cases, contents.instruction_sets
    listed = "; ".join(dict.fromkeys(case.spelled() for case in cases)) * are_listed(cases)
    macros = {
        "PUBLIC(what)": f"{names.model}_##what",
        "PRIVATE(what)": f"{names.private('')}##what",
        "FFI_ENTRY": f"__tvm_ffi_{names.model}",
        "IS_NAMED_MAIN": int(names.model == "main"),
        "CONTEXT": f"{names.model}_context",
        "INPUTS": len(contents.inputs),
        "OUTPUTS": len(contents.outputs),
        "SIZES": contents.most_dimensions,
        "CASES": len(cases),
        "LISTED_SHAPES": quoted(listed[:_MESSAGE_CHARACTERS]),
        "IS_PARALLEL": int(contents.is_parallel),
        "CONTEXT_BYTES": contents.context_bytes,
        "TENSOR_BYTES": f"((size_t){contents.tensor_bytes})",
        "SCRATCH_BYTES": contents.scratch_bytes,
        "THREAD_BYTES": contents.thread_bytes,
        "ARENA_SECTION": quoted(ARENA_SECTION),
    }
    matchers = [f"match_case_{number}" for number in range(len(cases))]
    rows = (braced([f, case.specials()]) for f, case in zip(matchers, cases, strict=True))
    set_names = braced([*(quoted(code.name) for code in sets), "NULL"])
    model = (
        *("TVM_EXT_INTERFACE", "INPUTS", "OUTPUTS", quoted(names.model)),
        *(_ports(contents.inputs), _ports(contents.outputs), f"(const char *const[]){set_names}"),
    )
    parts = [
        write_header(contents),
        "\n".join(f"#define {name} {value}" for name, value in macros.items()),
        *map(packaged, ("system.h", "program.h", "messages.c", *contents.system.sources)),
        *[packaged("sort.c")] * contents.sorts,
        *_for_npu(contents),
        f"extern HIDDEN char {names.private('weights')}[];",
        f"static const tvm_ext_model model = {braced(model)};",
        *(case.matcher(function) for case, function in zip(cases, matchers, strict=True)),
        *(program.text for code in sets for program in code.programs),
        f"static const struct model_case cases[] = {braced(rows)};",
        f"static const struct instruction_set instruction_sets[] = {braced(map(_code, sets))};",
        *map(packaged, ("states.c", "checks.c", "interface.c", *contents.system.entries)),
    ]
    return "\n\n".join(parts) + "\n"


def _for_npu(contents: Contents) -> list[str]:
    programs = (program for code in contents.instruction_sets for program in code.programs)
    sizes = [p.npu_cache_bytes for p in programs if p.npu_cache_bytes is not None]
    if not sizes:
        return []
    return [driver.DECLARATIONS, *[driver.write_cache(NPU_CACHE, max(sizes))] * any(sizes)]


def _ports(ports: Sequence[Port]) -> str:
    return f"(const tvm_ext_port[]){braced(map(_port, ports))}" if ports else "NULL"


def _port(port: Port) -> str:
    axes = [braced([a.extent, a.bound, quoted(a.name) if a.name else "NULL"]) for a in port.axes]
    pointer = f"(const tvm_ext_axis[]){braced(axes)}" if axes else "NULL"
    sizes = (port.element_bytes, port.largest_bytes, len(axes))
    return "\n  " + braced([quoted(port.name), quoted(port.dtype), *sizes, pointer])


def _code(code: InstructionSet) -> str:
    programs = braced(program.function for program in code.programs)
    return "\n  " + braced([_features(code.features), _features(code.unless), programs])


def _features(features: Sequence[Feature]) -> str:
    rows = [braced([quoted(name), *where]) for name, *where in features]
    return f"(const struct feature[]){braced([*rows, '{0}'])}"
