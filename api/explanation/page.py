"""One HTML file that needs no network. Whatever the user has named reaches it only as text."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources

from .picture import picture
from .summary import Summary
from .text import as_html, printable

_ROWS_SHOWN = 25
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>{name} - wholestep</title>
<style>{style}</style>
</head>
<body>
<header>
<h1>{name}</h1>
<nav><a href="#summary">Summary</a><a href="#graph">Graph</a><a href="#code">IR and code</a></nav>
</header>
<section id="summary">{summary}</section>
<section id="graph" hidden>
<div class="tools">
<input id="search" type="search" aria-label="Search"
  placeholder="Find a module, line, op or tensor">
<output id="matches"></output>
<button id="slowest">Slowest</button><button id="collapse">Collapse all</button>
<button id="zoom-out" aria-label="Zoom out">-</button>
<button id="zoom-in" aria-label="Zoom in">+</button>
</div>
<div id="canvas"></div>
<aside id="details"></aside>
</section>
<section id="code" hidden>
<div class="tools"><select id="stage" aria-label="Stage"></select></div>
<div id="listing"></div>
</section>
<script id="data" type="application/json">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def page(report: Summary) -> str:
    data = picture(report.profiles)
    listings = [*report.passes, *([("generated code", report.code)] if report.code else [])]
    data["listings"] = listings
    files = resources.files(__package__)
    script = "".join(files.joinpath(x).read_text("utf-8") for x in ("layout.js", "page.js"))
    return _PAGE.format(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        name=html.escape(printable(report.name)),
        style=files.joinpath("page.css").read_text("utf-8"),
        summary=as_html(report, _ROWS_SHOWN),
        # With no "<" in it, nothing in the data can close the element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
    )
