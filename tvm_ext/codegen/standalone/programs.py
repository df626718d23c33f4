"""A description as a C function, which calls the kernels at their planned addresses."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm_ext.backends.ethos_u import driver
from tvm_ext.codegen.bodies import Body
from tvm_ext.codegen.description import Call, Description, Tensor
from tvm_ext.codegen.standalone.cases import Case
from tvm_ext.codegen.standalone.kernels import Kernels
from tvm_ext.codegen.standalone.names import Names
from tvm_ext.codegen.standalone.weights import Weights
from tvm_ext.memory.program import Role, aligned
from tvm_ext.support.errors import Error

NPU_CACHE = "npu_cache"


@dataclass(frozen=True)
class Program:
    function: str
    text: str
    tensor_bytes: int  # what it needs of the arena
    npu_cache_bytes: int | None  # of fast memory apart from that; None if it calls no NPU


def require_standalone_regions(program: Description) -> None:
    for call in program.calls:
        if call.region is not None:
            raise Error(
                f"{call.origin.by} regions need TVM's runtime, so a standalone library cannot "
                f"hold them. Leave out --backend {call.origin.by} (backends= in Python), or build "
                "for TVM's runtime."
            )


def write_program(
    function: str, program: Description, kernels: Kernels, weights: Weights, names: Names
) -> Program:
    case = Case.of(program)
    addresses = _Addresses(program, weights, names, case.cache_bytes)
    steps = [
        line for call in program.calls for line in _step(call, kernels, addresses, case, function)
    ]
    launches = {f"{function}_{call.name}": call.launch for call in program.calls if call.launch}
    lines = [
        *(driver.write_call(launch, name, NPU_CACHE) for name, launch in launches.items()),
        *(_declaration(body, symbol) for body, symbol in kernels.symbols.items()),
        f"static int {function}(struct CONTEXT *context) {{",
        "  const tvm_ext_tensor *inputs = context->inputs, *outputs = context->outputs;",
        "  const int64_t *sizes = context->sizes;",
        "  char *arena = context->tensors, *scratch = context->scratch;",
        "  struct team *team = &context->team;",
        "  (void)inputs, (void)outputs, (void)sizes, (void)arena, (void)scratch, (void)team;",
        *(f"  {step}" for step in steps),
        "  return 0;",
        "}",
    ]
    cache_bytes = max((launch.cache_bytes or 0 for launch in launches.values()), default=None)
    return Program(function, "\n".join(lines), addresses.tensor_bytes, cache_bytes)


class _Addresses:
    def __init__(self, program: Description, weights: Weights, names: Names, start: int) -> None:
        self.tensor_bytes = start
        self._starts: dict[int, tuple[str, int]] = {}  # of each storage: a pointer and an offset
        for number, storage in enumerate(program.storages):
            if storage.role in (Role.ARENA, Role.EXTERNAL):
                self._starts[number] = "arena", self.tensor_bytes
                self.tensor_bytes += aligned(storage.size_bytes)
        for tensor, array in program.weights:
            self._put(tensor, names.private("weights"), weights.add(array, tensor.size_bytes))
        self._put_callers("inputs", [tensor for _, tensor in program.inputs])
        self._put_callers("outputs", program.outputs)

    def _put_callers(self, side: str, tensors: Sequence[Tensor]) -> None:
        for number, tensor in enumerate(tensors):
            self._put(tensor, f"(char *){side}[{number}].data", 0)

    def _put(self, tensor: Tensor, pointer: str, offset: int) -> None:
        self._starts[tensor.place.storage] = pointer, offset - tensor.place.offset

    def of(self, tensor: Tensor) -> str:
        pointer, offset = self._starts[tensor.place.storage]
        return f"{pointer} + {offset + tensor.place.offset}".removesuffix(" + 0")


def _declaration(body: Body, symbol: str) -> str:
    types = ["void *"] * (len(body.pointers) + 2) + ["int32_t"] * len(body.sizes)
    return f"HIDDEN int {symbol}({', '.join(types)});"


def _step(
    call: Call, kernels: Kernels, addresses: _Addresses, case: Case, program: str
) -> list[str]:
    if call.launch:
        launching = f"{program}_{call.name}({', '.join(map(addresses.of, call.operands))})"
        return [f"{{ int status = {launching}; if (status) return status; }}"]
    if call.body:
        sizes = (f"(int32_t){case.in_c(symbol.size)}" for symbol in call.body.sizes)
        arguments = ", ".join([*map(addresses.of, call.operands), "team", "scratch", *sizes])
        return [f"if ({kernels.symbols[call.body]}({arguments})) return 1;"]
    return [
        f"copy({addresses.of(result)}, {addresses.of(source)}, {case.in_c(size)});"
        for source, result in zip(call.inputs, call.results, strict=True)
        if (size := source.type.true_bytes if source.type.is_free else source.size_bytes) != 0
    ]
