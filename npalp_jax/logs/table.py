"""Named columns of equal length: what every reader returns."""

import collections
import fnmatch
import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npalp_jax.data.transitions import component_names
from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.cells import BadCell, Cells
from npalp_jax.logs.limits import check_size
from npalp_jax.logs.rows import Rows, count, pick

COMPONENT = re.compile(r"(.+)\[(\d+)\]")  # one number of a vector column
MOST_BAD = 0.2  # the share of the rows that may have bad cells
TAG, VALUE = r"(tag|variable|signal|point|sensor|channel|metric|item)(_?(name|id))?|name", r"val(ue)?|reading"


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
        decimal: str | None = ".",
        costly: Iterable[str] = (),
    ) -> None:
        self.kind, self.names, self.place, self.decimal = kind, list(names), place, decimal
        self.assumptions: list[str] = []
        self.is_paired = False  # the format itself gives every step its true successor
        self.declared: dict[str, list[str]] = {}  # the columns of the roles that the format itself gives
        self.costly = set(costly)  # columns that are not loaded just to see what they hold
        self.part: np.ndarray | None = None  # each row's file, if there are several
        self.fetch = fetch
        self.arrays: set[str] = set()  # the columns whose `shape` is known without loading them
        self.shape: Callable[[str], tuple[int, ...]] = lambda name: ()
        self._counts = collections.Counter(self.names)
        self._cells: dict[str, Cells] = {}
        self._numbers: dict[str, tuple[np.ndarray, np.dtype]] = {}
        self._finite: dict[str, bool] = {}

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
        """Resolve names, patterns with *, the names of nested groups, and positions from 0."""
        columns = []
        for name in wanted:
            is_pattern = "*" in name and name not in self._counts
            if not is_pattern and (column := self.find(name)):
                columns.append(column)
                continue
            if name.isdecimal() and int(name) < len(self.names):
                columns.append(self.names[int(name)])
                continue
            pattern = name.strip().casefold() + ("" if is_pattern else ".*")
            found = [column for column in self.names if fnmatch.fnmatchcase(column.casefold(), pattern)]
            if not found:
                raise InputError(f"there is no column {name!r} for {purpose}. {self.contents()}")
            columns += found if self.declared else in_numbered_order(found)
        return list(dict.fromkeys(columns))

    def contents(self) -> str:
        shown = ", ".join(repr(name[:40]) for name in self.names[:24])
        listing = f"The columns are {shown}{', ...' if len(self.names) > 24 else ''}"
        tag, value, time = (
            next((name for name in self.names[:8] if re.fullmatch(pattern, simplified(name))), None)
            for pattern in (TAG, VALUE, r".*(time|date|stamp).*|ts?")
        )
        if tag and value:
            listing += (
                ". That is a long table, with a row for each tag. Widen it in pandas first: "
                f"frame.pivot_table({value!r}, index={time or 'time'!r}, columns={tag!r}, aggfunc='last')"
            )
        return listing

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
            check_size(rows=len(column))
            if not len(column):
                raise InputError("the log is empty: it has no rows")
            if self._cells and len(column) != len(self):
                first = next(iter(self._cells))
                raise InputError(f"{name!r} has {len(column):,} rows, but {first!r} has {len(self):,}")
            self._cells[name] = cells.decoded(column)

    def peek(self, name: str) -> Cells | None:
        """Return a column that no role needs, or None if it cannot be one of this table."""
        try:
            return self.cells(name)
        except InputError:
            return None

    def cells(self, name: str) -> Cells:
        self.load([name])
        return self._cells[name] if name in self._cells else self.numbers(name)

    def numbers(self, name: str) -> np.ndarray:
        """Return a column as [n, ...], with NaN in the missing cells."""
        return self.converted(name)[0]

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
        is_rare = (counts < 0.05 * len(places)) & np.isin(pc.utf8_lower(words).to_pylist(), cells.RARE_STATUS)
        words = pc.if_else(pc.or_(cells.is_status(words), is_rare), None, words)
        by_count = words.take(np.argsort(-counts, kind="stable")).drop_null().to_pylist()
        spellings: dict[str, str] = {}
        merged = {word: spellings.setdefault(folded(word), word) for word in by_count}
        if len(spellings) < len(merged):
            self.assumptions.append(f"words in {name!r} that differ only in letter case are one action")
        numbers = {label: number for number, label in enumerate(sorted(spellings.values(), key=folded))}
        ids = pa.array([word and numbers[merged[word]] for word in words.to_pylist()], pa.int32())
        self._numbers[name] = cells.to_numbers(ids.take(places))
        return list(numbers)

    def ids(self, name: str) -> np.ndarray:
        """Return numbers [n] that are equal where the cells are, and NaN where they are empty."""
        column = self.cells(name)
        if cells.is_temporal(column):
            column = column.cast(pa.string())
        if cells.is_text(column):
            words, places = cells.distinct_words(column)
            return cells.to_numbers(pc.dictionary_encode(words).indices.take(places))[0]
        return self.scalars(name)

    def components(self, names: Sequence[str]) -> list[str]:
        return [part for name in names for part in component_names(name, self.numbers(name).shape[1:])]

    def gather(self, names: Sequence[str], rows: Rows) -> np.ndarray:
        """Return some rows of columns side by side, perhaps as a view; one column keeps its shape."""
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
        return values

    def restored(self, names: Sequence[str], values: np.ndarray) -> np.ndarray:
        """Give finite values of these columns the dtype that bad cells elsewhere took from them."""
        return values.astype(np.result_type(*{self.converted(name)[1] for name in names}), copy=False)

    def extremes(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each component's least and greatest number."""
        values = self.numbers(name).reshape(len(self), -1)
        # NumPy reduces over narrow rows slowly, so lay many side by side.
        cut = len(values) % 256 if values.flags.c_contiguous and values.shape[1] > 1 else len(values)
        blocks = values[cut:].reshape(-1, 256, values.shape[1]).reshape(-1, 256 * values.shape[1])
        pieces = [piece for piece in (values[:cut], blocks) if len(piece)]
        low, high = (
            reduce(np.concatenate([reduce(piece).reshape(-1, values.shape[1]) for piece in pieces]))
            for reduce in (np.minimum.reduce, np.maximum.reduce)
        )
        self._finite[name] = bool(np.isfinite([low, high]).all())
        return (low, high) if self._finite[name] else (np.fmin.reduce(values), np.fmax.reduce(values))

    def is_finite(self, name: str) -> bool:
        """Tell in one quick pass that a whole column is finite. It says no if the sum overflows, too."""
        if name not in self._finite:
            values = self.numbers(name)
            self._finite[name] = values.dtype.kind != "f" or np.isfinite(np.einsum("i->", values.ravel("K")))
        return self._finite[name]

    def tolerated(self, bad: Mapping[str, np.ndarray], advice: str = "") -> np.ndarray | None:
        """Join the masks of some columns' bad cells, or refuse the log if they are many."""
        counts = {name: np.count_nonzero(mask) for name, mask in bad.items()}
        if not any(counts.values()):
            return None
        rows = functools.reduce(np.logical_or, bad.values())
        if rows.sum() > MOST_BAD * len(self):
            name = max(counts, key=counts.__getitem__)
            raise InputError(
                f"{self.describe(int(bad[name].argmax()), name)}. Such cells are in {rows.sum():,} of "
                f"{len(self):,} rows, which is too many to leave out{advice}"
            )
        return rows

    def describe(self, row: int, name: str) -> str:
        """Say what a bad cell holds."""
        column = self.cells(name)
        cell = column[row] if isinstance(column, np.ndarray) else column[row].as_py()
        if isinstance(cell, str) and cell.strip().lower() not in cells.MISSING:
            found = repr(cell[:40])
        elif isinstance(cell, str | None) or np.isnan(numbers := np.ravel(np.asarray(cell, float))).any():
            found = "empty or NaN"
        else:
            found = f"{numbers[abs(numbers).argmax()]:g}" if numbers.size else "empty"
        return f"{self.place(row)}, column {name!r} is {found}"

    def reject(self, row: int, name: str, problem: str) -> NoReturn:
        raise InputError(f"{self.place(int(row))}, column {name!r} {problem}")

    def converted(self, name: str) -> tuple[np.ndarray, np.dtype]:
        """Return a column's numbers, and the dtype of the cells that hold one."""
        if name in self._numbers:
            return self._numbers[name]
        base = self.base(name)
        if base != name:
            values, dtype = self.converted(base)
            index, flat = int(name[len(base) + 1 : -1]), values.reshape(len(values), -1)
            if index >= flat.shape[1]:
                raise InputError(f"there is no {name}: {base!r} holds {flat.shape[1]} numbers a row")
            return flat[:, index], dtype
        self.load([name])
        self._numbers[name] = self._convert(name)
        return self._numbers[name]

    def _convert(self, name: str) -> tuple[np.ndarray, np.dtype]:
        try:
            return cells.to_numbers(self.cells(name), self.decimal)
        except BadCell as bad:
            self.reject(bad.row, name, bad.problem)


def numbered(name: str) -> str:
    """Return a key that sorts day2 before day10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def folded(label: str) -> str:
    """Single letters keep their case, which often means something, as in u for up and U for far up."""
    label = unicodedata.normalize("NFKC", label)
    return label.casefold() if len(label) > 1 else label


def in_numbered_order(names: list[str]) -> list[str]:
    """Put state_2 before state_10, whatever the file's order. Other names keep theirs."""
    parts = [re.fullmatch(r"(.*?)(\d{1,9})", simplified(name)) for name in names]
    if not all(parts) or len({part[1] for part in parts if part}) > 1:
        return names
    return sorted(names, key=lambda name: numbered(simplified(name)))
