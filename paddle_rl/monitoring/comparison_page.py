"""Comparisons as one page without scripts, and as figures for programs."""

import json
from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path

from paddle_rl.monitoring.comparison import Comparison, Measure, Pair
from paddle_rl.monitoring.conversations import speeches
from paddle_rl.monitoring.files import Row, write_whole
from paddle_rl.monitoring.report import clipped

FORMAT_VERSION = 1
PAGE, FIGURES = "comparison.html", "comparison.json"
_PROMPTS = 100  # won, and lost, in each comparison
_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Paddle RL comparison</title>
<style>{style}.sides {{ display: grid; gap: 10px; grid-template-columns: 1fr 1fr; margin-top: 8px; }}</style>
</head>
<body><main><h1>Comparison</h1>
{body}
</main></body>
</html>
"""


def write_comparisons(comparisons: Sequence[Comparison], folder: Path) -> Path:
    """Returns the page."""
    figures = {"format_version": FORMAT_VERSION, "comparisons": [one.figures() for one in comparisons]}
    write_whole(folder / FIGURES, json.dumps(figures, indent=1).encode() + b"\n")
    style = resources.files("paddle_rl.monitoring").joinpath("report.css").read_text(encoding="utf-8")
    page = _PAGE.format(style=style, body="\n".join(map(_section, comparisons)))
    write_whole(folder / PAGE, page.encode(errors="replace"))
    return folder / PAGE


def _section(comparison: Comparison) -> str:
    figures, verdict, counts = map(escape, comparison.sentences())
    parts = [f'<h2>{escape(comparison.title())}</h2><div class="card"><h3>{verdict}</h3>{figures}<br>{counts}</div>']
    for outcome, pairs in ("Won", comparison.won), ("Lost", comparison.lost):
        if pairs:
            title = f"{outcome}: {len(pairs)}" + (f", of which the first {_PROMPTS}" if len(pairs) > _PROMPTS else "")
            cards = "\n".join(_card(pair, comparison) for pair in pairs[:_PROMPTS])
            parts.append(f'<details><summary>{title}</summary><div class="stack">{cards}</div></details>')
    return "\n".join(parts)


def _card(pair: Pair, comparison: Comparison) -> str:
    row, measure = pair.first[0], comparison.measure
    label = "" if row["label"] is None else f"<small>Label</small>{_text(row['label'])}"
    sides = zip((comparison.first, comparison.second), pair, pair.means(measure), strict=True)
    responses = "".join(_side(name, rows, mean, measure) for name, rows, mean in sides)
    return f'<div class="card">{_text(row["question"])}{label}<div class="sides">{responses}</div></div>'


def _side(name: str, rows: Sequence[Row], mean: float, measure: Measure) -> str:
    row = rows[0]
    kind = {True: "right", False: "wrong", None: ""}[row["correct"]]
    score = f"reward {mean:.3g}" if measure == "reward" else kind
    if len(rows) > 1:
        score = f"{measure} {mean:.3g} over {len(rows)} responses, of which this is the first"
    said = _text(row["response"])
    if "messages" in row:
        said = "".join(f"<small>{escape(one.speaker)}</small>{_text(one.text)}" for one in speeches(row))
    return f'<div class="response {kind}"><small>{escape(name)}: {score}</small>{said}</div>'


def _text(text: str) -> str:
    return f"<pre>{escape(clipped(text) or '')}</pre>"
