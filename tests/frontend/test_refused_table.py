"""The page of refused operators says what the importers do."""

from testbed import refused_table
from testbed.shared_files import ROOT


def test_the_page_is_current():
    assert (ROOT / "docs" / "refused.md").read_text() == refused_table.page() + "\n"
