"""The report as one page. It has no script, and loads nothing."""

from importlib import resources

from tvm_ext.report import tables
from tvm_ext.report.charts import draw_arena, draw_times
from tvm_ext.report.graph_picture import draw_graph
from tvm_ext.report.markup import Markup, joined, tag
from tvm_ext.report.tables import Data, Table
from tvm_ext.support.text import spell_bytes, spell_seconds

_HEAD = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    "<title>tvm_ext report</title></head>"
)


def document(data: Data) -> str:
    return f'{_HEAD}<body style="margin:0">{fragment(data)}</body></html>\n'


def fragment(data: Data) -> Markup:
    """The page's content, with styles that touch nothing around it."""
    style = Markup(resources.files("tvm_ext.report").joinpath("page.css").read_text("utf-8"))
    changed = data["verification"] and data["verification"]["first_change"]
    return tag(
        "div",
        tag("style", style),
        tag("h1", "tvm_ext report"),
        _build(data),
        tag("p", tables.verdict(data), class_="alarm") if changed else "",
        _figures(data),
        _graph(data),
        *(_section(table) for table in (tables.region_table(data), tables.host_table(data))),
        _memory(data),
        _section(tables.copy_table(data)),
        _kernels(data),
        _section(tables.stock_kernel_table(data)),
        _section(tables.pass_table(data)),
        class_="tvm-ext-report",
    )


def _build(data: Data) -> str:
    if not (target := data["target"]):
        return ""
    tuned = "with tuning records" if data["tuning"] else "untuned"
    return tag("p", f"Built for {target['cpu']} ({target['triple']}), {tuned}.")


def _figures(data: Data) -> Markup:
    figures = {}
    if data["graph"]:
        figures["operators"] = str(sum(entry["op"] != "input" for entry in data["graph"]))
        figures["layout transforms"] = str(len(data["transforms"]))
    for key in ("regions", "kernels"):
        if data[key]:
            figures[key] = str(len(data[key]))
    if memory := data["memory"]:
        bound = spell_bytes(memory["lower_bound_bytes"])
        figures[f"arena; at least {bound}"] = spell_bytes(memory["arena_bytes"])
    if seconds := sum(kernel["seconds"] or 0 for kernel in data["kernels"]):
        figures["in kernels"] = spell_seconds(seconds)
    cards = (tag("div", tag("b", value), name) for name, value in figures.items())
    return tag("div", *cards, class_="figures")


def _graph(data: Data) -> str:
    if not data["graph"]:
        return ""
    hint = "One cell for each operator, before fusion. Click a cell to find its row."
    picture = joined(tag("h2", "Graph"), tag("p", hint), draw_graph(data["graph"]))
    return joined(picture, _section(tables.transform_table(data)))


def _memory(data: Data) -> str:
    if not (memory := data["memory"]):
        return ""
    picture = ""
    if memory["arena_bytes"]:
        hint = "Each box is a buffer, at its address for as long as it lives. Point at one."
        legend = _legend("tensor", "in-place", "workspace")
        picture = joined(tag("p", hint), legend, draw_arena(memory, len(data["kernels"])))
    return _section(tables.memory_table(data), picture)


def _kernels(data: Data) -> str:
    picture = tag("p", "tvm-ext bench MODEL --report FILE adds the time of each.")
    if any(kernel["seconds"] for kernel in data["kernels"]):
        kinds = dict.fromkeys(kernel["kind"] for kernel in data["kernels"])
        picture = joined(_legend(*kinds), draw_times(data["kernels"]))
    return _section(tables.kernel_table(data), picture)


def _legend(*kinds: str) -> Markup:
    return tag("p", *(tag("span", tag("i", class_=kind), kind) for kind in kinds), class_="legend")


def _section(table: Table, picture: str = "") -> str:
    if not table.rows:
        return ""
    styles = ["number" if table.is_numeric(c) else "words" for c in range(len(table.header))]
    rows = [
        tag("tr", *(tag(name, cell, class_=style) for cell, style in zip(row, styles, strict=True)))
        for name, row in [("th", table.header), *(("td", row) for row in table.rows)]
    ]
    return joined(
        tag("h2", table.title),
        picture,
        tag("div", tag("table", *rows), class_="scroll"),
        tag("p", table.note) if table.note else "",
    )
