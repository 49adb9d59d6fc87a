"""A sweep's results as a table, and their summary."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from npalp_jax.errors import InputError
from npalp_jax.sweeps.plan import RESERVED, Label, Plan
from npalp_jax.sweeps.program import Outputs
from npalp_jax.sweeps.statistics import estimates


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """The results of a sweep.

    table: one row per run, with `seed`, the settings, the experiment's outputs, and `failed`.
    settings: the names of the grid's columns.

    >>> runs = npalp.sweep(jax.random.uniform, seeds=2)
    >>> runs.outputs, runs.summary()["runs"].tolist()
    (('result',), [2])
    """

    table: pd.DataFrame
    settings: tuple[str, ...]

    @property
    def outputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.table.columns if name not in (*RESERVED, *self.settings))

    @property
    def failures(self) -> pd.DataFrame:
        """The rows of the failed runs."""
        return self.table[self.table["failed"]]

    def summary(self, *outputs: str) -> pd.DataFrame:
        """Return a row per point of the grid and output: `mean` and `iqm`, with 95 % intervals.

        They are taken over the `runs` that succeeded; `failed` counts the others. By default every output
        that is one number is summarised. An array that is named gets a row per `entry`.
        """
        for name in outputs:
            self.require_output(name)
        names = outputs or [name for name in self.outputs if self.table[name].dtype != object]
        parts = [
            pd.DataFrame({_beside(columns, name): label for name, label in point.items()} | columns)
            for point, columns in self.estimates(*names)
        ]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def estimates(self, *outputs: str) -> Iterator[tuple[dict[str, Label], dict[str, Any]]]:
        """Yield the settings and the summary's other columns, for each point of the grid and output."""
        table = self.table
        groups = table.groupby(list(self.settings) or np.zeros(len(table)), sort=False, dropna=False)
        for _, rows in groups:
            point = {name: rows[name].iloc[0] for name in self.settings}
            for output in outputs:
                # An experiment may return an output under some fixed settings only.
                if rows[output].notna().any() or rows["failed"].all():
                    yield point, _summarized(output, rows[output].to_numpy(), rows["failed"].to_numpy())

    def require_output(self, name: str) -> None:
        if name not in self.outputs:
            raise InputError(f"there is no output {name!r}; the outputs are {list(self.outputs)}")

    def __repr__(self) -> str:
        summary = self.summary()
        counts = f"{len(self.table):,} runs, {len(self.failures):,} failed"
        return counts if summary.empty else f"{counts}\n{summary.to_string(index=False, max_rows=60)}"


def _summarized(output: str, column: np.ndarray, failed: np.ndarray) -> dict[str, Any]:
    values = np.stack(list(column)) if column.dtype == object else column
    samples = values.reshape(len(values), np.size(values[0]))[~failed]
    entries = {"entry": np.arange(samples.shape[1])} if values.ndim > 1 else {}
    return {
        "output": output,
        **entries,
        "runs": len(samples),
        "failed": int(failed.sum()),
        **estimates(samples),
    }


def _beside(columns: dict[str, Any], setting: str) -> str:
    return f"{setting}_setting" if setting in columns else setting


def tabulated(plan: Plan, results: Iterable[tuple[np.ndarray, Outputs]]) -> Runs:
    """Build the table from pieces, each some rows of the plan and their outputs."""
    pieces = []
    for rows, outputs in results:
        columns = {name: list(array) if array.ndim > 1 else array for name, array in outputs.items()}
        pieces.append(pd.DataFrame(columns | {"failed": _failed(outputs)}, index=rows))
    table = pd.concat(pieces).sort_index()
    table = table[~table.index.duplicated()]
    indices = plan.indices(table.index.to_numpy())
    leading = {"seed": plan.seeds[indices["seed"]]}
    for name, labels in plan.labels.items():
        # As objects, or pandas would turn None into NaN and the whole numbers beside it into floats.
        leading[name] = pd.Series(labels, dtype=object if None in labels else None).array[indices[name]]
    failed = table.pop("failed")
    table = pd.concat([pd.DataFrame(leading, index=table.index), table, failed], axis=1)
    return Runs(table.reset_index(drop=True), tuple(plan.labels))


def _failed(outputs: Outputs) -> np.ndarray:
    """A run fails if it says so, or if any output is NaN or infinite."""
    signs = [~np.isfinite(array) for array in outputs.values()]
    for name, array in outputs.items():
        if name == "failed":
            signs.append(array != 0)
        elif name.rpartition(".")[2] == "converged":
            signs.append(array == 0)
    return np.any([sign.any(axis=tuple(range(1, sign.ndim))) for sign in signs], axis=0)


def count_failures(outputs: Outputs, among: np.ndarray) -> int:
    return int(_failed({name: array[among] for name, array in outputs.items()}).sum())
