"""A log in several files: daily exports, or the parts of a Parquet data set."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.limits import Budget, check_size
from npalp_jax.logs.table import Table, numbered

PACKED = r"(\.(gz|bz2|xz|zst|zip))?"
# In a folder, the first of these that any file has. A .txt beside tables is a note about them.
ENDINGS = (
    r"csv|tsv|jsonl|ndjson|parquet|pq|arrow|feather|npz|h5|hdf5|mat|xls[xmb]?|ods",
    r"txt|dat|log|json",
)


def files_of(path: Path) -> list[Path]:
    """Return the logs in a folder, or those that a pattern matches, with day2 before day10."""
    if path.is_dir():
        files = [
            file
            for file in path.rglob("*")
            if file.is_file() and not any(part[0] in "._~" for part in file.relative_to(path).parts)
        ]
        found: dict[Path, str] = {}
        for endings in ENDINGS:
            named = {file: re.search(rf"\.({endings}){PACKED}$", file.name.lower()) for file in files}
            found = found or {file: match[1] for file, match in named.items() if match}
        if len(kinds := sorted(set(found.values()))) > 1:
            example = os.path.join(path, f"*.{kinds[0]}")
            raise InputError(
                f"it holds .{' and .'.join(kinds)} files: choose with a pattern such as {example!r}"
            )
        files = list(found)
    else:
        files = [Path(name) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)]
    if not files:
        raise InputError("there is no log there")
    return sorted(files, key=lambda file: numbered(str(file)))


class Parts(Table):
    """Tables end to end. Each converts its own cells, since their types and decimal marks may differ."""

    def __init__(self, labels: Sequence[str], tables: Sequence[Table]) -> None:
        self.labels, self.tables, self._budget = labels, tables, Budget()
        first = tables[0]
        names = list(first.names)
        for table in tables[1:]:
            if table.names != first.names:
                names += [name for name in table.names if name not in names and not first.find(name)]
        kind = f"{first.kind}, in {len(tables)} parts"
        super().__init__(kind, names, self._joined, place=self._place)
        self.costly = {name for table in tables for name in table.costly}
        self.declared, self.is_paired = first.declared, all(table.is_paired for table in tables)
        self.assumptions = list(dict.fromkeys(text for table in tables for text in table.assumptions))

    def _each(self, name: str) -> list[tuple[Table, str]]:
        found = []
        for label, table in zip(self.labels, self.tables, strict=True):
            if (own := table.find(name)) is None:
                raise InputError(f"{label} has no column {name!r}. {table.contents()}")
            found.append((table, own))
        return found

    def _joined(self, names: list[str]) -> list[Cells]:
        for label, table in zip(self.labels, self.tables, strict=True):
            own = [found for name in names if (found := table.find(name))]
            try:
                table.load(own)
            except InputError as error:
                raise InputError(f"{label}: {error}") from error
            self._budget.spend(size=sum(table.cells(name).nbytes for name in own))
        columns = [[table.cells(own) for table, own in self._each(name)] for name in names]
        lengths = [len(table) for table in self.tables]
        check_size(rows=sum(lengths))
        self.part = np.repeat(np.arange(len(lengths)), lengths)
        return [self._concatenated(name, parts) for name, parts in zip(names, columns, strict=True)]

    def _concatenated(self, name: str, parts: list[Cells]) -> Cells:
        kinds = {getattr(part, "type", None) for part in parts}
        if len(kinds) > 1 and any(cells.is_text(part) or cells.is_temporal(part) for part in parts):
            parts = [pa.chunked_array([part]) if isinstance(part, np.ndarray) else part for part in parts]
            parts = [part.cast(pa.large_string()) for part in parts]
        elif len(kinds) > 1 or None in kinds:
            return self._convert(name)[0]
        return pa.chunked_array([chunk for part in parts for chunk in getattr(part, "chunks", [part])])

    def _convert(self, name: str) -> tuple[np.ndarray, np.dtype]:
        parts, dtypes = zip(*(table.converted(own) for table, own in self._each(name)), strict=True)
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"{name!r} must have rows of one shape in every part")
        return np.concatenate(parts), np.result_type(*set(dtypes))

    def _place(self, row: int) -> str:
        assert self.part is not None
        part = self.part[row]
        return f"{self.labels[part]}, {self.tables[part].place(row - int(np.searchsorted(self.part, part)))}"
