"""What the command prints. Text from files and arguments is shown as text, never as terminal codes."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def as_cell(text: str) -> str:
    """Keep a spreadsheet from taking text for a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def print_error(message: str, status: int = 1) -> int:
    print(f"npalp: error: {printable(' '.join(message.split()))}", file=sys.stderr)
    return status


def print_report(report: Mapping[str, Any], as_json: bool) -> None:
    """Print named results as one JSON object, or as two columns."""
    if as_json:
        print(json.dumps(_with_nulls(report), allow_nan=False))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in report.items():
        if value is not None:
            table.add_row(name.replace("_", " "), Text(_formatted(value)))
    Console().print(table)


def _formatted(value: Any) -> str:
    if isinstance(value, tuple):  # a line each
        return "\n".join(map(_formatted, value))
    if isinstance(value, list):
        return ", ".join(map(_formatted, value))
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {name: _with_nulls(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
