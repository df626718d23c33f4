"""Getting the NPU's compiled regions out of a build, and writing them beside its library."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvm_ext.support.files import replacing

MANIFEST_VERSION = 2
# The fields that version 2 added. They are left out where they have these values, and a manifest
# that has none of them still says version 1, for the programs that read only that.
_ADDED = {"dtype": "int8", "dram_bytes": 0, "optimise": "Performance", "arena_cache_size": None}


@dataclass(frozen=True)
class Port:
    """A tensor at a region's border."""

    name: str
    index: int  # among the inputs, or the outputs, of Vela's file
    shape: tuple[int, ...]
    scale: float
    zero_point: int
    dtype: str = "int8"


@dataclass(frozen=True, kw_only=True)
class NpuRegion:
    """A part of a model that Vela has compiled for an Ethos-U.

    Args:
        symbol: The library's function that stands in for it; takes `inputs`, then `outputs`.
        accelerator: The NPU, as in "ethos-u55-128".
        system_config: The system that Vela compiled for.
        memory_mode: Vela's name for where the weights and the activations lie.
        vela_version: The release of Vela that compiled it.
        operators: The names of its operators.
        inputs: The tensors that it reads.
        outputs: Those that it writes.
        cycles: Vela's estimate for one run.
        sram_bytes: The SRAM that it needs.
        flash_bytes: The flash that it needs.
        source: The .tflite file that Vela was given.
        compiled: The one that it wrote.
        dram_bytes: The DRAM that it needs.
        optimise: Vela's goal, "Performance" or "Size".
        arena_cache_size: The bytes of SRAM that Vela was offered, if the user gave a number.
    """

    symbol: str
    accelerator: str
    system_config: str
    memory_mode: str
    vela_version: str
    operators: tuple[str, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    cycles: int
    sram_bytes: int
    flash_bytes: int
    source: bytes = field(repr=False)
    compiled: bytes = field(repr=False)
    dram_bytes: int = 0
    optimise: str = "Performance"
    arena_cache_size: int | None = None


_collectors: ContextVar[tuple[list[NpuRegion], ...]] = ContextVar("collectors", default=())


@contextlib.contextmanager
def collecting_regions() -> Iterator[list[NpuRegion]]:
    """Yield a list that each build in the block adds its NPU regions to."""
    regions: list[NpuRegion] = []
    token = _collectors.set((*_collectors.get(), regions))
    try:
        yield regions
    finally:
        _collectors.reset(token)


def announce(region: NpuRegion) -> None:
    for regions in _collectors.get():
        regions.append(region)
        # TVM compiles regions in the order of a hash table; their numbers follow the graph.
        regions.sort(key=lambda r: (len(r.symbol), r.symbol))


@contextlib.contextmanager
def writing_regions(
    regions: Sequence[NpuRegion], library: str | os.PathLike[str]
) -> Iterator[list[Path]]:
    """Write m.ethos-u.<n>.tflite and m.ethos-u.json beside m.so, if the block succeeds.

    Export the library in the block. Yields the paths, and removes those of an earlier build that
    the new one does not replace.

    Args:
        regions: What `collecting_regions` yielded.
        library: The path that the library is exported to.
    """
    folder, stem = Path(library).parent, f"{Path(library).stem}.ethos-u"
    manifest = folder / f"{stem}.json"
    files = {folder / f"{stem}.{n}.tflite": region.compiled for n, region in enumerate(regions)}
    if regions:
        entries = [_entry(region, path) for region, path in zip(regions, files, strict=True)]
        tables = [table for e in entries for table in (e, *e["inputs"], *e["outputs"])]
        version = MANIFEST_VERSION if any(_ADDED.keys() & table for table in tables) else 1
        content = {"version": version, "library": Path(library).name, "regions": entries}
        files[manifest] = json.dumps(content, indent=2).encode() + b"\n"
    stale = [path for path in _listed(manifest, Path(library).name) if path not in files]
    with contextlib.ExitStack() as staged:
        for path in reversed(files):  # the manifest is replaced last
            staged.enter_context(replacing(path)).write_bytes(files[path])
        yield list(files)
    for path in stale:
        path.unlink(missing_ok=True)


def region_table(regions: Sequence[NpuRegion]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """A header and a row for each of `regions`, ready to print."""
    memories = {"SRAM": [r.sram_bytes for r in regions], "Flash": [r.flash_bytes for r in regions]}
    if any(r.dram_bytes for r in regions):
        memories["DRAM"] = [r.dram_bytes for r in regions]
    header = "Region", "NPU", "Operators", "Cycles", *(f"{name} (KiB)" for name in memories)
    rows: list[tuple[str, ...]] = [
        (
            *(str(number), r.accelerator, str(len(r.operators)), f"{r.cycles:,}"),
            *(f"{sizes[number] / 1024:.1f}" for sizes in memories.values()),
        )
        for number, r in enumerate(regions)
    ]
    return header, rows


def _entry(region: NpuRegion, path: Path) -> dict[str, Any]:
    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in pairs if not isinstance(v, bytes) and (k, v) not in _ADDED.items()}

    fields = dataclasses.asdict(region, dict_factory=table)
    return {"file": path.name, "sha256": hashlib.sha256(region.compiled).hexdigest(), **fields}


def _listed(manifest: Path, library_name: str) -> list[Path]:
    """An earlier manifest of this library and its files. Nothing else is ours to remove."""
    try:
        content = json.loads(manifest.read_bytes())
        if content["version"] not in (1, MANIFEST_VERSION) or content["library"] != library_name:
            return []
        ours = re.compile(re.escape(manifest.stem) + r"\.\d+\.tflite")
        names = [entry["file"] for entry in content["regions"] if ours.fullmatch(entry["file"])]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return [manifest, *(manifest.with_name(name) for name in names)]
