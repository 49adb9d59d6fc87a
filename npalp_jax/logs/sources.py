"""Tell a log's format from its content, and hand it to that reader."""

import contextlib
import csv
import dataclasses
import lzma
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import pyarrow as pa

from npalp_jax.errors import InputError
from npalp_jax.logs.formats import (
    archives,
    delimited,
    frames,
    hdf5,
    json_lines,
    matlab,
    minari,
    streams,
    workbooks,
)
from npalp_jax.logs.formats.parts import Parts, files_of
from npalp_jax.logs.limits import PICKLE_ADVICE, Budget
from npalp_jax.logs.options import Options
from npalp_jax.logs.table import Table

PICKLE_ENDINGS = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
# What the libraries raise on a file that is cut off or corrupt.
DAMAGE = (
    *(OSError, EOFError, KeyError, RuntimeError, ValueError, TypeError, OverflowError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, csv.Error, tokenize.TokenError, pa.ArrowException),
)


@contextlib.contextmanager
def opened(source: Any, options: Options) -> Iterator[Table]:
    """Yield a log's columns. Errors, the caller's included, gain the file's name."""
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    with _named(source) if _is_path(source) else contextlib.nullcontext():
        yield _table(source, options, Budget())


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def _named(name: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error


def _table(source: Any, options: Options, budget: Budget) -> Table:
    if isinstance(source, list | tuple):
        labels = [str(part) if _is_path(part) else f"part {place}" for place, part in enumerate(source)]
        return _parts(labels, source, options, budget)
    if not _is_path(source):
        return frames.from_memory(source)
    path = Path(source)
    if path.is_dir() and not minari.is_minari_folder(path):
        files = files_of(path)
        return _parts([str(file.relative_to(path)) for file in files], files, options, budget)
    if not path.exists() and re.search(r"[*?[]", str(path)):
        return _table(files_of(path), options, budget)
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file: save the log to one first")
        path.open("rb").close()  # a missing or forbidden file is not a damaged one
    with _blaming_the_file():
        table = _read(path, options, budget)
    table.fetch = _blaming_the_file()(table.fetch)
    table.shape = _blaming_the_file()(table.shape)
    return table


def _parts(labels: list[str], sources: Any, options: Options, budget: Budget) -> Table:
    tables = {}
    for label, source in zip(labels, sources, strict=True):
        # A day on which nothing was logged is no fault.
        with _named(label), contextlib.suppress(delimited.NoRows):
            tables[label] = _table(source, options, budget)
    if not tables:
        raise InputError("the log is empty: it has no rows")
    return Parts(list(tables), list(tables.values()))


@contextlib.contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"the file is damaged or cut off: {error}") from error


def _read(path: Path, options: Options, budget: Budget) -> Table:
    if path.is_dir():
        return minari.read_folder(path)
    with path.open("rb") as file:
        start = file.read(16)
    if set(PICKLE_ENDINGS) & set(map(str.lower, path.suffixes[-2:])):
        raise InputError(PICKLE_ADVICE)
    if start.startswith(b"PAR1"):
        return frames.read_parquet(path)
    if start.startswith(b"ARROW1"):
        return frames.from_arrow("Arrow", frames.load_arrow(path, "arrow", budget))
    if start.startswith(b"\xff\xff\xff\xff"):
        return frames.read_arrow_stream(path, budget)
    if re.match(rb"MATLAB \d\.\d MAT", start):
        return matlab.read_mat(path, h5py.is_hdf5(path))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        return _read_workbook(path, options)
    if start.startswith(b"\x93NUMPY"):
        raise InputError("a .npy file holds one array: save all of them by name with numpy.savez")
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            members = streams.zip_members(archive)
            if WORKBOOK_MEMBERS.intersection(members):
                workbooks.check_workbook(archive)
                return _read_workbook(path, options)
        if any(name.endswith(".npy") for name in members):
            return archives.read_npz(path)
        if any(name.endswith(PICKLE_ENDINGS) for name in members):
            raise InputError(PICKLE_ADVICE)
        if len(members) != 1:
            raise InputError("a zip of several files is not read: unpack it, and name the folder")
    elif h5py.is_hdf5(path):
        return minari.read_groups(path) if minari.is_minari_file(path) else hdf5.read_hdf5(path)

    text, lines = streams.unpacked(path, options.encoding, budget)
    start = text[: min(4096, len(text))].to_pybytes().lstrip()
    if PICKLE_START.match(start):
        raise InputError(PICKLE_ADVICE)
    if re.match(rb"\[\s*\{", start):
        raise InputError("this is one JSON array: save one object a line, as JSON Lines")
    if start.startswith(b"{"):
        return json_lines.read_json_lines(text)
    return delimited.read_delimited(text, lines, options)


def _read_workbook(path: Path, options: Options) -> Table:
    text, lines, sheet = workbooks.as_text(path, options.sheet)
    table = delimited.read_delimited(text, lines, dataclasses.replace(options, separator=",", decimal=None))
    table.kind = f"workbook, sheet {sheet!r}"
    return table
