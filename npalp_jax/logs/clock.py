"""Find the column that tells the time, and the tick at which it advances."""

import dataclasses

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.dates import DAY, Times, times_in
from npalp_jax.logs.options import Options, option
from npalp_jax.logs.roles import CLOCKS, Roles, matches
from npalp_jax.logs.table import Table

SAMPLE = 10_000  # ticks that a clock's usual tick is taken from
SOUNDS_LIKE_TIME = r"(.*_)?(time|date|datetime|timestamp|stamp|ts|clock|elapsed|seconds?|minutes?)(_.*)?"
COUNTS_DOWN = r".*(remain|left|to_go).*"
ROW_NUMBER = r"(.*_)?(column|unnamed|index|idx|id|row|sample|record|seq|scan|no|nr|number|n|k)(_\d+)?|"
EPOCH = 1e9  # a count of seconds since 1970 is above this


@dataclasses.dataclass(frozen=True)
class Clock:
    names: list[str]  # one column, or those of the day and of the time of day
    times: np.ndarray  # NaN where a row has none
    is_dated: bool  # then two rows with one time are simultaneous; a count of steps may have started again

    def __str__(self) -> str:
        return " and ".join(map(repr, self.names))


def find_clock(table: Table, roles: Roles, options: Options) -> Clock | None:
    """Take the given column, else one with a usual name, else one that holds dates or counts evenly."""
    if options.time is False:
        return None
    names = roles.clocks + [
        name for name in roles.unused if name not in table.costly or matches(SOUNDS_LIKE_TIME, name)
    ]
    found: dict[str, Times | None] = {}

    def times_of(name: str) -> Times | None:
        if name not in found:
            found[name] = _times(table, name, options, is_named=name in roles.clocks)
        return found[name]

    def of_kind(kind: str) -> list[tuple[str, Times]]:
        return [(name, times) for name in names if (times := times_of(name)) and times.kind == kind]

    chosen = next(
        ((n, t) for n in roles.clocks if (t := times_of(n)) and _fits_name(n, t, roles, options)), None
    )
    if chosen is None:
        dates = of_kind("date") or of_kind("time of day")
        chosen = max(dates, key=lambda entry: np.count_nonzero(np.diff(entry[1].values)), default=None)
    if chosen is None and not roles.next_state:
        unnamed = (entry for entry in of_kind("number") if entry[0] in roles.unused)
        chosen = next((entry for entry in unnamed if _counts_evenly(*entry)), None)
    if chosen is None:
        return None
    parts = [chosen]
    if chosen[1].kind == "time of day":
        parts = [entry for entry in of_kind("date") if _is_whole_days(entry[1])][:1] + parts
    elif _is_whole_days(chosen[1]):
        parts += of_kind("time of day")[:1]
    (name, times), of_day = parts[0], parts[1][1].values if len(parts) > 1 else 0
    values = times.values + of_day if len(parts) > 1 else times.values
    if times.swapped is not None:
        values = _settled(table, name, values, times.swapped + of_day)
    if times.kind == "time of day":
        values[np.isfinite(values)] = np.unwrap(values[np.isfinite(values)], period=DAY)
    is_dated = times.kind == "date" or (times.kind == "number" and values[0] > EPOCH)
    if times.kind == "number" and values.dtype.kind == "f" and not np.isfinite(values).all():
        values = _with_closing_rows(values, table.gather(roles.action[:1], slice(None)))
    clock = Clock([name for name, _ in parts], values, is_dated)
    if chosen[0] not in roles.clocks:
        table.assumptions.append(f"the time is in {clock}")
    return clock


def _times(table: Table, name: str, options: Options, is_named: bool) -> Times | None:
    column = table.cells(name) if is_named else table.peek(name)
    if column is None:
        return None
    times = times_in(column, options.day_first)
    if times is None and not is_named and not matches(SOUNDS_LIKE_TIME, name) and cells.is_text(column):
        return None
    if times is None:
        try:
            values = table.scalars(name)
        except InputError:
            values = np.full(len(table), np.nan)
        times = Times(values if values.dtype.kind == "f" else values.astype(np.int64, copy=False), "number")
    if 2 * np.count_nonzero(np.isfinite(times.values)) > len(table):
        return times
    if is_named and options.time is not None:
        raise InputError(f"{name!r} is the {option('time')}, but holds no numbers, dates or times of day")
    if is_named:
        table.assumptions.append(f"{name!r} holds no numbers or times, so it orders nothing")
    return None


def _fits_name(name: str, times: Times, roles: Roles, options: Options) -> bool:
    """A lone t may be a temperature, and a step may be a recipe's."""
    if options.time is not None or times.kind != "number":
        return True
    ticks = np.diff(times.values[:SAMPLE])
    if matches(CLOCKS[-1], name):
        return is_even(ticks) or regular_tick(np.diff(np.unique(times.values))) is not None
    return not (matches(CLOCKS[0], name) and len(roles.clocks) > 1 and 2 * (ticks == 0).sum() > len(ticks))


def _counts_evenly(name: str, times: Times) -> bool:
    start = times.values[:SAMPLE].astype(float)
    ticks = np.diff(start[np.isfinite(start)])
    if len(ticks) < 10 or matches(COUNTS_DOWN, name):
        return False
    if start[0] > EPOCH or matches(SOUNDS_LIKE_TIME, name):
        return regular_tick(abs(ticks)) is not None or regular_tick(np.diff(np.unique(start))) is not None
    # Anything else that counts might be a total or a level, so it must count exactly.
    usual = np.median(ticks)
    is_exact = (ticks * usual > 0).all() and np.isclose(ticks, usual, atol=0).mean() >= 0.75
    if is_exact and usual < 0 and matches(ROW_NUMBER, name):
        raise InputError(
            f"{name!r} counts down. If the newest row is first, pass {option('time', name)}; "
            f"if the oldest is, pass {option('time', False)}"
        )
    return bool(is_exact and usual > 0)


def _with_closing_rows(times: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Give a time to the rows that hold an episode's last state, with neither an action nor a step."""
    closing = np.isnan(times) & np.isnan(action).reshape(len(times), -1).all(axis=1)
    closing[0] = False
    return np.where(closing, np.roll(times, 1) + (regular_tick(np.diff(times)) or 1), times)


def _is_whole_days(times: Times) -> bool:
    return times.kind == "date" and not (times.values[:SAMPLE] % DAY > 0).any()


def _settled(table: Table, name: str, month_first: np.ndarray, day_first: np.ndarray) -> np.ndarray:
    """Choose the reading that leaves the file in order, and else the one whose days are closer together."""
    readings = [times[np.isfinite(month_first + day_first)] for times in (month_first, day_first)]
    disorder = [min((np.diff(times) < 0).sum(), (np.diff(times) > 0).sum()) for times in readings]
    if (readings[0].argsort(kind="stable") == readings[1].argsort(kind="stable")).all():
        is_day_first = np.ptp(readings[1]) < np.ptp(readings[0])
    elif min(disorder) == 0 < max(disorder):
        is_day_first = disorder[1] == 0
    else:
        raise InputError(
            f"the dates in {name!r} could start with the day or the month, and the order of the rows does "
            f"not tell: pass {option('day_first', True)} or {option('day_first', False)}"
        )
    table.assumptions.append(f"the dates in {name!r} start with the {'day' if is_day_first else 'month'}")
    return day_first if is_day_first else month_first


def sample(ticks: np.ndarray) -> np.ndarray:
    ticks = ticks[:: len(ticks) // SAMPLE | 1]
    return ticks[np.isfinite(ticks)]


def is_even(ticks: np.ndarray) -> bool:
    """Tell whether a clock mostly advances by one same amount."""
    ticks = sample(ticks)
    if not len(ticks):
        return False
    usual = np.quantile(ticks, 0.5, method="lower")
    return bool(usual > 0 and (abs(ticks - usual) <= usual / 4).mean() >= 0.75)


def regular_tick(ticks: np.ndarray) -> float | None:
    """Return the period of a logger that may miss any share of its rows, or None for an uneven clock."""
    ticks = sample(ticks)
    ticks = ticks[ticks > 0]
    if not len(ticks):
        return None
    if is_even(ticks):
        return float(np.quantile(ticks, 0.5, method="lower"))
    tick = np.median(ticks[ticks <= 1.5 * np.quantile(ticks, 0.05, method="lower")])
    multiples = np.round(ticks / tick)
    counts = np.unique(multiples[multiples > 0], return_counts=True)[1]
    on_grid = abs(ticks / tick - multiples) <= 0.25
    # Whatever share of the rows is lost at random, one period stays about the commonest interval.
    return float(tick) if on_grid.mean() >= 0.9 and counts[0] >= counts.max() / 2 else None
