"""--dump."""

import json
from pathlib import Path

import pytest

ARM = "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76"


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(("target", "multiply"), [("llvm -mcpu=haswell", "vfmadd"), (ARM, "fmla")])
def test_each_stage_and_each_kernel_gets_its_files(cli, model, target, multiply):
    flags = ["--target", target, "--no-check", "--report", "r.json", "--dump", "a/b"]

    assert cli("compile", model, "-o", "m.tar", *flags).status == 0

    stages = names("a/b/stages")
    assert stages[0] == "00_Input.relay" and stages[-1].endswith("_SelectKernels.relay")
    assert "nn.conv2d" in Path("a/b/stages", stages[0]).read_text()
    assert "tvm_ext.kernel" in Path("a/b/stages", stages[-1]).read_text()
    assert all("#[metadata]" not in Path("a/b/stages", name).read_text() for name in stages)
    kernels = json.loads(Path("r.json").read_text())["kernels"]
    stems = {f"{n:03}_{k['name']}": k for n, k in enumerate(kernels) if k["kind"] == "kernel"}
    assert names("a/b/kernels") == [stem + suffix for stem in stems for suffix in (".s", ".tir")]
    convolution = next(stem for stem, kernel in stems.items() if "first_conv" in kernel["layers"])
    assert "T.prim_func" in Path(f"a/b/kernels/{convolution}.tir").read_text()
    assembly = Path(f"a/b/kernels/{convolution}.s").read_text()
    assert multiply in assembly
    assert assembly.count(".globl") == 1  # its own entry point, and no other kernel's


def test_a_failed_build_leaves_its_stages_and_only_an_earlier_dump_goes(cli, model):
    Path("d/kernels").mkdir(parents=True)
    for name in ("007_earlier.tir", "notes.txt"):
        Path("d/kernels", name).touch()

    cli("bench", model, "--memory-limit", "1", "--dump", "d").fails_with("memory_limit_bytes")

    assert names("d/kernels") == ["notes.txt"]
    assert names("d/stages")[-1].endswith("_SelectKernels.relay")


def test_what_cannot_be_dumped_is_refused(cli, model, library):
    Path("file").touch()

    cli("compile", model, "-o", "m.tar", "--dump", "file").fails_with("file", "Name a folder")
    cli("bench", library, "--dump", "d").fails_with("compiled already", "--dump")
