"""The public face of a report."""

import io
import json
import os
from pathlib import Path
from typing import Any

import tvm
from rich.console import Console, Group

from tvm_ext.report import page, tables
from tvm_ext.report.recorder import Recorder
from tvm_ext.support.errors import Error
from tvm_ext.support.files import replacing

_ROWS_PRINTED = 25


class Report(tvm.instrument.PassInstrument):
    """A pass instrument that records what each pass did, ours or TVM's, and why.

        with tvm.transform.PassContext(opt_level=3, instruments=[report := tvm_ext.Report()]):
            library = tvm_ext.build(mod)
        print(report)

    Args:
        verify: Run the module after each pass, and name the first that changes its values.
    """

    def __init__(self, *, verify: bool = False) -> None:
        # TVM holds the recorder's methods. Were they our own, no report could ever be freed.
        self._recorder = recorder = Recorder(verify=verify)
        self.__init_handle_by_constructor__(
            tvm.ir._ffi_instrument_api.PassInstrument, "tvm_ext.Report",
            recorder.enter, recorder.exit, None, recorder.before, recorder.after,
        )  # fmt: skip

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, in the versioned format of docs/report.md."""
        return json.loads(json.dumps(self._recorder.summary()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to `path`: the data for a .json file, one offline page for .html."""
        check_name(path)
        data = self.to_dict()
        as_json = Path(path).suffix.lower() == ".json"
        text = json.dumps(data, indent=1) + "\n" if as_json else page.document(data)
        with replacing(path) as scratch:
            scratch.write_text(text, encoding="utf-8")

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=110, force_jupyter=False, color_system=None).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    __repr__ = __str__

    def __rich__(self) -> Group:
        return Group(*(table.head(_ROWS_PRINTED) for table in tables.printed(self.to_dict())))

    def _repr_html_(self) -> str:
        return page.fragment(self.to_dict())


def check_name(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".html", ".htm", ".json"):
        raise Error(f"{path}: a report is a page or JSON. End its name in .html or .json.")
