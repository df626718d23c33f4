"""C that runs a region through Arm's ethos-u-core-driver.

The base addresses are those of TFLite Micro's operator: the weights, the scratch, the fast memory,
and then as many of the inputs and outputs as make eight. The driver cleans and invalidates the
data cache over each, through hooks that the firmware defines.
"""

import textwrap

from tvm_ext.backends.ethos_u.launch import Launch
from tvm_ext.support.microcontrollers import ARENA_SECTION, CACHE_SECTION, WEIGHTS_SECTION

_MOST_BASES = 8
_CACHE_LINE_BYTES = 32  # the NPU itself needs 16

DECLARATIONS = """\
#include <stddef.h>
#include <stdint.h>
#include <string.h>

struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *stream, const int stream_bytes,
                     uint64_t *const bases, const size_t *sizes, const int count, void *user);
"""


def write_call(launch: Launch, function: str, cache: str) -> str:
    """`function(inputs..., stream, weights, scratch)`, which returns 0, or a negative status.

    It leaves the outputs in the scratch memory. `cache` names the fast memory, if there is any.
    """
    numbers = range(len(launch.inputs))
    whole = ("scratch", launch.scratch_bytes)
    bases = [
        ("weights", len(launch.weights)),
        whole,
        (cache, launch.cache_bytes) if launch.cache_bytes else ("scratch", 0),
        *((f"(scratch + {span.offset})", span.size_bytes) for span in launch.operands),
    ][:_MOST_BASES]
    if launch.cache_bytes is None:
        bases[2] = whole
    preparations = [
        f"memmove(scratch + {launch.inputs[n].offset}, input_{n}, {launch.inputs[n].size_bytes});"
        for n in sorted(numbers, key=lambda number: number != launch.moved_first)
    ]
    preparations += [
        f"memset(scratch + {span.offset}, {byte}, {span.size_bytes});"
        for span, byte in launch.states
    ]
    lines = [
        f"static const size_t sizes[] = {{{', '.join(str(size) for _, size in bases)}}};",
        f"uint64_t bases[] = {{{', '.join(f'(uintptr_t){pointer}' for pointer, _ in bases)}}};",
        *preparations,
        # NULL is no failure: a driver for several kinds of NPU chooses one at the call.
        "struct ethosu_driver *driver = ethosu_reserve_driver();",
        f"int status = ethosu_invoke_v3(driver, stream, {len(launch.stream)}, bases, sizes, "
        f"{len(bases)}, NULL);",
        "ethosu_release_driver(driver);",
        "return status > 0 ? -status : status;",
    ]
    parameters = [*(f"const void *input_{n}" for n in numbers), "const void *stream"]
    parameters += ["const void *weights", "char *scratch"]
    return _function(f"static int {function}({', '.join(parameters)})", lines)


def write_cache(name: str, size_bytes: int) -> str:
    return _memory(name, size_bytes, CACHE_SECTION)


def write_region(launch: Launch, *, is_unpacked: bool) -> str:
    """A whole source file for TVM's executors, with the region's own constants and memory."""
    count, symbol = len(launch.inputs), launch.symbol
    tensors = [f"tensor_{number}" for number in range(count + len(launch.outputs))]
    # Two regions' files may be compiled as one.
    call, stream, weights, scratch, cache = (
        f"{symbol}_{part}" for part in ("call", "stream", "weights", "scratch", "cache")
    )
    lines = [
        f"if ({call}({', '.join([*tensors[:count], stream, weights, scratch])})) return -1;",
        *(
            f"memcpy({tensor}, {scratch} + {span.offset}, {span.size_bytes});"
            for tensor, span in zip(tensors[count:], launch.outputs, strict=True)
        ),
        "return 0;",
    ]
    parameters = ", ".join(f"void *{tensor}" for tensor in tensors)
    if not is_unpacked:
        parameters = "TVMValue *values, int *codes, int count, void *a, void *b, void *c"
        lines[:0] = [  # TVM's C code passes a wrong count
            f"void *{tensor} = ((DLTensor *)values[{number}].v_handle)->data;"
            for number, tensor in enumerate(tensors)
        ]
    parts = [
        *["#include <tvm/runtime/c_runtime_api.h>"] * (not is_unpacked),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        DECLARATIONS,
        _constant(stream, launch.stream),
        _constant(weights, launch.weights),
        _memory(scratch, launch.scratch_bytes, ARENA_SECTION),
        *([write_cache(cache, launch.cache_bytes)] if launch.cache_bytes else []),
        write_call(launch, call, cache),
        _function(f"int32_t {symbol}({parameters})", lines),
        "#ifdef __cplusplus\n}\n#endif",
    ]
    return "\n\n".join(parts) + "\n"


def _function(signature: str, lines: list[str]) -> str:
    return "\n".join([signature + " {", *(f"  {line}" for line in lines), "}"])


def _placed(section: str) -> str:
    return f'__attribute__((section("{section}"), aligned({_CACHE_LINE_BYTES})))'


def _memory(name: str, size_bytes: int, section: str) -> str:
    """Whole cache lines, so that invalidating them spoils no neighbour."""
    return f"static char {name}[{size_bytes + -size_bytes % _CACHE_LINE_BYTES}] {_placed(section)};"


def _constant(name: str, content: bytes) -> str:
    numbers = textwrap.fill(", ".join(map(str, content or b"\0")), 100)
    return f"static const uint8_t {name}[] {_placed(WEIGHTS_SECTION)} = {{\n{numbers}}};"
