"""The graph, coloured by layout and back end: a strip of all operators, and a row for each."""

from collections import Counter
from typing import Any

from tvm_ext.report.markup import Markup, joined, tag

Entry = dict[str, Any]
_ROW, _LANE, _ALL_LANES, _MARGIN = 22, 14, 130, 14
_COLUMNS = {"op": (0, 32), "type": (240, 33), "kind": (490, 16), "layer": (610, 90)}  # x, letters
_COLOURS = ("#2b7bba", "#2e9e6b", "#9467bd", "#d9a400", "#17a2b8", "#c76bb0", "#8c6d4f", "#7a9a01")
_PLAIN, _TRANSFORM = "no layout", "layout transform"


def draw_graph(entries: list[Entry]) -> Markup:
    kinds = Counter(map(_kind, entries))
    colours = {_PLAIN: "#9aa3ad", _TRANSFORM: "#e0442e"}
    others = [kind for kind, _ in kinds.most_common() if kind not in colours]
    colours.update((kind, _COLOURS[i % len(_COLOURS)]) for i, kind in enumerate(others))
    legend = [
        tag("span", tag("i", style=f"background:{colours[kind]}"), f"{kind} ({count})")
        for kind, count in kinds.most_common()
    ]
    strip = [
        tag(
            "a",
            href=f"#operator-{number}",
            title=f"{entry['op']} {entry['layer']}",
            style=f"background:{colours[_kind(entry)]}",
            tabindex="-1",
        )
        for number, entry in enumerate(entries)
    ]
    return joined(
        tag("p", *legend, class_="legend"),
        tag("div", *strip, class_="strip"),
        tag("div", _rows(entries, colours), class_="scroll"),
    )


def _kind(entry: Entry) -> str:
    if entry["backend"]:
        return f"on {entry['backend']}"
    return _TRANSFORM if entry["op"] == "layout_transform" else entry["layout"] or _PLAIN


def _lanes(entries: list[Entry]) -> list[int]:
    """A value keeps its lane down to its last reader, as a branch does in a commit graph."""
    last_reader = {source: n for n, entry in enumerate(entries) for source in entry["inputs"]}
    lanes: list[int] = []
    busy: set[int] = set()
    for number, entry in enumerate(entries):
        freed = {lanes[source] for source in entry["inputs"] if last_reader[source] == number}
        busy -= freed
        lanes.append(min(freed or set(range(len(busy) + 1)) - busy))
        if number in last_reader:
            busy.add(lanes[-1])
    return lanes


def _rows(entries: list[Entry], colours: dict[str, str]) -> Markup:
    lanes = _lanes(entries)
    pitch = min(_LANE, _ALL_LANES / (max(lanes) + 1))
    points = [(_MARGIN + lane * pitch, _MARGIN + row * _ROW) for row, lane in enumerate(lanes)]
    left = 2 * _MARGIN + max(lanes) * pitch
    edges, rows = [], []
    for number, (entry, (x, y)) in enumerate(zip(entries, points, strict=True)):
        for source in entry["inputs"]:
            top_x, top_y = points[source]
            path = f"M{top_x} {top_y}V{y - _ROW}C{top_x} {y - 6} {x} {y - _ROW + 6} {x} {y}"
            edges.append(tag("path", d=path, stroke=colours[_kind(entries[source])]))
        cells = {
            "op": entry["op"],
            "type": f"{entry['dtype']}{entry['shape']}" if entry["dtype"] else "",
            "kind": f"on {entry['backend']}" if entry["backend"] else entry["layout"] or "",
            "layer": entry["layer"],
        }
        texts = [
            tag("text", _shortened(cells[name], letters), x=left + offset, y=y + 4)
            for name, (offset, letters) in _COLUMNS.items()
        ]
        dot = tag("circle", cx=x, cy=y, r=5, fill=colours[_kind(entry)])
        rows.append(tag("g", tag("title", entry["layer"]), dot, *texts, id=f"operator-{number}"))
    offset, letters = _COLUMNS["layer"]
    width = left + offset + 7.3 * min(letters, max(len(entry["layer"]) for entry in entries))
    size = {"width": width + _MARGIN, "height": points[-1][1] + _MARGIN}
    return tag("svg", tag("g", *edges, class_="edges"), *rows, class_="graph", **size)


def _shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else "\N{HORIZONTAL ELLIPSIS}" + text[1 - letters :]
