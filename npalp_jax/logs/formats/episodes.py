"""Formats that keep each episode apart, with one more observation than steps."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.rows import all_but, following, pick
from npalp_jax.logs.table import Table


def from_episodes(
    kind: str, lengths: np.ndarray, observations: Mapping[str, np.ndarray], steps: Mapping[str, np.ndarray]
) -> Table:
    """Take columns in which the episodes are joined end to end."""
    steps_in_all = int(lengths.sum())
    if not steps_in_all:
        raise InputError("the log is empty: it has no steps")
    rows = all_but(np.cumsum(lengths + 1) - 1, steps_in_all + len(lengths))
    columns: dict[str, np.ndarray] = {}
    for name, column in observations.items():
        if len(column) != steps_in_all + len(lengths):
            raise InputError(f"{name!r} must have one more row than there are steps, in each episode")
        columns |= {name: pick(column, rows), f"next_{name}": pick(column, following(rows, len(column)))}
    table = with_episodes(kind, lengths, columns | dict(steps))
    table.is_paired = True
    table.declared = {
        "state": list(observations),
        "action": [name for name in steps if name.startswith("act")],
    }
    return table


def with_episodes(kind: str, lengths: np.ndarray, columns: Mapping[str, np.ndarray]) -> Table:
    return episode_table(kind, lengths, list(columns), columns.__getitem__)


def episode_table(
    kind: str, lengths: np.ndarray, names: Sequence[str], load: Callable[[str], Cells]
) -> Table:
    episode = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)

    def fetch(wanted: list[str]) -> list[Cells]:
        return [episode if name == "episode" else load(name) for name in wanted]

    table = Table(kind, list(dict.fromkeys([*names, "episode"])), fetch, costly=names)
    table.place = lambda row: f"episode {episode[row]}, row {row - np.searchsorted(episode, episode[row])}"
    return table
