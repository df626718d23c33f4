"""The rows of a matrix product, cut into bands that stay in cache, and those into tiles."""

from collections.abc import Iterator
from dataclasses import dataclass

from tvm_ext.ir.sizes import is_free
from tvm_ext.kernels.emit.code import Code
from tvm_ext.kernels.emit.indices import Index, as_expr, ceil_div, least, quotient


@dataclass(frozen=True)
class Band:
    top: Index
    height: Index


@dataclass(frozen=True)
class Rows:
    """The last band and the last tile step back, so that one size of each serves.

    Free rows may be too few for that. Their bands share the tiles evenly, and what is left after
    the whole tiles goes to lower ones, so no row is computed twice.
    """

    count: int
    band: int  # its greatest height
    pixels: int  # of a tile

    @property
    def bands(self) -> int:
        return ceil_div(self.count, self.band)

    @property
    def repeats_some(self) -> bool:
        return not is_free(self.count) and bool(self.count % self.band or self.band % self.pixels)

    def locate(self, code: Code, number: Index) -> Band:
        if not is_free(self.count):
            return Band(code.hold(least(number * self.band, self.count - self.band)), self.band)
        tiles = ceil_div(self.count, self.pixels)
        top, end = (quotient(n * tiles, self.bands) * self.pixels for n in (number, number + 1))
        top = code.hold(top)
        return Band(top, code.hold(least(end, self.count) - top))

    def tile_count(self, band: Band) -> Index:
        """For free rows, the whole tiles and one more."""
        if is_free(self.count):
            return quotient(band.height, self.pixels) + 1
        return ceil_div(self.band, self.pixels)

    def tiles(self, code: Code, band: Band) -> Iterator[tuple[Index, int]]:
        """(row in the band, height) of each tile."""
        if not is_free(self.count):
            for tile in code.loop(ceil_div(self.band, self.pixels)):
                yield code.hold(least(tile * self.pixels, self.band - self.pixels)), self.pixels
            return
        whole = code.hold(quotient(band.height, self.pixels))
        for tile in code.loop(whole):
            yield tile * self.pixels, self.pixels
        row = code.variable(whole * self.pixels)
        for height in (2**n for n in reversed(range((self.pixels - 1).bit_length()))):
            with code.when(row.load(0) + height <= as_expr(band.height)):
                yield code.hold(row.load(0)), height
                code.store(row, 0, row.load(0) + height)
