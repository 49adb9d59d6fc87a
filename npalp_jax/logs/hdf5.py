"""Flat HDF5 logs: D4RL's layout, and that of d3rlpy 1.x."""

import os

import h5py
import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.pairing import Steps
from npalp_jax.transitions import require_flags

MAX_ROWS = 20_000_000
MAX_BYTES = 8 << 30

# Each column's names, in lower case. The first is D4RL's or d3rlpy's own.
NAMES = {
    "state": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action"),
    "reward": ("rewards", "reward"),
    "terminal": ("terminals", "terminal", "terminations", "terminated", "terminateds", "dones", "done"),
    "timeout": ("timeouts", "timeout", "truncations", "truncated", "truncateds"),
    "episode_end": ("episode_terminals",),
    "episode": ("episode", "episodes", "episode_id", "episode_ids"),
    "next_state": ("next_observations", "next_observation", "next_obs", "next_states", "next_state"),
}
REQUIRED = ("state", "action", "reward", "terminal")
ONE_PER_ROW = ("reward", "terminal", "timeout", "episode_end", "episode")


def read_steps(path: str | os.PathLike[str]) -> Steps:
    with open(path, "rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                datasets = _find_datasets(file)
                _check_sizes(datasets)
                names = {role: dataset.name.lstrip("/") for role, dataset in datasets.items()}
                columns = {role: dataset[()] for role, dataset in datasets.items()}
        except InputError:
            raise
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise InputError(f"not an HDF5 file, or a damaged one: {error}") from error

    def flag(role: str) -> np.ndarray:
        if role not in columns:
            return np.zeros(len(columns["state"]), bool)
        require_flags(columns[role], names[role])
        return columns[role].reshape(-1).astype(bool)

    terminal, ends_episode = flag("terminal"), flag("timeout") | flag("episode_end")
    if "episode_end" in columns:
        # d3rlpy can flag a terminal on the row before an episode's last one too.
        terminal &= flag("episode_end")
    if names["terminal"].strip().lower().startswith("done"):
        # Gym's `done` is also set at a time limit.
        terminal &= ~flag("timeout")
    if "episode" in columns:
        episode = columns["episode"].reshape(-1)
        ends_episode[:-1] |= episode[1:] != episode[:-1]
    return Steps(
        state=columns["state"],
        action=columns["action"],
        reward=columns["reward"].reshape(-1),
        terminal=terminal,
        ends_episode=ends_episode,
        next_state=columns.get("next_state"),
    )


def _find_datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    datasets = {}
    for role, names in NAMES.items():
        found = [name for name in file if str(name).strip().lower() in names]
        if len(found) > 1:
            raise InputError(f"{found[0]!r} and {found[1]!r} could both be the {names[0]}: keep one")
        if not found:
            if role in REQUIRED:
                raise InputError(
                    f"no data set named {names[0]!r}; the first names in it are {list(file)[:8]}"
                )
            continue
        # A link or external storage could pull any other file on this machine into the policy.
        dataset = file[found[0]] if isinstance(file.get(found[0], getlink=True), h5py.HardLink) else None
        if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
            raise InputError(
                f"{found[0]!r} must be an array stored in the file itself, not a group or a link"
            )
        if dataset.dtype.kind not in "biuf" or not dataset.shape:
            raise InputError(f"{found[0]!r} must be an array of numbers, not {dataset.dtype} {dataset.shape}")
        datasets[role] = dataset
    return datasets


def _check_sizes(datasets: dict[str, h5py.Dataset]) -> None:
    state = datasets["state"]
    rows = state.shape[0]
    if not state.size:
        raise InputError(f"the log is empty: {state.name[1:]!r} has shape {state.shape}")
    if rows > MAX_ROWS:
        raise InputError(f"{rows:,} rows is over the limit of {MAX_ROWS:,}")
    if sum(dataset.nbytes for dataset in datasets.values()) > MAX_BYTES:
        raise InputError(f"its arrays are over the limit of {MAX_BYTES >> 30} GiB")
    for role, dataset in datasets.items():
        if (
            dataset.shape[0] != rows
            or (role in ONE_PER_ROW and dataset.size != rows)
            or (role == "next_state" and dataset.shape != state.shape)
        ):
            raise InputError(
                f"{dataset.name[1:]!r} has shape {dataset.shape}, which does not fit "
                f"{state.name[1:]!r} of shape {state.shape}"
            )
