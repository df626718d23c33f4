"""Each notebook runs from top to bottom; its own assertions check the values."""

import os
import re

import nbformat
import pytest

from tutorials.store import NOTEBOOKS, executed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def test_all_seven_are_found():
    assert len(NOTEBOOKS) == 7


@each_notebook
def test_its_links_lead_somewhere(path):
    for cell in nbformat.read(path, as_version=4).cells:
        if cell.cell_type == "markdown":
            for link in re.findall(r"\]\(([^)#]+)", cell.source):
                assert (path.parent / link).exists(), link


@each_notebook
def test_it_is_stored_as_one_clean_run(path):
    """`python -m tutorials.store` makes it so."""
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]

    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs and not any(cell.metadata for cell in cells)
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr"
        assert not re.search(r"/(tmp|home|root|Users)/|site-packages", str(output))


@each_notebook
def test_it_runs(path):
    if "hf_hub_download" in path.read_text() and not os.environ.get("TVM_EXT_TEST_EVERYTHING"):
        pytest.skip("it downloads a model. Set TVM_EXT_TEST_EVERYTHING=1 to allow that.")
    assert any(cell.get("outputs") for cell in executed(path).cells)
