"""Each family of rules between two convolutions. benchmarks/layout/sweep.py runs all pairs."""

import re

import pytest

from testbed import layout_sweep, layout_table, layout_variants
from tests.support import ROOT
from tvm_ext.layout import ConvertLayout


def broken_variants(written, channels, target, families):
    image = layout_variants.Image(written, channels)
    convert = ConvertLayout({"nn.conv2d": [target, "default"]})
    broken = set()
    for name, build in (variant for family in families for variant in family(image)):
        before = layout_sweep.sandwich(image, build)
        try:
            if not layout_sweep.check(before, convert(before)):
                broken.add(name)
        except Exception as error:
            raise AssertionError(name) from error
    return broken


@pytest.mark.parametrize("family", layout_variants.FAMILIES, ids=lambda family: family.__name__)
def test_padded_channels_stay_packed_unless_the_operator_moves_them(family):
    broken = broken_variants("NHWC", 20, "NCHW8c", [family])

    moves_channels = r"\bCW?\b|lrn|flatten|shuffle|depth"
    assert {name for name in broken if not re.search(moves_channels, name)} == set()
    if family in (layout_variants.reductions, layout_variants.norms, layout_variants.elementwise):
        assert broken <= {"argmax C", "argmin CW", "group_norm C", "lrn"}


def test_whole_blocks_move_without_a_transform():
    broken = broken_variants("NHWC", 32, "NCHW8c", [layout_variants.indexing])

    cut_a_block = {"split C at 3", "slice C 3:", "slice C ::2", "pad C before"}
    assert broken == cut_a_block | {
        f"{op} C" for op in ("repeat", "take", "cumsum", "sort", "topk")
    }


def test_a_plain_layout_passes_through_all_indexing():
    assert broken_variants("NHWC", 20, "NCHW", [layout_variants.indexing]) == set()


def test_the_manual_has_the_table_of_rules():
    assert layout_table.table() in (ROOT / "docs" / "layouts.md").read_text()
