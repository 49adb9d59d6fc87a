"""Named columns of equal length: what every reader returns."""

import collections
import fnmatch
import functools
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npalp_jax.data.transitions import component_names
from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.cells import BadCell, Cells
from npalp_jax.logs.limits import check_size
from npalp_jax.logs.rows import EVERY_ROW, Rows, count, indices, pick

COMPONENT = re.compile(r"(.+)\[(\d+)\]")  # one number of a vector column


@functools.lru_cache(maxsize=1 << 16)
def simplified(name: str) -> str:
    """Spell a name in lower case with underscores: 'NextState0' and ' next state 0' are both next_state_0."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[^\W\d_])(?=\d)", "_", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))


class Table:
    """Loads a column on first use, so that the unused ones cost nothing and may hold anything."""

    def __init__(
        self,
        kind: str,
        names: Sequence[str],
        fetch: Callable[[list[str]], Sequence[Cells]],
        *,
        place: Callable[[int], str] = "row {}".format,
        decimal: str = ".",
    ) -> None:
        self.kind, self.names, self.place, self.decimal = kind, list(names), place, decimal
        self.assumptions: list[str] = []
        self.is_paired = False  # the format itself gives every step its true successor
        self.fetch = fetch
        self._counts = collections.Counter(self.names)
        self._cells: dict[str, Cells] = {}
        self._numbers: dict[str, tuple[np.ndarray, np.dtype]] = {}
        self._finite: dict[str, bool] = {}

    @classmethod
    def of(cls, kind: str, columns: Mapping[str, Cells]) -> "Table":
        return cls(kind, list(columns), lambda names: [columns[name] for name in names])

    def __len__(self) -> int:
        return len(next(iter(self._cells.values())))

    @functools.cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        found = collections.defaultdict(list)
        for name in self._counts:
            found[simplified(name).replace("_", "")].append(name)
        return found

    def find(self, wanted: str) -> str | None:
        """Return the column, or the component such as obs[2], that has this name in any spelling."""
        if wanted in self._counts:
            return wanted
        found = self._by_spelling.get(simplified(wanted).replace("_", ""), [])
        closer = [name for name in found if simplified(name) == simplified(wanted)]
        found = closer or found
        if len(found) > 1:
            raise InputError(f"{found[0]!r} and {found[1]!r} could both be {wanted!r}: give the exact name")
        if not found and (part := COMPONENT.fullmatch(wanted.strip())) and (base := self.find(part[1])):
            return f"{base}[{part[2]}]"
        return found[0] if found else None

    def select(self, wanted: Sequence[str], purpose: str) -> list[str]:
        """Resolve names, patterns with *, and the names of nested groups."""
        columns = []
        for name in wanted:
            is_pattern = "*" in name and name not in self._counts
            if not is_pattern and (column := self.find(name)):
                columns.append(column)
                continue
            pattern = name.strip().casefold() + ("" if is_pattern else ".*")
            found = [column for column in self.names if fnmatch.fnmatchcase(column.casefold(), pattern)]
            if not found:
                raise InputError(f"there is no column {name!r} for {purpose}. {self.contents()}")
            columns += in_numbered_order(found)
        return list(dict.fromkeys(columns))

    def contents(self) -> str:
        shown = ", ".join(repr(name[:40]) for name in self.names[:24])
        return f"The columns are {shown}{', ...' if len(self.names) > 24 else ''}"

    def base(self, name: str) -> str:
        """Return the column that holds a component, or else the name itself."""
        part = None if name in self._counts else COMPONENT.fullmatch(name)
        return part[1] if part else name

    def load(self, names: Sequence[str]) -> None:
        """Fetch several columns at once, which lets a reader check their size and use its threads."""
        new = [name for name in dict.fromkeys(map(self.base, names)) if name not in self._cells]
        for name in new:
            if self._counts[name] > 1:
                raise InputError(f"{self._counts[name]} columns are named {name!r}: keep one")
        for name, column in zip(new, self.fetch(new) if new else [], strict=True):
            self._cells[name] = cells.decoded(column)
            check_size(rows=len(column))
            if not len(self):
                raise InputError("the log is empty: it has no rows")
            if len(column) != len(self):
                first = next(iter(self._cells))
                raise InputError(f"{name!r} has {len(column):,} rows, but {first!r} has {len(self):,}")

    def cells(self, name: str) -> Cells:
        self.load([name])
        return self._cells[name] if name in self._cells else self.numbers(name)

    def numbers(self, name: str) -> np.ndarray:
        """Return a column as [n, ...], with NaN in the missing cells."""
        return self._converted(name)[0]

    def scalars(self, name: str) -> np.ndarray:
        values = self.numbers(name)
        if values.size != len(values):
            raise InputError(f"{name!r} must have one number per row, not shape {values.shape}")
        return values.reshape(-1)

    def use_labels(self, name: str) -> list[str]:
        """If a column holds words, number them in sorted order from now on, and return them."""
        if not cells.holds_labels(self.cells(name)):
            return []
        words, places = cells.distinct_words(self.cells(name))
        # The commonest spelling stands for those that differ from it only in case or Unicode form.
        counts = np.bincount(places.drop_null().to_numpy(), minlength=len(words))
        by_count = words.take(np.argsort(-counts, kind="stable")).drop_null().to_pylist()
        spellings: dict[str, str] = {}
        merged = {word: spellings.setdefault(_folded(word), word) for word in by_count}
        if len(spellings) < len(merged):
            self.assumptions.append(f"words in {name!r} that differ only in letter case are one action")
        numbers = {label: number for number, label in enumerate(sorted(spellings.values(), key=_folded))}
        ids = pa.array([word and numbers[merged[word]] for word in words.to_pylist()], pa.int32())
        self._numbers[name] = cells.to_numbers(ids.take(places))
        return list(numbers)

    def ids(self, name: str) -> np.ndarray:
        """Return numbers [n] that are equal where the cells are."""
        column = self.cells(name)
        if not isinstance(column, np.ndarray) and pa.types.is_temporal(column.type):
            column = column.cast(pa.string())
        if cells.is_text(column):
            words, places = cells.distinct_words(column)
            values = cells.to_numbers(pc.dictionary_encode(words).indices.take(places))[0]
        else:
            values = self.scalars(name)
        self.require_finite([name], values, EVERY_ROW)
        return values

    def components(self, names: Sequence[str]) -> list[str]:
        return [part for name in names for part in component_names(name, self.numbers(name).shape[1:])]

    def gather(self, names: Sequence[str], rows: Rows, needed: np.ndarray | None = None) -> np.ndarray:
        """Return some rows of columns side by side; one column keeps its shape.

        Every row, or each that is `needed`, must be finite. The result may be a view of the column.
        """
        self.load(names)
        columns = [self.numbers(name) for name in names]
        if not all(column.size for column in columns):
            raise InputError(f"the log is empty: {names[0]!r} has shape {columns[0].shape}")
        if len(columns) == 1:
            values = pick(columns[0], rows)
        else:
            parts = [part for column in columns for part in column.reshape(len(column), -1).T]
            # Filled column by column, which is several times faster than across rows.
            values = np.empty(
                (count(rows, len(self)), len(parts)), np.result_type(*{part.dtype for part in parts}), "F"
            )
            for part, target in zip(parts, values.T, strict=True):
                pick(part, rows, target)
        if not all(map(self.is_finite, names)):
            self.require_finite(names, values, rows, needed)
        if needed is not None:
            return values
        return values.astype(np.result_type(*{self._converted(name)[1] for name in names}), copy=False)

    def is_finite(self, name: str) -> bool:
        """Tell in one quick pass that a whole column is finite. It says no if the sum overflows, too."""
        if name not in self._finite:
            values = self.numbers(name)
            self._finite[name] = values.dtype.kind != "f" or np.isfinite(np.einsum("i->", values.ravel("K")))
        return self._finite[name]

    def require_finite(
        self, names: Sequence[str], values: np.ndarray, rows: Rows, needed: np.ndarray | None = None
    ) -> None:
        """Raise on the first bad number of `values`, which are these rows of these columns."""
        if values.dtype.kind != "f":
            return
        flat = values.reshape(len(values), -1)
        bad = ~np.isfinite(flat) if needed is None else ~np.isfinite(flat) & needed[:, None]
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            name = names[0] if flat.shape[1] == 1 else self.components(names)[column]
            problem = "is empty or NaN" if np.isnan(flat[row, column]) else f"is {flat[row, column]}"
            self.reject(int(indices(rows, len(self))[row]), name, problem)

    def reject(self, row: int, name: str, problem: str) -> NoReturn:
        raise InputError(f"{self.place(int(row))}, column {name!r} {problem}")

    def _converted(self, name: str) -> tuple[np.ndarray, np.dtype]:
        if name in self._numbers:
            return self._numbers[name]
        base = self.base(name)
        if base != name:
            values, dtype = self._converted(base)
            index, flat = int(name[len(base) + 1 : -1]), values.reshape(len(values), -1)
            if index >= flat.shape[1]:
                raise InputError(f"there is no {name}: {base!r} holds {flat.shape[1]} numbers a row")
            return flat[:, index], dtype
        try:
            self._numbers[name] = cells.to_numbers(self.cells(name), self.decimal)
        except BadCell as bad:
            self.reject(bad.row, name, bad.problem)
        return self._numbers[name]


def _folded(label: str) -> str:
    """Single letters keep their case, which often means something, as in u for up and U for far up."""
    label = unicodedata.normalize("NFKC", label)
    return label.casefold() if len(label) > 1 else label


def in_numbered_order(names: list[str]) -> list[str]:
    """Put state_2 before state_10, whatever the file's order. Other names keep theirs."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})", simplified(name)) for name in names]
    numbered = {name: (part[1], int(part[2])) for name, part in zip(names, parts, strict=True) if part}
    if len(numbered) < len(names) or len({stem for stem, _ in numbered.values()}) > 1:
        return names
    return sorted(names, key=numbered.__getitem__)
