"""Finding oneDNN, and calling version 3 of its C API from generated code."""

import importlib.metadata
from pathlib import Path

from tvm_ext.backends.dnnl.assembly import Cell, Module, Routine, Word
from tvm_ext.support.errors import Error

# The values of the enumerations in dnnl_types.h.
CPU, F32, ANY_FORMAT, INFERENCE, DIRECT, USER_SCRATCHPAD, IN_ORDER = 1, 3, 1, 96, 1, 1, 1
SRC, SRC_1, DST, WEIGHTS, BIAS, SCRATCHPAD = 1, 2, 17, 33, 41, 80
QUERY_ARGUMENT = 255
ELTWISE = {"relu": 32, "tanh": 33, "logistic": 41, "swish": 44, "clip": 46}
POOLING = {"max": 0x1FF, "avg_include_padding": 0x2FF, "avg_exclude_padding": 0x3FF}
BINARY = {"add": 0x1FFF0, "mul": 0x1FFF1, "sub": 0x1FFF5}
SOFTMAX = {"accurate": 0x30000, "log": 0x30001}

_SONAME = "libdnnl.so.3"
_DISTRIBUTION = "onednn-cpu-gomp"
_RTLD_NOW = 2
# Idle OpenMP threads spin for milliseconds without yielding, on the cores that TVM's threads need
# next. This many turns bridge the gap between two primitives, and little more.
_SPIN_COUNT = "3000"


def installed_path() -> Path:
    try:
        files = importlib.metadata.files(_DISTRIBUTION) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == _SONAME and (path := Path(file.locate()).resolve()).exists():
            return path
    raise Error(
        f'the back end "dnnl" needs the package {_DISTRIBUTION} (Linux on x86-64). '
        'Install tvm_ext\'s "dnnl" extra, as in pip install ".[dnnl]".'
    )


class Library:
    """The functions of oneDNN that one generated module uses. It finds them by `dlsym`."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._functions: dict[str, Cell] = {}

    def function(self, name: str) -> Cell:
        if name not in self._functions:
            self._functions[name] = self._module.cell()
        return self._functions[name]

    def call(self, code: Routine, name: str, *arguments: Word | float) -> None:
        """Call a function that returns a status, and fail unless that is success."""
        status = code.call(self.function(name), *arguments, returns_int=True)
        code.fail_if("ne", status, message=f"oneDNN's {name} failed. ONEDNN_VERBOSE=all says why.")

    def create(self, code: Routine, name: str, *arguments: Word | float) -> Cell:
        """Call a function that writes a new object to its first argument."""
        created = self._module.cell()
        self.call(code, name, created.address, *arguments)
        return created

    def write_loader(self, code: Routine) -> None:
        """Open the library and look up every function that has been asked for."""
        text = self._module.text
        spin_count = text("GOMP_SPINCOUNT")
        policy = code.libc("getenv", text("OMP_WAIT_POLICY"))
        user_choice = code.combine("or", code.libc("getenv", spin_count), policy)
        with code.when("eq", user_choice):  # libgomp reads it once, as it loads
            code.libc("setenv", spin_count, text(_SPIN_COUNT), 0)
        path = installed_path()
        handle = code.keep(code.libc("dlopen", text(str(path)), _RTLD_NOW))
        with code.when("eq", handle):
            code.store(code.libc("dlopen", text(_SONAME), _RTLD_NOW), handle.address)
        with code.when("eq", user_choice):
            code.libc("unsetenv", spin_count)
        remedy = "Put the folder of oneDNN 3, built for OpenMP, in LD_LIBRARY_PATH."
        code.fail_if("eq", handle, message=f"cannot load {path} or {_SONAME}. {remedy}")
        for name, cell in self._functions.items():
            code.store(code.libc("dlsym", handle, text(name)), cell.address)
            code.fail_if("eq", cell, message=f"{_SONAME} lacks {name}. {remedy}")
