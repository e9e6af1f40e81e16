"""Turn the output of `compare.py --json` into Markdown tables and an SVG chart."""

import argparse
import json
import re
from pathlib import Path

from contenders import FLOOR, OURS, THREADED_FLOOR
from works import FIGURES

NAMES = {
    FLOOR: "No agent (floor)",
    THREADED_FLOOR: "Floor on a thread",
    OURS: "agents_sync",
    "pydantic_ai": "pydantic-ai",
    "openai_agents": "OpenAI Agents SDK",
    "langgraph": "LangGraph",
    "agno": "Agno",
}
CHARTED = ["token", "turn", "cold", "crowd.late", "crowd.memory", "stored.time"]
SMALL = "A small run: its figures only show that the benchmark works."

# An image cannot know the colour of the page, which need not follow the system's scheme.
# So the chart brings its own background, and is readable whichever scheme it is given.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.strong { font-weight: 600 }
.page { fill: #fff; stroke: #d0d7de }
.peer { fill: #8c959f } .ours { fill: #0969da } .floor { fill: #d0d7de }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117; stroke: #30363d }
  .peer { fill: #768390 } .ours { fill: #4493f8 } .floor { fill: #444c56 }
}
"""
_MARGIN, _PANEL_WIDTH, _PANEL_HEIGHT, _ROW, _LABEL, _BAR = 20, 410, 198, 22, 146, 190


def number(value):
    """Three significant digits, or all of the whole ones."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def heading(figure):
    return "{} ({})".format(*FIGURES[figure])


def figure_rows(figures):
    present = [name for name in NAMES if any(name in row for row in figures.values())]
    yield ["Lower is better", *(NAMES[name] for name in present)]
    for figure in FIGURES:
        if row := figures.get(figure):
            yield [heading(figure), *(number(row[c]) if c in row else "–" for c in present)]


def target_rows(targets):
    yield ["Target", "Ratio", "Aim", "Measured", "Spread", "Verdict"]
    for target in targets:
        label, unit = FIGURES[target["figure"]]
        ratio, suffix = "–", f" {unit}"
        if target["rival"]:
            pair = ["ours", NAMES[target["rival"]]]
            ratio, suffix = " / ".join(pair if target["at_most"] else pair[::-1]), "×"
        aim = f"{'≤' if target['at_most'] else '≥'} {target['target']:g}{suffix}"
        verdict = "met" if target["met"] else "missed"
        spread = "–".join(map(number, target["spread"]))
        yield [label, ratio, aim, number(target["value"]) + suffix, spread, verdict]


def table(rows):
    """Markdown that is also aligned as plain text."""
    head, *body = rows
    widths = [max(3, *map(len, column)) for column in zip(head, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {' | '.join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])} |"
        for first, *rest in (head, rule, *body)
    )


def text(results):
    method = results["method"]
    peers = "".join(f", {NAMES[name]} {each}" for name, each in method["versions"].items())
    parts = [
        method["small"] and SMALL,
        table(figure_rows(results["figures"])),
        results["targets"] and table(target_rows(results["targets"])),
        f"Medians over {method['repeat']} repeats, on {method['system']} "
        f"with {method['cores']} cores. Python {method['python']}{peers}.",
    ]
    return "\n\n".join(filter(None, parts))


def panel(figure, row, left, top):
    yield f'<text class="strong" x="{left}" y="{top + 13}">{heading(figure)}</text>'
    for place, name in enumerate(sorted(row, key=row.get)):
        x, y = left + _LABEL, top + 24 + place * _ROW
        width = max(1.5, _BAR * row[name] / max(row.values()))
        kind = {OURS: "ours", FLOOR: "floor", THREADED_FLOOR: "floor"}.get(name, "peer")
        label = f'<text y="{y + 12}"' + (' class="strong"' if name == OURS else "")
        yield f'{label} x="{x - 8}" text-anchor="end">{NAMES[name]}</text>'
        yield f'<rect class="{kind}" x="{x}" y="{y}" width="{width:.1f}" height="15"/>'
        yield f'{label} x="{x + width + 6:.1f}">{number(row[name])}</text>'


def chart(results):
    """A panel of bars for each figure, from zero, on a linear scale of its own."""
    charted = [figure for figure in CHARTED if figure in results["figures"]]
    width = 2 * (_MARGIN + _PANEL_WIDTH)
    height = 2 * _MARGIN + (len(charted) + 1) // 2 * _PANEL_HEIGHT + 8
    note = SMALL if results["method"]["small"] else "Lower is better. Each panel has its own scale."
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}">',
        "<title>agents_sync beside its peers</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="page" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6"/>',
    ]
    for place, figure in enumerate(charted):
        left, top = _MARGIN + place % 2 * _PANEL_WIDTH, _MARGIN + place // 2 * _PANEL_HEIGHT
        lines += panel(figure, results["figures"][figure], left, top)
    lines.append(f'<text x="{_MARGIN}" y="{height - _MARGIN}">{note}</text>')
    return "\n".join([*lines, "</svg>\n"])


def fill(page, results):
    """Put the tables in a Markdown page, in place of what is between its two marks."""
    marked = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    new, found = marked.subn(lambda _: f"\n{text(results)}\n\n", page.read_text(encoding="utf-8"))
    if not found:
        raise SystemExit(f"{page} lacks <!-- results --> and <!-- end of results -->.")
    page.write_text(new, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--svg", type=Path, help="where to write the chart")
    parser.add_argument("--page", type=Path, help="a Markdown page whose tables to replace")
    args = parser.parse_args()
    results = json.loads(args.results.read_bytes())
    if args.svg:
        args.svg.write_text(chart(results), encoding="utf-8")
    if args.page:
        fill(args.page, results)
    print(text(results))


if __name__ == "__main__":
    main()
