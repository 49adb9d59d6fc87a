"""From a column of numbers, dates or times of day to one number for each row."""

import contextlib
import dataclasses
import warnings
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.options import option

DAY = 86_400
SAMPLE = 1000  # cells that tell whether a column holds dates
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# pandas takes 50 microseconds over a date of unknown form, so it is given only the distinct days.
STAMP = (
    r"(?i)^(?P<day>.*?)(?:(?:^|[\s,_T-]+)(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,:](?P<part>\d+))?)?"
    r"\s*(?:(?P<half>[ap])\.?m\b\.?)?\s*[a-z]*(?P<rest>[-+\s]?[\d:]*)[\sa-z]*)?$"
)
DATE = r"(?i)\d[-/. ]+\d+[-/.]\s*\d|\d.*[a-z]{3}.*\d|[a-z]{3}.*\d\D+\d|^\d{8}[ T_]"
DAY_AND_MONTH = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)\D*)?(?P<first>\d\d?)[-/. ]+(?P<second>\d\d?)[-/. ]+\d"
)


@dataclasses.dataclass(frozen=True)
class Times:
    values: np.ndarray  # in seconds, unless plain numbers; NaN where a cell holds no time
    kind: Literal["number", "date", "time of day"]
    swapped: np.ndarray | None = None  # the same with day first, where the cells allow both


def times_in(column: Cells, day_first: bool | None) -> Times | None:
    """Return the dates or times of day in a column, or None if most cells hold neither."""
    if isinstance(column, np.ndarray):
        return None
    if cells.is_text(column):
        start = cells.words(column[:SAMPLE]).drop_null()[:16]
        if not _holds(start, rf"{DATE}|\d:\d\d").any() or not _from_text(start, None):
            return None
        text = cells.words(column)
        with contextlib.suppress(pa.ArrowInvalid):
            start.cast(pa.timestamp("ns"))  # a failed cast is slow, so try a few cells first
            return times_in(text.cast(pa.timestamp("ns")), day_first)
        return _from_text(text, day_first)
    kind = column.type
    if pa.types.is_date(kind):
        return times_in(column.cast(pa.timestamp("s"), safe=False), day_first)
    if not pa.types.is_temporal(kind):
        return None
    counts = cells.to_numbers(column.cast(pa.int32() if kind.bit_width == 32 else pa.int64()))[0]
    if pa.types.is_duration(kind):
        return Times(counts, "number")
    return Times(counts / PER_SECOND[kind.unit], "time of day" if pa.types.is_time(kind) else "date")


def _from_text(text: pa.Array, day_first: bool | None) -> Times | None:
    if not _holds(text[:16], ":").any():  # as in 20250312T180000 and 2025-03-12_18-00-00
        text = pc.replace_substring_regex(text, r"(\d[ _T]\d\d)[.-]?(\d\d)[.-]?(\d\d)Z?$", r"\1:\2:\3")
    day, *digits, half, rest = pc.extract_regex(text, STAMP).flatten()
    digits[-1] = pc.binary_join_element_wise(pa.scalar("0", text.type), digits[-1], pa.scalar(".", text.type))
    hours, minutes, seconds, fraction = (
        cells.to_numbers(pc.if_else(pc.equal(part, ""), None, part).cast(pa.float64()))[0] for part in digits
    )
    if (twelve := _holds(half, "[ap]")).any():
        hours = np.where(twelve, hours % 12 + 12 * _holds(half, "p"), hours)
    of_day = 3600 * hours + 60 * minutes + np.nan_to_num(seconds) + np.nan_to_num(fraction)

    days = pc.dictionary_encode(pc.binary_join_element_wise(day, rest, pa.scalar(" 00:00 ", text.type)))
    found = [
        cells.to_numbers(pa.array(midnights).take(days.indices))[0] + np.nan_to_num(of_day)
        for midnights in _midnights(days.dictionary, day_first)
    ]
    if 2 * np.isfinite(found[0]).sum() > len(text):
        return Times(found[0], "date", *found[1:])
    return Times(of_day, "time of day") if 2 * np.isfinite(of_day).sum() > len(text) else None


def _holds(text: pa.Array, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(text, pattern, ignore_case=True)
    return np.asarray(found.fill_null(False))


def _midnights(days: pa.Array, day_first: bool | None) -> list[np.ndarray]:
    """Return when each day starts: in one reading, or in two if day and month could be swapped."""
    first, second = (cells.to_numbers(part)[0] for part in pc.extract_regex(days, DAY_AND_MONTH).flatten())
    could_be = (np.minimum(first, second) <= 12) & (np.maximum(first, second) <= 31)
    orders = [order for order, month in ((False, first), (True, second)) if not (month[could_be] > 12).any()]
    if not orders or (day_first is not None and day_first not in orders):
        example = days[int((could_be & ((second if day_first else first) > 12)).argmax())].as_py()
        cause = f"does not fit {option('day_first', day_first)}" if orders else "and others differ in order"
        raise InputError(f"the date {example.partition(' 00:00')[0]!r} {cause}: day and month are mixed up")
    if day_first is not None or not (first != second)[could_be].any():
        orders = [bool(day_first)]
    is_date = pa.array(_holds(pc.replace_substring_regex(days, " 00:00 ([-+].*)?", " "), DATE))
    text = pc.if_else(is_date, pc.utf8_rtrim_whitespace(days), None).to_pandas()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about each cell that is no date
        parsed = [
            pd.to_datetime(text, format="mixed", dayfirst=order, errors="coerce", utc=True)
            for order in orders
        ]
    return [(dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy() for dates in parsed]
