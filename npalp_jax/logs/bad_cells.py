"""Find the rows whose cells cannot be used: empty, a status word, marked as bad, or a sentinel."""

import functools
from collections.abc import Iterable

import numpy as np

from npalp_jax.logs import cells, continuity
from npalp_jax.logs.options import option
from npalp_jax.logs.roles import COMPANIONS
from npalp_jax.logs.table import Table


class BadCells:
    """Collects, column by column, the bad cells that a transition needs. Masks follow `rows`."""

    def __init__(self, table: Table, rows: np.ndarray | slice, finds_sentinels: bool) -> None:
        self.table, self.rows, self.finds_sentinels = table, rows, finds_sentinels
        self.needed: dict[str, np.ndarray] = {}  # by the table's rows
        self.has_sentinels = False
        self._found: dict[str, np.ndarray | None] = {}

    def among(self, names: Iterable[str], needed: np.ndarray, *, readings: bool = True) -> np.ndarray | None:
        """Mark the `needed` rows with a bad cell in these columns. Only `readings` can hold a sentinel."""
        masks = []
        for name in names:
            if name not in self._found:
                self._found[name] = self._find(name, readings and self.finds_sentinels)
            if (bad := self._found[name]) is not None:
                masks.append(self.add(name, bad, needed))
        return functools.reduce(np.logical_or, masks) if masks else None

    def add(self, name: str, bad: np.ndarray, needed: np.ndarray) -> np.ndarray:
        marks = bad[self.rows] & needed
        self.needed.setdefault(name, np.zeros(len(bad), bool))[self.rows] |= marks
        return marks

    def refuse_if_many(self) -> None:
        """Otherwise note the first bad cell of each column."""
        advice = f"; if such values are real, pass {option('jumps', 'keep')}" if self.has_sentinels else ""
        self.table.tolerated(self.needed, advice)
        for name, bad in list(self.needed.items())[:12]:
            if count := int(bad.sum()):
                others = f", as are {count - 1:,} more cells there" if count > 1 else ""
                self.table.assumptions.append(
                    f"{self.table.describe(int(bad.argmax()), name)}: left out{others}{advice}"
                )

    def _find(self, name: str, finds_sentinels: bool) -> np.ndarray | None:
        table = self.table
        values = table.numbers(name).reshape(len(table), -1)
        masks = [self._marked_bad(f"{table.base(name)}_{word}") for word in COMPANIONS]
        if finds_sentinels and values.itemsize > 1 and 0 < values.shape[1] <= continuity.MOST_COLUMNS:
            codes = list(map(continuity.sentinels, values.T, *table.extremes(name)))
            self.has_sentinels |= any(mask is not None for mask in codes)
            masks += codes
        if not table.is_finite(name):
            masks.append(~np.isfinite(values).all(axis=1))
        found = [mask for mask in masks if mask is not None]
        return functools.reduce(np.logical_or, found) if found else None

    def _marked_bad(self, companion: str) -> np.ndarray | None:
        name = self.table.find(companion)
        if name is None or (column := self.table.peek(name)) is None:
            return None
        if cells.holds_labels(column):
            words, places = cells.distinct_words(column)
            return np.asarray(cells.is_status(words).take(places).fill_null(False))
        if companion.endswith(
            ("presence", "valid")
        ):  # a quality's numbers mean different things to each maker
            return (self.table.numbers(name) == 0).reshape(len(column), -1).any(axis=1)
        return None
