import codecs
import json
import warnings
from pathlib import Path

import pytest

import tvm_ext
from tests.tuning.networks import convolution
from tvm_ext.tuning import records
from tvm_ext.tuning.records import Machine, Trial, Verdict

FIXTURE = Path(__file__).with_name("records_v1.jsonl")
TEXT = FIXTURE.read_bytes()
MACHINE = Machine("x86_64 haswell", 1)
TRIAL = Trial({"kind": "dense"}, (("pixels", 3),), (("pixels", 4),), 0.5, 1.0)


def read(tmp_path, text):
    (tmp_path / "records.jsonl").write_bytes(text)
    return records.read(tmp_path / "records.jsonl", MACHINE.cpu)


def test_version_1_steers_a_build():
    found = [record for _, record in records.read(FIXTURE, MACHINE.cpu)]
    assert [type(record) for record in found] == [Verdict, *[Trial] * 4, Verdict]
    assert found[1].error == "it hung" and found[2].ratio == 0.5

    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    tuned = tvm_ext.build(convolution(), target, records=FIXTURE)

    # The record asks for Winograd's 2x2 tiles, which store 16 values for each 3x3 filter.
    assert [array.numpy().size for array in tuned.params.values()] == [32 * 16 * 16]


def test_what_is_written_is_version_1(tmp_path):
    for machine, record in records.read(FIXTURE, MACHINE.cpu):
        records.append(tmp_path / "copy.jsonl", machine, record)
    assert (tmp_path / "copy.jsonl").read_bytes() == TEXT


@pytest.mark.parametrize(
    "text",
    [
        codecs.BOM_UTF8 + TEXT,
        TEXT.replace(b"\n", b"\r\n"),
        TEXT.replace(b"\n", b"  \n\n"),
        TEXT.rstrip(),
        TEXT.replace(b'"cpu"', b'"note": "new fields are ignored", "cpu"'),
        b"\n".join(json.dumps(json.loads(x), sort_keys=True).encode() for x in TEXT.splitlines()),
    ],
    ids=["bom", "crlf", "blank lines", "no last newline", "new field", "sorted keys"],
)
def test_other_spellings_mean_the_same(tmp_path, text):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert read(tmp_path, text) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"}, ", b"\xff\0"),
        (b'"seconds": 1e-05', b'"seconds": NaN'),
        (b'"seconds": 1e-05', b'"seconds": -1'),
        (b'"untuned_seconds": 2e-05', b'"untuned_seconds": 0'),
        (b'"winograd": 2', b'"winograd": "2"'),
        (b'"threads": 1', b'"threads": null'),
        (b'"workload"', b'"work"'),
    ],
)
def test_a_damaged_line_is_skipped(tmp_path, old, new):
    lines, whole = TEXT.splitlines(), read(tmp_path, TEXT)
    lines[2] = lines[2].replace(old, new)

    with pytest.warns(UserWarning, match="skipped damaged line 3"):
        assert read(tmp_path, b"\n".join(lines)) == whole[:2] + whole[3:]


@pytest.mark.parametrize("length", [5, 60, len(TEXT) - 9])
def test_a_cut_line_does_not_swallow_the_next(tmp_path, length):
    file = tmp_path / "records.jsonl"
    with pytest.warns(UserWarning, match="damaged"):
        before = read(tmp_path, TEXT[:length])
        records.append(file, MACHINE, TRIAL)
        assert records.read(file, MACHINE.cpu) == [*before, (MACHINE, TRIAL)]


def test_a_later_version_is_not_guessed_at(tmp_path):
    with pytest.warns(UserWarning, match="later tvm_ext"):
        assert read(tmp_path, TEXT.replace(b'records": 1', b'records": 2')) == []


def test_unreadable_files(tmp_path):
    with pytest.raises(tvm_ext.Error, match="Save it as UTF-8"):
        read(tmp_path, TEXT.decode().encode("utf-16"))
    with pytest.raises(tvm_ext.Error, match=r"missing\.jsonl: cannot read the records"):
        tvm_ext.build(convolution(), records=tmp_path / "missing.jsonl")
