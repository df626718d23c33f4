"""A report's data as tables of text, which the terminal and the page both show."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.console import Group
from rich.text import Text

from tvm_ext.ir.passes import PREFIX
from tvm_ext.report.verification import CHANGED, SAME, UNTOUCHED
from tvm_ext.support.text import counted, printable, spell_bytes, spell_seconds

Data = dict[str, Any]
_LETTERS_FOR_LAYERS = 50
_COUNTS = ("operators", "constants", "transforms")


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def head(self, rows: int) -> "Table":
        if (rest := len(self.rows) - rows) <= 0:
            return self
        note = f"{counted(rest, 'more row')} in the saved report. {self.note}"
        return dataclasses.replace(self, rows=self.rows[:rows], note=note.strip())

    def is_numeric(self, column: int) -> bool:
        cells = [row[column] for row in self.rows if row[column]]
        return column > 0 and 2 * sum(cell[0].isdigit() for cell in cells) > len(cells)

    def __rich__(self) -> Group:
        table = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False)
        for column, name in enumerate(self.header):
            justify = "right" if self.is_numeric(column) else "left"
            table.add_column(Text(printable(name)), justify=justify, overflow="fold")  # type: ignore[arg-type]
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        parts = (
            Text(self.title, style="bold") if self.title else None,
            table if self.rows else None,
            Text(printable(self.note)) if self.note else None,
        )
        return Group(*(part for part in parts if part is not None), "")


def printed(data: Data) -> list[Table]:
    """The passes, then each table that has something to say."""
    others = [transform_table(data), region_table(data), host_table(data), memory_table(data)]
    others.append(stock_kernel_table(data))
    if any(kernel["seconds"] is not None for kernel in data["kernels"]):
        others.append(kernel_table(data))
    return [pass_table(data, brief=True), *(table for table in others if table.rows)]


def pass_table(data: Data, *, brief: bool = False) -> Table:
    """`brief` leaves out, from a long list, the passes that changed no count."""
    passes, verified = data["passes"], data["verification"] is not None
    if brief and len(passes) > 25:
        passes = [p for p in passes if p["before"] != p["after"] or p["values"] == CHANGED]
    rows = [
        (
            "  " * entry["depth"] + entry["name"].removeprefix(PREFIX),
            "raised" if entry["seconds"] is None else f"{entry['seconds'] * 1e3:,.1f} ms",
            *(_change(entry, count) for count in _COUNTS),
            *([entry["values"] or ""] if verified else []),
        )
        for entry in passes
    ]
    notes = [verdict(data)]
    if hidden := len(data["passes"]) - len(passes):
        notes.append(f"{hidden} more changed no count.")
    for key, what in (
        ("types", "Type inference"),
        ("pieces", "Lowering and other passes on pieces"),
    ):
        if runs := data["totals"][key]["runs"]:
            notes.append(f"{what}: {counted(runs, 'run')}, {data['totals'][key]['seconds']:.2f} s.")
    header = ["Pass", "Time", *map(str.capitalize, _COUNTS), *["Values"] * verified]
    return Table("Passes", header, rows, " ".join(notes).strip() or "No pass has run." * (not rows))


def verdict(data: Data) -> str:
    if data["verification"] is None:
        return ""
    if change := data["verification"]["first_change"]:
        return f"The first pass that changes values is {change['pass']}: {change['detail']}."
    verdicts = [entry["values"] for entry in data["passes"]]
    same, rewrites = verdicts.count(SAME), len(verdicts) - verdicts.count(UNTOUCHED)
    return f"Of the passes that rewrote the module, {same} of {rewrites} kept its values" + (
        "." if same == rewrites else "; the rest could not be checked."
    )


def transform_table(data: Data) -> Table:
    rows = [
        (
            entry["layer"],
            f"{entry['from']} \N{RIGHTWARDS ARROW} {entry['to']}",
            "" if entry["size_bytes"] is None else spell_bytes(entry["size_bytes"]),
            entry["reason"],
        )
        for entry in data["transforms"]
    ]
    return Table("Layout transforms that remain", ("Layer", "Layouts", "Size", "Why"), rows)


def region_table(data: Data) -> Table:
    rows = [
        (
            str(number),
            region["target"],
            str(len(region["operators"])),
            spell_layers([operator["layer"] or operator["op"] for operator in region["operators"]]),
            spell_bytes(region["input_bytes"]),
            spell_bytes(region["output_bytes"]),
        )
        for number, region in enumerate(data["regions"])
    ]
    return Table("Regions", ("Region", "Back end", "Operators", "Layers", "In", "Out"), rows)


def host_table(data: Data) -> Table:
    groups = defaultdict(list)
    for entry in data["host_operators"]:
        groups[entry["op"], entry["reason"]].append(entry["layer"])
    rows = [(op, str(len(ls)), spell_layers(ls), reason) for (op, reason), ls in groups.items()]
    return Table("Operators that stay on the host", ("Operator", "Count", "Layers", "Why"), rows)


def memory_table(data: Data) -> Table:
    rows, note = [], ""
    if memory := data["memory"]:
        parts = {
            "arena": "Arena",
            "lower_bound": "Its lower bound",
            "external": "Buffers of regions",
            "input": "Inputs",
            "output": "Outputs",
            "weight": "Weights",
        }
        rows = [(name, spell_bytes(memory[f"{key}_bytes"])) for key, name in parts.items()]
        if peak := memory["peak"]:
            note = f"The peak is at {spell_layers(peak['layers']) or peak['node']}."
    return Table("Memory", ("Part", "Size"), rows, note)


def copy_table(data: Data) -> Table:
    rows = [
        (
            spell_layers(copy["layers"]) or copy["node"],
            spell_bytes(copy["size_bytes"]),
            copy["reason"],
        )
        for copy in (data["memory"]["copies"] if data["memory"] else ())
    ]
    return Table("Copies that remain", ("Layers", "Size", "Why"), rows)


def kernel_table(data: Data) -> Table:
    """The slowest first, or in the order of running if none was timed."""
    total = sum(kernel["seconds"] or 0 for kernel in data["kernels"])
    rows = [
        (spell_layers(kernel["layers"]), kernel["name"])
        + ((spell_seconds(seconds), f"{seconds / total:.1%}") if total else ())
        + (kernel.get("by", ""),)
        for kernel in sorted(data["kernels"], key=lambda kernel: -(kernel["seconds"] or 0))
        for seconds in [kernel["seconds"] or 0]
    ]
    return Table("Kernels", ("Layers", "Kernel", *(("Time", "Share") if total else ()), "By"), rows)


def stock_kernel_table(data: Data) -> Table:
    groups = defaultdict(list)
    for kernel in data["kernels"]:
        if reason := kernel.get("reason"):
            groups[reason].append(kernel)
    rows = [
        (
            spell_layers([kernel["name"] for kernel in kernels]),
            str(len(kernels)),
            spell_layers([layer for kernel in kernels for layer in kernel["layers"]]),
            reason,
        )
        for reason, kernels in groups.items()
    ]
    return Table("Kernels that are TVM's", ("Kernel", "Count", "Layers", "Why"), rows)


def spell_layers(layers: Sequence[str]) -> str:
    names = list(dict.fromkeys(filter(None, layers)))
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= _LETTERS_FOR_LAYERS:
        shown += 1
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if names[shown:] else "")


def _change(entry: Data, count: str) -> str:
    before, after = entry["before"][count], (entry["after"] or entry["before"])[count]
    return str(before) if before == after else f"{before} \N{RIGHTWARDS ARROW} {after}"
