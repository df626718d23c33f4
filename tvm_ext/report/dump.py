"""A build as files to read: the Relay after each stage, and each kernel's TIR and assembly.

Files are named after passes and operators, never after anything that a model calls its own.
"""

import json
import re
from pathlib import Path

import tvm
from tvm.relay.backend.executor_factory import GraphExecutorFactoryModule

from tvm_ext.codegen import code_of
from tvm_ext.ir.passes import PREFIX
from tvm_ext.support.errors import Error
from tvm_ext.support.files import replacing

_OUR_FILE = re.compile(r"stages/\d+_\w+\.relay|kernels/\d+_\w+\.(tir|s)")
_FUNCTION_END = re.compile(r"^\t\.size\t([\w.]+), \.Lfunc_end\d+-\S+\n", re.M)
_DEBUG_LINE = re.compile(r"^(\t\.(loc|cfi_\w+|file)\b|\.Ltmp\d+:).*\n", re.M)


@tvm.instrument.pass_instrument
class Dump:
    """Writes each stage as it ends, so that a build that fails leaves those before."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: list[str] = []  # our own passes, outermost first
        self._stages = 0
        try:
            for part in ("stages", "kernels"):
                (folder / part).mkdir(parents=True, exist_ok=True)
                for path in (folder / part).iterdir():
                    if _OUR_FILE.fullmatch(f"{part}/{path.name}"):  # it would pass for this build's
                        path.unlink()
        except OSError as error:
            raise Error(
                f"{folder}: cannot dump there ({error.strerror}). Name a folder that is writable."
            ) from error

    def run_before_pass(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        if (name := str(info.name)).startswith(PREFIX):
            self._running.append(name.removeprefix(PREFIX))
            if not self._stages:
                self._write_stage("Input", mod)

    def run_after_pass(self, mod: tvm.IRModule, info: tvm.transform.PassInfo) -> None:
        if str(info.name).startswith(PREFIX):
            name = self._running.pop()
            if self._running in (["Optimize"], ["Kernels"]):
                self._write_stage(name, mod)

    def write_kernels(self, library: GraphExecutorFactoryModule) -> None:
        """Files are numbered as the report's `kernels`. Copies and regions have none."""
        nodes = json.loads(library.graph_json, strict=False)["nodes"]
        calls = [n for n in nodes if n["op"] == "tvm_op" and n["attrs"]["func_name"] != "__nop"]
        modules = [m for m in code_of(library)._collect_dso_modules() if m.type_key == "llvm"]
        assemblies = [_functions(module.get_source("asm")) for module in modules]
        for number, call in enumerate(calls):
            symbol = call["attrs"]["func_name"]
            info = library.function_metadata.get(symbol)
            for function in () if info is None else info.tir_primfuncs.values():
                stem = f"kernels/{number:03}_{call['name']}"
                self._write(f"{stem}.tir", function.script())
                for functions in assemblies:
                    if symbol in functions:
                        self._write(f"{stem}.s", _with_callees(symbol, functions))

    def _write_stage(self, name: str, mod: tvm.IRModule) -> None:
        self._write(f"stages/{self._stages:02}_{name}.relay", mod.astext(show_meta_data=False))
        self._stages += 1

    def _write(self, name: str, text: str) -> None:
        with replacing(self._folder / name) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")


def _functions(assembly: str) -> dict[str, str]:
    """The functions of an ELF module by symbol, each after its constants."""
    functions, start = {}, 0
    for end in _FUNCTION_END.finditer(assembly):
        functions[end[1]], start = _DEBUG_LINE.sub("", assembly[start : end.end()]), end.end()
    return functions


def _with_callees(symbol: str, functions: dict[str, str]) -> str:
    reached = [symbol]
    for caller in reached:  # which grows
        words = dict.fromkeys(re.findall(r"[\w.]+", functions[caller]))
        reached += [word for word in words if word in functions and word not in reached]
    return "\n".join(functions[name] for name in reached)
