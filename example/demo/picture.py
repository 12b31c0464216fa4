"""Saves the demo's report as a picture. ``make demo ARGS="--svg docs/demo.svg"`` makes the one in the README."""

import html
import re
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

_CELL, _LINE, _MARGIN = 8.4, 19, 16


def save(report, path):
    """`report` is text with a terminal's colour codes."""
    lines, console = Text.from_ansi(report.rstrip()).split(allow_blank=True), Console()
    width, height = max(map(len, lines)) * _CELL + 2 * _MARGIN, len(lines) * _LINE + 2 * _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" font-family="monospace"'
        ' font-size="14" fill="#c9d1d9">',
        '<rect width="100%" height="100%" rx="6" fill="#0d1117"/>',
    ]
    for number, line in enumerate(lines):
        # Each piece has its own place and length, so that the columns line up in any font.
        for piece in re.finditer(r"([-#.>|X])\1*|\w+[,:]?(?: \w+[,:]?)*|\S+", line.plain):
            style = line.get_style_at_offset(console, piece.start())
            look = f' fill="{style.color.get_truecolor(MONOKAI).hex}"' if style.color else ""
            look += ' font-weight="bold"' if style.bold else ""
            place = f'x="{_MARGIN + piece.start() * _CELL:.0f}" y="{_MARGIN + 14 + number * _LINE}"'
            parts.append(f'<text {place} textLength="{len(piece[0]) * _CELL:.0f}"{look}>{html.escape(piece[0])}</text>')
    Path(path).write_text("\n".join([*parts, "</svg>\n"]))
