"""Run the notebooks, and store them with their outputs: python -m tutorials.store [NOTEBOOK...]"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tvm_ext.support.files import replacing

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs, less the logs, times and folders of this run."""
    notebook = nbformat.read(path, as_version=4)
    metadata = dict(notebook.metadata)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        checkout = str(Path(__file__).resolve().parents[1])
        client.execute(cwd=folder, env={**os.environ, "TMPDIR": folder, "PYTHONPATH": checkout})
    notebook.metadata = metadata
    scratch = re.compile(re.escape(folder) + r"/\w+/")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            kept = [output for output in cell.outputs if output.get("name") != "stderr"]
            cell.outputs = nbformat.from_dict(json.loads(scratch.sub("", json.dumps(kept))))
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        notebook = executed(path)
        with replacing(path) as partial:
            nbformat.write(notebook, partial)
        print(f"Stored {path.name}.")
