"""Draws each chart in docs/performance.md from the table that follows it: ``python -m benchmarks.chart``."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, ROW = 250, 340, 26


def bars_of(table):
    """A bar is named by a row's first cell, and is as long as its first share."""
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    column = next(number for number, heading in enumerate(headings) if heading.startswith("Share"))
    return [(row[0].replace("`", ""), row[column]) for row in rows]


def draw(title, bars):
    scale = WIDTH / max(1, *(float(share) for _, share in bars))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{len(bars) * ROW + 48}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="330" y="22" font-weight="bold" text-anchor="middle">{html.escape(title)}</text>',
    ]
    for number, (name, share) in enumerate(bars):
        top, length = 36 + number * ROW, round(float(share) * scale)
        colour = "#aaa" if name.startswith(("unlocked", "celery-", "bare")) else "#27a"
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="19" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{share}</text>',
        ]
    return "\n".join([*lines, "</svg>", ""])


def main():
    page = (DOCS / "performance.md").read_text()
    for title, name, table in re.findall(r"!\[(.+)\]\((.+\.svg)\)\n\n((?:\|.*\n)+)", page):
        (DOCS / name).write_text(draw(title, bars_of(table)))


if __name__ == "__main__":
    main()
