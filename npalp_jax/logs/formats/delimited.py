"""CSV and TSV, as loggers and spreadsheets save them."""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.formats.streams import decode
from npalp_jax.logs.limits import check_size
from npalp_jax.logs.options import Options, option
from npalp_jax.logs.roles import is_usual
from npalp_jax.logs.table import Table

SEPARATORS = ",;\t| "
SAMPLE_BYTES, SAMPLE_ROWS = 1 << 20, 200
VALUES = {*cells.MISSING, "true", "false", "inf", "none"}
DECIMAL_COMMA = re.compile(
    r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?"
)  # 1,234 could be either
NUMERIC = re.compile(r"[\[(\s]*[-+]?[.,]?\d(?!/[a-z])")  # 1/s is a unit
GROUPED_BY_POINTS = re.compile(cells.GROUPED.format("[.]"))
DECIMAL_POINT = re.compile(rf"(?!{GROUPED_BY_POINTS.pattern}$)[-+]?[\d,]*\.\d+([eE][-+]?\d+)?")
SUMMARY = re.compile(
    r"(grand )?(totals?|sum|summary|avg|average|mean|median|min(imum)?|max(imum)?|std|count)\W*"
)
FOOTER_LINES = 30


class NoRows(InputError):
    def __init__(self) -> None:
        super().__init__("the log is empty: it has no rows")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Layout:
    separator: str
    names: list[str]
    score: float  # how many of the names look like names, or with no header how many cells like numbers
    title_lines: int
    has_units: bool  # in a row under the names
    lines: int  # up to the first row of data
    sample: list[list[str]]  # the rows below it


def read_delimited(text: pa.Buffer, lines: int, options: Options) -> Table:
    start = text[: min(SAMPLE_BYTES, len(text))].to_pybytes().splitlines(keepends=True)
    start = start[: SAMPLE_ROWS if len(text) <= SAMPLE_BYTES else min(SAMPLE_ROWS, max(1, len(start) - 1))]
    decoded = [decode(line) for line in start]
    if decoded and "\0" in decoded[0]:
        raise InputError(
            f"not a log in a known format. If it is UTF-16 text, pass {option('encoding', 'utf-16')}"
        )
    separators = options.separator or [mark for mark in SEPARATORS if mark == "," or mark in "".join(decoded)]
    layouts = [_layout(decoded, separator, options.by_position) for separator in separators]
    layout = max(filter(None, layouts), key=lambda layout: layout.score, default=None)
    if layout is None:
        if not any(line.strip() for line in decoded):
            raise NoRows
        raise InputError(
            f"no line names the columns: add a header, or count from 0, as in {option('state', [0, 1])}"
        )
    check_size(size=8 * lines * len(layout.names))
    decimal = options.decimal or _decimal_mark(layout.sample)
    body = text[sum(map(len, start[: layout.lines])) :]
    body, footer = _without_footer(body, layout)
    if not len(body):
        raise NoRows
    parsed = _without_empty_rows(_parse(body, layout, decimal))

    def place(row: int) -> str:
        line, _ = next(itertools.islice(_records(body, layout), row, None), ("?", None))
        return f"row {row + 1} (line {line})"

    if len(parsed) + layout.lines < lines and (row := _swallowing_row(parsed, layout)) is not None:
        raise InputError(f"row {row + 1} opens a quote that takes in the rows below it")
    columns = dict(zip(layout.names, parsed.columns, strict=True))
    kind = "TSV" if layout.separator == "\t" else "CSV"
    table = Table(kind, layout.names, lambda names: [columns[n] for n in names], place=place, decimal=decimal)
    if layout.title_lines:
        table.assumptions.append(f"the table starts on line {layout.title_lines + 1}, under a title")
    if footer:
        table.assumptions.append(
            f"the last {footer} lines are a footer" if footer > 1 else "the last line is a footer"
        )
    if layout.has_units:
        table.assumptions.append(f"line {layout.lines} holds units, and no data")
    if layout.separator not in ",\t" and not options.separator:
        table.assumptions.append(f"cells are separated by {layout.separator!r}")
    if decimal == "," and not options.decimal:
        table.assumptions.append("the decimal mark is a comma")
    return table


def _layout(lines: list[str], separator: str, by_position: bool) -> _Layout | None:
    """Take as the header the first row with the most words, among those as wide as the data."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, before = [], 0
    with contextlib.suppress(csv.Error):  # a cell too long for this module ends the sample
        for row in reader:
            if _filled(row):
                rows.append(([cell.strip() for cell in row], before, reader.line_num))
            before = reader.line_num
    if not rows:
        return None
    width = collections.Counter(len(row) for row, *_ in reversed(rows)).most_common(1)[0][0]
    filled = collections.Counter(_filled(row) for row, *_ in reversed(rows)).most_common(1)[0][0]
    numbers = [tuple(NUMERIC.match(cell) is not None for cell in row) for row, *_ in rows]
    usual = collections.Counter(reversed(numbers)).most_common(1)[0][0]
    best = None
    for place, (row, title_lines, end) in enumerate(rows):
        if numbers[place] == usual and any(usual):
            if by_position:
                break
            continue
        if row[0].startswith("#") and len(row) > 1:  # as numpy.savetxt writes it
            row = row[1:] if row[0] == "#" and len(row) > width else [row[0].lstrip("# "), *row[1:]]
        words = sum(re.match(r"[^\W\d]", cell) is not None and cell.lower() not in VALUES for cell in row)
        if _filled(row) > width and (separator == " " or width == 1):
            continue
        # A row that fits the data beats a wordier one that does not. Usual names break a tie.
        fit = 1 if filled <= _filled(row) <= width else 0.25
        score = words * fit, sum(map(is_usual, row)) if words else 0
        if words and (best is None or score > best[0]):
            best = score, place, row, title_lines, end, words
    if by_position and (best is None or _filled(best[2]) < filled):
        first = numbers.index(usual)
        # pandas names the columns of a bare array 0, 1, 2 and so on.
        first += [cell for cell in rows[first][0] if cell] == list(
            map(str, range(sum(map(bool, rows[first][0]))))
        )
        cells_read = sum(re.fullmatch(r"[-+.,\deE]+", cell) is not None for cell in rows[-1][0])
        return _Layout(
            separator=separator,
            names=[f"column {number}" for number in range(width)],
            score=cells_read,
            title_lines=rows[first][1] if 0 < first < len(rows) else 0,
            has_units=False,
            lines=rows[first - 1][2] if first else 0,
            sample=[row for row, *_ in rows[first:]],
        )
    if best is None:
        return None
    _, place, row, title_lines, end, words = best
    row = row[: _filled(row)]
    row += [""] * (width - len(row) if filled <= len(row) else 0)
    below = rows[place + 1 :]
    has_units = len(below) > 1 and _holds_units(below[0][0], below[1][0])
    return _Layout(
        separator=separator,
        names=[name or f"column {number}" for number, name in enumerate(row, 1)],
        score=words,
        title_lines=title_lines if place else 0,
        has_units=has_units,
        lines=below[0][2] if has_units else end,
        sample=[row for row, *_ in below[has_units:]],
    )


def _holds_units(row: list[str], below: list[str]) -> bool:
    """Tell whether a row has some words, and no number, where the row below has several numbers."""
    above = [cell for cell, value in zip(row, below, strict=False) if NUMERIC.match(value)]
    has_words = any(cell.lower() not in VALUES and not cell.startswith("#") for cell in above)
    return len(above) > 1 and has_words and not any(map(NUMERIC.match, above))


def _filled(row: list[str]) -> int:
    """Count a row's cells up to the last that holds anything."""
    return next((place for place in range(len(row), 0, -1) if row[place - 1].strip()), 0)


def _decimal_mark(rows: list[list[str]]) -> str | None:
    found = list(itertools.chain.from_iterable(rows))
    if any(map(DECIMAL_POINT.fullmatch, found)):
        return "."
    return "," if any(map(DECIMAL_COMMA.fullmatch, found)) else None


def _without_footer(body: pa.Buffer, layout: _Layout) -> tuple[pa.Buffer, int]:
    """Cut off last lines that hold a summary or a remark, and count them."""
    tail = body[max(0, len(body) - SAMPLE_BYTES // 16) :].to_pybytes().splitlines(keepends=True)
    starts = {row[0].lower() for row in layout.sample[: (len(layout.sample) + 1) // 2]}
    cut = count = 0
    for line in reversed(tail[1:][-FOOTER_LINES:]):
        row = next(csv.reader([line.decode(errors="replace")], delimiter=layout.separator), [])
        filled = [cell.strip().lower() for cell in row if cell.strip()]
        if filled:
            is_remark = len(filled) < min(3, len(layout.names)) and re.search(
                r"[^\W\d]{3}|^[\W_]+$", filled[0]
            )
            if filled[0] in starts or not (SUMMARY.fullmatch(filled[0]) or is_remark):
                break
        cut, count = cut + len(line), count + bool(filled)
    return body[: len(body) - cut], count


def _parse(body: pa.Buffer, layout: _Layout, decimal: str | None) -> pa.Table:
    # Columns in which a point might group thousands stay text, to be judged whole.
    unclear = {
        str(place): pa.string()
        for place, column in enumerate(itertools.zip_longest(*layout.sample, fillvalue=""))
        if decimal is None and layout.separator != "," and any(map(NUMERIC.match, column))
    }
    read = functools.partial(
        pyarrow.csv.read_csv,
        # Only an empty cell is null here, so that a row of NaN is not taken for an empty one.
        convert_options=pyarrow.csv.ConvertOptions(
            decimal_point=decimal or ".", null_values=[""], column_types=unclear
        ),
    )

    def skip_blank(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(layout.separator, "").strip() else "skip"

    names = [str(number) for number in range(len(layout.names))]
    block = max(1 << 20, 256 * sum(map(len, layout.sample[0])) if layout.sample else 0)
    reading = pyarrow.csv.ReadOptions(column_names=names, block_size=block)
    if f'{layout.separator} "'.encode() not in body[: min(SAMPLE_BYTES, len(body))].to_pybytes():
        with contextlib.suppress(pa.ArrowInvalid):
            parsing = pyarrow.csv.ParseOptions(delimiter=layout.separator, invalid_row_handler=skip_blank)
            return read(pa.BufferReader(body), reading, parsing)
    # Slower, for spaces before quotes, line breaks in cells and spare separators.
    tidy = io.StringIO()
    writer = csv.writer(tidy)
    for line, row in _records(body, layout):
        if len(row) < len(names) - _unnamed_at_end(layout) or _filled(row) > len(names):
            advice = "" if len(row) < len(names) else "; decimal commas and vectors need quotes round them"
            raise InputError(f"line {line} has {len(row)} cells, but the header has {len(names)}{advice}")
        writer.writerow((row + [""] * len(names))[: len(names)])
    if not tidy.tell():
        raise NoRows
    parsing = pyarrow.csv.ParseOptions(newlines_in_values=True)
    return read(pa.BufferReader(tidy.getvalue().encode()), reading, parsing)


def _unnamed_at_end(layout: _Layout) -> int:
    return sum(1 for _ in itertools.takewhile(re.compile(r"column \d+").fullmatch, reversed(layout.names)))


def _records(body: pa.Buffer, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that hold anything, each with its line in the file."""
    lines = io.TextIOWrapper(pa.BufferReader(body), "utf-8", errors="replace", newline="")
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    for row in reader:
        if _filled(row):
            yield layout.lines + reader.line_num, row


def _swallowing_row(table: pa.Table, layout: _Layout) -> int | None:
    """Find a cell that holds a whole row, because its quote was never closed."""
    mark = rf"\x{ord(layout.separator):02x}"
    whole_row = rf"^[^\[]*\n([^\n{mark}]*{mark}){{{min(len(layout.names) - 1, 100)}}}"
    found = [
        pc.index(pc.match_substring_regex(column, whole_row), True).as_py()
        for column in table.columns
        if cells.is_text(column)
    ]
    return min((row for row in found if row >= 0), default=None)


def _without_empty_rows(table: pa.Table) -> pa.Table:
    texts = [cells.is_text(column) for column in table.columns]
    if any(not text and not column.null_count for text, column in zip(texts, table.columns, strict=True)):
        return table
    empty = np.ones(len(table), bool)
    for text, column in zip(texts, table.columns, strict=True):
        empty &= (pc.equal(pc.utf8_trim_whitespace(column), "") if text else column.is_null()).to_numpy()
    return table.filter(~empty)
