"""Draws docs/throughput.svg from the throughput table in docs/performance.md: ``python -m benchmarks.chart``."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, WIDTH, ROW = 240, 360, 26


def main():
    section = (DOCS / "performance.md").read_text().partition("## Throughput")[2].partition("\n## ")[0]
    bars = re.findall(r"^\| ([^|]+) \| \d+ \| ([\d.]+) \|", section, re.MULTILINE)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{len(bars) * ROW + 48}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="22" font-weight="bold">Tasks a second, as a share of an unlocked task\'s</text>',
    ]
    for number, (name, share) in enumerate(bars):
        top, length = 36 + number * ROW, round(float(share) * WIDTH)
        colour = "#27a" if "dblock" in name else "#aaa"
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="19" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6}" y="{top + 14}">{share}</text>',
        ]
    (DOCS / "throughput.svg").write_text("\n".join([*lines, "</svg>", ""]))


if __name__ == "__main__":
    main()
