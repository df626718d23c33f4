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

MANIFEST_VERSION = 1


@dataclass(frozen=True)
class Port:
    """An int8 tensor at a region's border."""

    name: str
    index: int  # among the inputs, or the outputs, of Vela's file
    shape: tuple[int, ...]
    scale: float
    zero_point: int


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
        inputs: The int8 tensors that it reads.
        outputs: Those that it writes.
        cycles: Vela's estimate for one run.
        sram_bytes: The SRAM that it needs.
        flash_bytes: The flash that it needs.
        source: The .tflite file that Vela was given.
        compiled: The one that it wrote.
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
        content = {"version": MANIFEST_VERSION, "library": Path(library).name, "regions": entries}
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
    header = "Region", "NPU", "Operators", "Cycles", "SRAM (KiB)", "Flash (KiB)"
    rows: list[tuple[str, ...]] = [
        (
            *(str(number), r.accelerator, str(len(r.operators)), f"{r.cycles:,}"),
            *(f"{r.sram_bytes / 1024:.1f}", f"{r.flash_bytes / 1024:.1f}"),
        )
        for number, r in enumerate(regions)
    ]
    return header, rows


def _entry(region: NpuRegion, path: Path) -> dict[str, Any]:
    fields = {k: v for k, v in dataclasses.asdict(region).items() if not isinstance(v, bytes)}
    return {"file": path.name, "sha256": hashlib.sha256(region.compiled).hexdigest(), **fields}


def _listed(manifest: Path, library_name: str) -> list[Path]:
    """An earlier manifest of this library and its files. Nothing else is ours to remove."""
    try:
        content = json.loads(manifest.read_bytes())
        if (content["version"], content["library"]) != (MANIFEST_VERSION, library_name):
            return []
        ours = re.compile(re.escape(manifest.stem) + r"\.\d+\.tflite")
        names = [entry["file"] for entry in content["regions"] if ours.fullmatch(entry["file"])]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return [manifest, *(manifest.with_name(name) for name in names)]
