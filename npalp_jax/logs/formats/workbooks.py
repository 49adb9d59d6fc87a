"""Spreadsheets. A sheet is written as CSV, so that titles, units and footers are found in one way."""

import csv
import io
import re
import zipfile
from pathlib import Path

import pyarrow as pa
import python_calamine

from npalp_jax.errors import InputError
from npalp_jax.logs.limits import check_size
from npalp_jax.logs.options import option

CELL_BYTES = 64  # calamine holds every cell up to a sheet's last, the empty ones too


def check_workbook(archive: zipfile.ZipFile) -> None:
    """Refuse a workbook that is over the limits by its own headers."""
    check_size(size=sum(member.file_size for member in archive.infolist()))
    for name in archive.namelist():
        if name.startswith("xl/worksheets/"):
            with archive.open(name) as sheet:
                last = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', sheet.read(4096))
            if last:
                columns = sum((letter - ord("@")) * 26**place for place, letter in enumerate(last[1][::-1]))
                check_size(size=CELL_BYTES * columns * int(last[2]))


def as_text(path: Path, wanted: str | None) -> tuple[pa.Buffer, int, str]:
    """Return the sheet that holds the log, its number of lines, and its name."""
    try:
        with path.open("rb") as file, python_calamine.load_workbook(file) as book:
            names = [name for name in book.sheet_names if wanted is None or name.lower() == wanted.lower()]
            if not names:
                raise InputError(f"there is no sheet {wanted!r}, only {book.sheet_names}")
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    except python_calamine.CalamineError as error:
        raise InputError(f"the workbook is damaged, or has a password: {error}") from error
    longest = max(sheets, key=lambda sheet: sheet.height)
    if len(long := [sheet.name for sheet in sheets if sheet.height > longest.height / 10]) > 1:
        raise InputError(f"the sheets {long} could each be the log: choose with {option('sheet')}")
    text = io.StringIO()
    # A workbook has no integers, and 2.0 would make the action a float.
    csv.writer(text).writerows(
        [int(cell) if type(cell) is float and abs(cell) < 2**53 and cell % 1 == 0 else cell for cell in row]
        for row in longest.to_python(skip_empty_area=False)
    )
    return pa.py_buffer(text.getvalue().encode()), longest.total_height + 1, longest.name
