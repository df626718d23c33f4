"""The inputs that one program is for, and the C that recognises them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm_ext.codegen.description import Description, Tensor
from tvm_ext.codegen.standalone.c_text import braced, quoted
from tvm_ext.ir.assumptions import Requirement
from tvm_ext.ir.sizes import Symbol, is_free, spelled, symbols_of
from tvm_ext.memory.program import aligned


@dataclass(frozen=True)
class Case:
    """The outside of a description, without its weights."""

    inputs: tuple[tuple[str, Tensor], ...]
    outputs: tuple[Tensor, ...]
    dimensions: tuple[Symbol, ...]
    requirements: tuple[Requirement, ...]
    conditions: tuple[tuple[str, bool], ...]

    @staticmethod
    def of(p: Description) -> "Case":
        return Case(p.inputs, p.outputs, p.dimensions, p.requirements, p.conditions)

    @property
    def cache_bytes(self) -> int:
        """Caches lie at the start of the arena's tensors."""
        return sum(aligned(t.size_bytes) for t in self.outputs if t.capacity is not None)

    def in_c(self, extent: int) -> str:
        return spelled(extent, {symbol: f"sizes[{i}]" for i, symbol in enumerate(self.dimensions)})

    def spelled(self, quote: Callable[[str], str] = '"{}"'.format) -> str:
        shapes = ((name, str(list(tensor.type.shape))) for name, tensor in self.inputs)
        return ", ".join(f"{quote(name)} {quote(shape)[1:-1]}" for name, shape in shapes)

    def matcher(self, function: str) -> str:
        """See `matcher` in c/program.h."""
        results = (
            f"set_shape(&context->outputs[{number}], {len(shape)}, {self._array(shape)});"
            for number, shape in enumerate(tensor.type.shape for tensor in self.outputs)
        )
        lines = [
            "const tvm_ext_tensor *inputs = context->inputs;",
            "int64_t *sizes = context->sizes;",
            "(void)inputs, (void)sizes, (void)error;",
            *self._branch(),
            *self._sizes(),
            *self._agreement(),
            *self._requirements(),
            *results,
            "return TVM_EXT_OK;",
        ]
        head = f"static tvm_ext_status {function}(struct CONTEXT *context, tvm_ext_error *error) {{"
        return "\n  ".join([head, *lines]) + "\n}"

    def specials(self) -> str:
        """See `special_output` in c/program.h."""
        rows, offset = [], 0
        for number, tensor in enumerate(self.outputs):
            if tensor.capacity is not None:
                [source] = (i for i, (_, t) in enumerate(self.inputs) if t.place == tensor.place)
                rows.append(braced([number, source, offset, self._array(tensor.capacity)]))
                offset += aligned(tensor.size_bytes)
            elif not tensor.size_bytes:
                rows.append(braced([number, -1, 0, "NULL"]))
        return f"(const struct special_output[]){braced([*rows, braced([-1, -1, 0, 'NULL'])])}"

    def _array(self, shape: Sequence[int]) -> str:
        return f"(const int64_t[]){braced(map(self.in_c, shape))}"

    def _branch(self) -> Iterator[str]:
        positions = {name: number for number, (name, _) in enumerate(self.inputs)}
        for name, truth in self.conditions:
            flag = f"*(const char *)inputs[{positions[name]}].data"
            yield f"if ({'!' * truth}{flag}) return OTHER_BRANCH;"

    def _sizes(self) -> Iterator[str]:
        for symbol in self.dimensions:
            number, axis = next(
                (number, tensor.type.shape.index(symbol.size))
                for number, (_, tensor) in enumerate(self.inputs)
                if symbol.size in tensor.type.shape
            )
            size = self.in_c(symbol.size)
            yield f"{size} = inputs[{number}].shape[{axis}];"
            message = "%s is %d, past its bound of %d. Compile the model with a larger --up-to."
            values = (quoted(symbol.name), size, f"(int64_t){symbol.bound}")
            yield _refusal(f"{size} > {symbol.bound}", message, *values)

    def _agreement(self) -> Iterator[str]:
        for number, (name, tensor) in enumerate(self.inputs):
            shape, given = tensor.type.shape, f"&inputs[{number}]"
            where, *values = self._where(*shape)
            yield _refusal(
                f"!has_shape({given}, {self._array(shape)})",
                f'input "%s" has the shape %t, and must have %s{where}.',
                *(quoted(name), given, quoted(str(list(shape))), *values),
            )

    def _requirements(self) -> Iterator[str]:
        for needed in self.requirements:
            where, *values = self._where(needed.size)
            yield _refusal(
                f"{self.in_c(needed.size)} < 0",
                f"%s must not be negative, and is %d{where}: %s.",
                *(quoted(repr(needed.size)), f"(int64_t)({self.in_c(needed.size)})", *values),
                quoted(needed.reason),
            )

    def _where(self, *extents: int) -> list[str]:
        """A format that gives the dimensions of these extents, and then its values."""
        symbols = symbols_of(*extents)
        values = [value for s in symbols for value in (quoted(s.name), self.in_c(s.size))]
        return [", where " * bool(symbols) + " and ".join(["%s is %d"] * len(symbols)), *values]


def are_listed(cases: Sequence[Case]) -> bool:
    """Whether a fixed extent tells some of them apart."""
    shapes = ([e for _, tensor in case.inputs for e in tensor.type.shape] for case in cases)
    return any(len({e for e in axis if not is_free(e)}) > 1 for axis in zip(*shapes, strict=True))


def _refusal(condition: str, message: str, *values: str) -> str:
    arguments = ", ".join(["error", "TVM_EXT_BAD_SHAPE", quoted(message), *values])
    return f"if ({condition}) return fail({arguments});"
