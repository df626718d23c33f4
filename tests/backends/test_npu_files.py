import json
from pathlib import Path

import pytest

from tvm_ext import Error, backends
from tvm_ext.backends.npu_files import Port

MANIFESTS = {
    n: json.loads(Path(__file__).with_name(f"manifest_v{n}.json").read_text()) for n in (1, 2)
}


def region(compiled=b"abc", version=1):
    fields = {
        k: v for k, v in MANIFESTS[version]["regions"][0].items() if k not in ("file", "sha256")
    }
    ports = {side: tuple(Port(**port) for port in fields[side]) for side in ("inputs", "outputs")}
    return backends.NpuRegion(**fields | ports, source=b"", compiled=compiled)


def write(regions, folder):
    with backends.writing_regions(regions, folder / "m.so") as paths:
        return paths


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("version", MANIFESTS)
def test_the_manifest_keeps_its_format(version, tmp_path):
    compiled, manifest = write([region(version=version)], tmp_path)
    assert json.loads(manifest.read_text()) == MANIFESTS[version]
    assert compiled.read_bytes() == b"abc"
    write([], tmp_path)  # reads it, to find its files
    assert not contents(tmp_path)


def test_a_failed_export_leaves_the_earlier_files_whole(tmp_path):
    write([region()], tmp_path)
    before = contents(tmp_path)
    with (
        pytest.raises(RuntimeError),
        backends.writing_regions([region(b"x")] * 2, tmp_path / "m.so"),
    ):
        raise RuntimeError
    assert contents(tmp_path) == before


def test_a_rebuild_removes_its_own_stale_files_only(tmp_path):
    _, _, manifest = write([region(), region()], tmp_path)
    (tmp_path / "mine.tflite").write_text("mine")
    edited = json.loads(manifest.read_text())
    edited["regions"].append({"file": "mine.tflite"})
    manifest.write_text(json.dumps(edited))

    write([region()], tmp_path)
    assert set(contents(tmp_path)) == {"m.ethos-u.0.tflite", "m.ethos-u.json", "mine.tflite"}
    write([], tmp_path)
    assert set(contents(tmp_path)) == {"mine.tflite"}


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(Error, match=r"absent.*cannot write"):
        write([region()], tmp_path / "absent")


def test_the_table_has_cycles_sram_and_flash():
    header, (row,) = backends.region_table([region()])
    shown = dict(zip(header, row, strict=True))
    assert (shown["Cycles"], shown["SRAM (KiB)"], shown["Flash (KiB)"]) == ("1,234", "0.5", "2.0")
