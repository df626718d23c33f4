"""bench, demo and tune."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tvm_ext
from tests.cli import models
from tests.support import ROOT, run, shared
from tvm_ext.checking.comparison import largest_error
from tvm_ext.cli import demo_network, timing
from tvm_ext.cli.arguments import parse


def row(text, name):
    return re.split(r"\s{2,}", re.search(rf"{name}\s+(.*\S)", text)[1])


def test_bench_times_kernels_under_the_models_layer_names(cli, model):
    result = cli("bench", model, "--seconds", "0.05", "--report", "r.json")

    kernels = json.loads(Path("r.json").read_text())["kernels"]
    assert any("first_conv" in kernel["layers"] for kernel in kernels)
    assert all(kernel["seconds"] > 0 for kernel in kernels)
    assert "first_conv" in result.out


def test_bench_and_its_report_count_the_same_transforms(cli):
    # The layout stage leaves one transform here, which simplification turns into a reshape.
    model = shared("models/mp_selfie_segmentation.tflite")

    out = cli("bench", model, "--seconds", "0.05", "--report", "r.json").out

    listed = json.loads(Path("r.json").read_text())["transforms"]
    assert row(out, "Layout transforms") == [str(len(listed))]


def test_bench_takes_a_library_and_tells_of_the_default_threads(cli, library, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    result = cli("bench", library, "--seconds", "0.05", "--report", "r.html")

    assert row(result.out, "Latency, median")[0].endswith(" ms")
    assert "half the cores" in result.out
    assert re.search(r"conv2d\w+ .*% +tvm_ext", result.out)
    assert "chart times" in Path("r.html").read_text()
    cli("bench", library, "--stock").fails_with("compiled already", "--stock")


def test_a_region_in_a_library_of_the_first_release_is_its_back_ends():
    node = {"name": "region", "attrs": {"func_name": "tvmgen_my_net_tvm_ext_ethos_u_main_0"}}
    assert timing._origin(node, "my_net").by == "ethos-u"


def test_demo_compares_with_stock(cli, monkeypatch):
    monkeypatch.setattr(demo_network, "_BLOCKS", ((16, 1, 3, 2),))  # stock compiles slowly

    out = cli("demo", "--seconds", "0.05").out

    assert [len(row(out, name)) for name in ("Latency, median", "memory", "Compile time")] == [
        2
    ] * 3
    stock, ours = map(int, row(out, "Layout transforms"))
    assert ours < stock
    assert float(row(out, "Largest error")[1]) < 1e-4


def test_the_demo_networks_output_depends_on_its_input():
    library = tvm_ext.build(demo_network.efficient_network(32))
    images = np.random.default_rng(0).uniform(-1, 1, (2, 1, 3, 32, 32)).astype("float32")
    first, second = (run(library, {"input": image}) for image in images)
    assert 0.01 < largest_error(first, second) < 10


def test_tune_writes_records_that_compile_reads(cli, model):
    assert cli("tune", model, "--records", "r.jsonl", "--seconds", "8").status == 0
    with Path("r.jsonl").open("a") as records:
        records.write((ROOT / "tests" / "tuning" / "records_v1.jsonl").read_text() + "damaged\n")

    result = cli("compile", model, "-o", "m.so", "--records", "r.jsonl")

    assert "Checked against" in result.out
    assert re.fullmatch(r"(tvm-ext: warning: .*r\.jsonl.*\n)+", result.err)


def test_tune_refuses_half_an_address_and_a_model_as_records(cli):
    text = models.write_relay(Path("m.rly")).read_text()
    cli("tune", "m.rly", "--records", "r", "--key", "board").fails_with("--rpc and --key")
    cli("tune", "m.rly", "--records", "m.rly").fails_with("m.rly")
    assert Path("m.rly").read_text() == text


@pytest.mark.parametrize(
    ("text", "size"), [("4096", 4096), ("256KiB", 262144), ("1.5 MB", 1500000), ("2mi", 2**21)]
)
def test_sizes_take_units(text, size):
    assert parse(["demo", "--memory-limit", text]).memory_limit == size


@pytest.mark.parametrize("flag", ["--threads", "--seconds"])
@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "many"])
def test_counts_must_be_positive(cli, flag, text):
    cli("demo", flag, text).fails_with(flag)


def test_nan_on_one_side_is_the_largest_error():
    values = np.array([1, np.nan, np.inf, -4], "float32")
    assert largest_error([values], [values]) == 0
    assert largest_error([values], [values + 1]) == 0.25
    assert largest_error([values], [np.nan_to_num(values)]) == np.inf
