"""The options of `npalp.read`, for every command that reads a log."""

import functools
import glob
import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from npalp_jax.cli.requirements import split
from npalp_jax.errors import InputError

LogFiles = Annotated[
    list[Path],
    typer.Argument(
        metavar="LOG...",
        help="Files, a folder or a pattern: CSV, Excel, Parquet, JSON Lines, .npz, .mat, HDF5 or Minari.",
    ),
]


def _option(kind: Any, metavar: str, text: str) -> Any:
    return Annotated[kind | None, typer.Option(metavar=metavar, help=text)]


OPTIONS = {
    "state": _option(list[str], "COLUMNS", "The state's columns, split by commas. A * matches anything."),
    "action": _option(list[str], "COLUMNS", "The action's columns."),
    "next_state": _option(list[str], "COLUMNS", "The next state's columns, in the state's order."),
    "reward": _option(str, "FORMULA", "A column, or a formula such as '-abs(angle) - 0.1 * torque**2'."),
    "terminal": _option(str, "FORMULA", "A column, a formula such as 'reward == 0', or False."),
    "timeout": _option(str, "FORMULA", "A column or a formula: the episode was cut off after this row."),
    "episode": _option(list[str], "COLUMNS", "The columns that tell episodes apart."),
    "time": _option(str, "COLUMN", "The column that orders the rows, or False for the file's order."),
    "day_first": Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read a date such as 03/04/2025.")
    ],
    "time_axis": _option(int, "AXIS", "In arrays with lanes, the axis of time: 0 or 1."),
    "time_limit": _option(int, "STEPS", "The number of steps at which episodes were cut off; 0 for none."),
    "angles": _option(list[str], "COLUMNS", "State columns that wrap: radians, or as in heading=360."),
    "jumps": _option(str, "drop|keep", "What to do where the rows do not join up."),
    "sheet": _option(str, "NAME", "The sheet of a workbook."),
    "separator": _option(str, "CHARACTER", "What separates the cells of a text table; 'tab' is a tab."),
    "decimal": _option(str, "MARK", "The decimal mark: a point or a comma."),
    "encoding": _option(str, "NAME", "The encoding of a text file; utf-8 by default."),
}


Command = Callable[..., None]


def with_reading_options(*names: str) -> Callable[[Command], Command]:
    """Put these options, or else all, in the place of a command's parameter `reading`.

    That parameter gets the ones that were given, as keywords for `read`.
    """
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=OPTIONS[name])
        for name in names or OPTIONS
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {entry.name: arguments.pop(entry.name) for entry in added}
            command(**arguments, reading=_as_keywords(**given))

        own = [entry for name, entry in inspect.signature(command).parameters.items() if name != "reading"]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {entry.name: entry.annotation for entry in [*own, *added]}
        return run

    return decorate


def matched(logs: list[Path]) -> list[Path]:
    """Return these paths, and those that the patterns among them match."""
    return [*logs, *(Path(name) for log in logs for name in glob.glob(str(log), recursive=True))]


def assumed_and_dropped(assumptions: list[str], dropped: dict[str, int]) -> dict[str, Any]:
    """Return the lines of a report that say what reading did."""
    causes = tuple(f"{count}: {why}" for why, count in dropped.items())
    return {"assumed": tuple(assumptions) or None, "dropped_rows": causes or 0}


def _as_keywords(**given: Any) -> dict[str, Any]:
    keywords = {}
    for name, value in given.items():
        if isinstance(value, list):
            value = split(value)
        elif name in ("terminal", "time") and str(value).lower() == "false":
            value = False
        elif name == "separator" and value in ("tab", "\\t"):
            value = "\t"
        if value is not None:
            keywords[name] = dict(map(_with_period, value)) if name == "angles" else value
    return keywords


def _with_period(angle: str) -> tuple[str, float]:
    name, _, period = angle.partition("=")
    try:
        return name, float(period or math.tau)
    except ValueError as error:
        raise InputError(
            f"--angles takes a column, or one with its period as in heading=360, not {angle!r}"
        ) from error
