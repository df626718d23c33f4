import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from tests.report import graphs
from tests.support import unavailable
from tvm_ext.report.graph_picture import _lanes

# Runs in a page around the report, whose own policy forbids scripts.
PROBE = """<script>onload = () => {
  const sizes = s => [...document.querySelectorAll(s)].map(e => e.getBoundingClientRect())
    .filter(box => box.width > 0 && box.height > 0).length;
  document.body.textContent = JSON.stringify({
    dots: sizes(".graph circle"), buffers: sizes(".arena rect"), bars: sizes(".times rect"),
    foreign: document.querySelectorAll(".tvm-ext-report :is(script, img)").length,
    overflows: document.documentElement.scrollWidth > innerWidth,
    named: document.body.innerText.includes('<script>document.title="x"<' + "/script>"),
  }).replaceAll('"', "'");
}</script>"""


@pytest.fixture(scope="module")
def report():
    report, _ = graphs.built_report()
    graphs.add_times(report)
    return report


def test_the_page_has_no_script_and_loads_nothing(report, tmp_path):
    tags, links = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            links.extend(value for key, value in attributes if key in ("src", "href"))

    report.save(tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text()
    Reader().feed(text)

    assert not tags & {"script", "img", "link", "iframe"}
    assert links and all(link.startswith("#") for link in links)
    assert "url(" not in text and report._repr_html_() in text


def test_chromium_draws_three_pictures_and_keeps_names_as_text(report, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium is not installed")
    page = tmp_path / "r.html"
    page.write_text(f'<!doctype html><meta charset="utf-8">{PROBE}{report._repr_html_()}')
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(f"--user-data-dir={tmp_path / 'profile'}", "--window-size=900,700", "--dump-dom"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]

    dom = subprocess.run(
        [chromium, *flags, page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout

    data = report.to_dict()
    assert json.loads(dom.split("<body>")[1].split("</body>")[0].replace("'", '"')) == {
        "dots": len(data["graph"]),
        "buffers": sum(buffer["home"] == "arena" for buffer in data["memory"]["buffers"]),
        "bars": len(data["kernels"]),
        "foreign": 0,
        "overflows": False,
        "named": True,
    }


def test_a_skip_connection_keeps_its_lane_free():
    entries = [{"inputs": inputs} for inputs in ([], [0], [1], [0, 2], [3])]
    assert _lanes(entries) == [0, 1, 1, 0, 0]
