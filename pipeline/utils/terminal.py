"""Tables and progress output for the terminal."""

import re
import sys
from collections.abc import Sequence

import click


def get_progress_interval() -> float:
    """Return the seconds between a progress bar's updates, which keep a log file short."""
    return 0.2 if sys.stderr.isatty() else 20


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
