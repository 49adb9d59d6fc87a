"""Which runs a sweep holds: every seed at every point of a grid."""

import dataclasses
import itertools
import math
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np

from npalp_jax._util.checks import positive_count
from npalp_jax.errors import InputError

MAX_RUNS = 20_000_000
MAX_PROGRAMS = 1000
RESERVED = ("seed", "failed")
Label = bool | int | float | str | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """Rows are numbered in the order of the grid, with the seed varying fastest."""

    seeds: np.ndarray
    labels: dict[str, list[Label]]  # what stands for each value of a setting in the table
    traced: list[str]  # the settings that vary inside one compiled program

    @property
    def shape(self) -> tuple[int, ...]:
        return (*map(len, self.labels.values()), len(self.seeds))

    def indices(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return, for each setting and for "seed", which of its values each row takes."""
        return dict(zip((*self.labels, "seed"), np.unravel_index(rows, self.shape), strict=True))

    def programs(self) -> Iterator[tuple[dict[str, int], np.ndarray]]:
        """Yield, for each compiled program, the indices of its fixed settings, and its rows."""
        rows = np.arange(math.prod(self.shape)).reshape(self.shape)
        fixed = [name for name in self.labels if name not in self.traced]
        for indices in itertools.product(*(range(len(self.labels[name])) for name in fixed)):
            chosen = dict(zip(fixed, indices, strict=True))
            yield chosen, rows[tuple(chosen.get(name, slice(None)) for name in self.labels)].reshape(-1)


def planned(
    seeds: int | Iterable[int], grid: Mapping[str, Any] | None, static: str | Iterable[str]
) -> tuple[Plan, dict[str, list[Any]]]:
    """Check the arguments. Return the plan, and the values of each setting."""
    grid = {} if grid is None else grid
    if not isinstance(grid, Mapping):
        raise InputError(f"grid must map each setting's name to its values, not be a {type(grid).__name__}")
    static = [static] if isinstance(static, str) else list(static)
    if unknown := [name for name in static if name not in grid]:
        raise InputError(f"static names {unknown[0]!r}, which is not in the grid")
    labels, values = {}, {}
    for name, given in grid.items():
        labels[name], values[name] = _checked_setting(name, given)
    traced = [name for name in grid if name not in static and _are_floats(values[name])]
    programs = math.prod(len(values[name]) for name in grid if name not in traced)
    if programs > MAX_PROGRAMS:
        raise InputError(
            f"the grid needs {programs:,} compilations, and the limit is {MAX_PROGRAMS:,}: "
            "write settings as floats where the experiment can trace them"
        )
    return Plan(_checked_seeds(seeds, math.prod(map(len, values.values()))), labels, traced), values


def _checked_seeds(seeds: Any, points: int) -> np.ndarray:
    if not isinstance(seeds, Iterable) or getattr(seeds, "ndim", None) == 0:
        seeds = range(positive_count(seeds, "seeds"))
    seeds = seeds if hasattr(seeds, "__len__") else list(itertools.islice(seeds, MAX_RUNS + 1))
    if len(seeds) * points > MAX_RUNS:
        raise InputError(f"the sweep has {len(seeds) * points:,} runs, and the limit is {MAX_RUNS:,}")
    try:
        array = np.asarray(sorted(seeds) if isinstance(seeds, Set) else seeds)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        raise InputError("seeds must be a count, or a list of whole numbers")
    if array.min() < 0 or array.max() >= 2**32:
        raise InputError("seeds must be from 0 to 2**32 - 1")
    distinct, counts = np.unique(array, return_counts=True)
    if counts.max() > 1:
        raise InputError(f"seed {distinct[counts.argmax()]} is listed twice, so it would count twice")
    return array.astype(np.int64)


def _checked_setting(name: Any, given: Any) -> tuple[list[Label], list[Any]]:
    if not isinstance(name, str) or name in RESERVED:
        raise InputError(f"a setting cannot be named {name!r}")
    if isinstance(given, str | bytes | Set) or not isinstance(given, Iterable) or _is_scalar(given):
        raise InputError(f"grid[{name!r}] must be a list of values, such as [{given!r}]")
    given = np.asarray(given) if isinstance(given, jax.Array) else given
    values = [_plain(value) for value in (given.values() if isinstance(given, Mapping) else given)]
    labels = [_label(_plain(key)) for key in (given if isinstance(given, Mapping) else values)]
    if not values:
        raise InputError(f"grid[{name!r}] is empty")
    if any(isinstance(label, float) and math.isnan(label) for label in labels):
        raise InputError(f"grid[{name!r}] holds a NaN")
    if len(set(labels)) < len(labels):
        raise InputError(
            f"two values of grid[{name!r}] are equal or print alike: drop one, or name them in a dict"
        )
    return labels, values


def _is_scalar(value: Any) -> bool:
    return isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0


def _plain(value: Any) -> Any:
    return value.item() if _is_scalar(value) else value


def _label(value: Any) -> Label:
    if isinstance(value, Label):
        return value
    return getattr(value, "__name__", None) or without_addresses(repr(value))


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _are_floats(values: list[Any]) -> bool:
    numeric = all(isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values)
    return numeric and any(isinstance(value, float) for value in values)
