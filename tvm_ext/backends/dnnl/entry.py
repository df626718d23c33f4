"""The packed function that TVM calls: set up once, take a workspace and TVM's thread count, run."""

from tvm_ext.backends.dnnl import library as api
from tvm_ext.backends.dnnl.assembly import Cell, Module, Routine, address_of

_MUTEX_WORDS = 8
_CPU_DEVICE, _FLOAT_CODE = 1, 2


def write_entry(
    symbol: str,
    library: api.Library,
    module: Module,
    engine: Cell,
    workspace_bytes: Cell,
    argument_count: int,
) -> None:
    """Wrap the module's `@setup` and `@run`. `workspace_bytes` is 0 until the set-up succeeds."""
    threads, mutex = module.cell(), module.cell(_MUTEX_WORDS).address
    code = Routine(module, f"i32 @{symbol}(i64 %args, ptr %codes, i32 %count)")
    count = code.compute("sext i32 %count to i64")
    code.fail_if("ne", count, argument_count, message=f"{symbol} takes {argument_count} tensors.")

    code.libc("pthread_mutex_lock", mutex)
    with code.when("eq", workspace_bytes):
        code.call(address_of("@start"))
    is_ready = code.word(workspace_bytes)
    code.libc("pthread_mutex_unlock", mutex)
    code.fail_if("eq", is_ready)

    stream = code.stack(1)
    library.call(code, "dnnl_stream_create", stream, engine, api.IN_ORDER)
    block = code.tvm("TVMBackendAllocWorkspace", _CPU_DEVICE, 0, workspace_bytes, _FLOAT_CODE, 32)
    code.fail_if("eq", block, message="out of memory for oneDNN's activations.")
    status = _call_with_threads(code, library, threads, "@run", "%args", block, code.load(stream))
    code.tvm("TVMBackendFreeWorkspace", _CPU_DEVICE, 0, block)
    code.call(library.function("dnnl_stream_destroy"), code.load(stream))
    code.fail_if("ne", status)

    # The runtime tells the size of its pool to each task of a parallel launch.
    task = Routine(module, "internal i32 @count_threads(i32 %task, ptr %group)")
    with task.when("eq", task.compute("sext i32 %task to i64")):
        tasks = task.compute(f"load i32, ptr {task.compute('getelementptr i8, ptr %group, i64 8')}")
        task.store(task.compute(f"sext i32 {tasks} to i64"), threads.address)

    start = Routine(module, "internal i32 @start()")
    library.write_loader(start)
    start.tvm("TVMBackendParallelLaunch", address_of("@count_threads"), 0, 0)
    _call_with_threads(start, library, threads, "@setup")


def _call_with_threads(
    code: Routine, library: api.Library, threads: Cell, routine: str, *arguments: str
) -> str:
    """A primitive must run with the thread count that it was made for, whichever thread calls."""
    before = code.call(library.function("omp_get_max_threads"), returns_int=True)
    code.call(library.function("omp_set_num_threads"), threads)
    status = code.call(address_of(routine), *arguments, returns_int=True)
    code.call(library.function("omp_set_num_threads"), before)
    return status
