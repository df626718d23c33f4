"""Moving channels between packed tensors: concatenate, split, slice, pad and shuffle at once."""

from dataclasses import dataclass

from tvm_ext.kernels.emit.code import as_expr, ceil_div, least, literal, pick
from tvm_ext.kernels.kernel import Arguments, Kernel, Schedule

Origin = tuple[int, int] | None  # (operand, channel), or None for a zero
_SPAN = 64  # pixels in a task


@dataclass(frozen=True)
class ChannelShuffle(Kernel):
    batch: int
    pixels: int
    dtype: str
    source_chunks: tuple[int, ...]
    origins: tuple[Origin, ...]  # of each channel of the result

    @property
    def kind(self) -> str:
        return "channel_shuffle"

    @property
    def cycles(self) -> float:
        return 3 * self.batch * self.pixels * len(self.origins) / self.cpu.lanes

    def emit(self, arguments: Arguments, schedule: Schedule) -> None:
        code, lanes = arguments.code, self.cpu.lanes
        chunks = len(self.origins) // lanes
        with code.threads(self.is_parallel) as tasks:
            for image, span in tasks.over(self.batch, ceil_div(self.pixels, _SPAN)):
                stop = as_expr(code.hold(least(span * _SPAN + _SPAN, self.pixels)))
                for chunk in range(chunks):
                    origins = self.origins[chunk * lanes :][:lanes]
                    sources = sorted({(o[0], o[1] // lanes) for o in origins if o})
                    for pixel in code.loop(stop, span * _SPAN):
                        value = literal(0, self.dtype, lanes)
                        for operand, source in sources:
                            index = (
                                image * self.source_chunks[operand] + source
                            ) * self.pixels + pixel
                            loaded = arguments.operands[operand].load(index * lanes, lanes)
                            chosen = [
                                lanes + o[1] % lanes
                                if o and (o[0], o[1] // lanes) == (operand, source)
                                else lane
                                for lane, o in enumerate(origins)
                            ]
                            value = pick([value, loaded], chosen)
                        index = (image * chunks + chunk) * self.pixels + pixel
                        code.store(arguments.result, index * lanes, value)
