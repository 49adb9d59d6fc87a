"""Minari data sets, stored as HDF5, Arrow or Parquet. The Minari package is not needed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
import pyarrow as pa

from npalp_jax.errors import InputError
from npalp_jax.logs.formats import hdf5
from npalp_jax.logs.formats.episodes import from_episodes
from npalp_jax.logs.formats.frames import from_arrow, load_arrow
from npalp_jax.logs.limits import Budget
from npalp_jax.logs.rows import all_but, pick
from npalp_jax.logs.table import Table

MAX_METADATA_BYTES = 64 << 20
FLAGS = ("rewards", "terminations", "truncations")

# The keys from an episode down to each array, and its rows' shape where the metadata gives it.
Leaves: TypeAlias = dict[tuple[str, ...], tuple[int, ...] | None]


def is_minari_folder(folder: Path) -> bool:
    folder = folder / "data" if (folder / "data").is_dir() else folder
    return (folder / "main_data.hdf5").is_file() or (
        (folder / "metadata.json").is_file() and (folder / "0").is_dir()
    )


def is_minari_file(path: Path) -> bool:
    with h5py.File(path, "r") as file:
        first = str(next(iter(file), ""))
        if not re.fullmatch(r"episode_\d+", first):
            return False
        return isinstance(group := hdf5.member(file.id, first), h5py.h5g.GroupID) and all(
            group.links.exists(name.encode()) for name in ("observations", "actions", *FLAGS)
        )


def read_folder(folder: Path) -> Table:
    """Read a data set's own folder, or the `data` folder inside it."""
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if (folder / "main_data.hdf5").is_file():
        return read_groups(folder / "main_data.hdf5")
    metadata = _metadata(folder)
    kind = metadata.get("data_format")
    if kind not in ("arrow", "parquet"):
        raise InputError(f"Minari's storage {kind!r} is not read")
    numbers = sorted(int(entry.name) for entry in folder.iterdir() if entry.name.isdecimal())
    _check_count(numbers, metadata)
    budget, parts = Budget(), []
    for number in numbers:
        files = sorted((folder / str(number)).glob(f"*.{kind}"), key=lambda file: (len(file.name), file.name))
        if not files:
            raise InputError(f"the folder of episode {number} holds no .{kind} file")
        wanted = "observations", "actions", *FLAGS
        parts.append(pa.concat_tables([load_arrow(file, kind, budget, wanted) for file in files]))
    rows = np.array([len(part) for part in parts])
    stored = from_arrow(kind, pa.concat_tables(parts))
    steps = all_but(np.cumsum(rows) - 1, int(rows.sum()))  # each episode's last row is padding
    columns = {}
    for keys, shape in _leaves(metadata).items():
        name = stored.select([_name(keys)], "its space")[0]
        _refuse_jpeg(keys, "binary" in str(stored.cells(name).type))
        column = stored.numbers(name)
        column = column if shape is None else column.reshape(len(column), *shape)
        columns[_name(keys)] = column if keys[0] == "observations" else pick(column, steps)
    return _table(f"Minari {kind.title()}", rows - 1, columns)


def read_groups(path: Path) -> Table:
    with h5py.File(path, "r") as file:
        return _read_groups(file, path.parent)


def _read_groups(file: h5py.File, folder: Path) -> Table:
    # Old releases keep the spaces in the file's attributes.
    metadata = _metadata(folder) or {name: file.attrs[name] for name in file.attrs if name.endswith("_space")}
    numbers = sorted(int(found[1]) for name in file if (found := re.fullmatch(r"episode_(\d+)", str(name))))
    _check_count(numbers, metadata)
    budget, shapes = Budget(), _leaves(metadata)
    columns: dict[tuple[str, ...], list[np.ndarray]] = {keys: [] for keys in shapes}
    for number in numbers:
        group = hdf5.member(file.id, f"episode_{number}")
        for keys, parts in columns.items():
            found = hdf5.descend(group, keys)
            if len(shapes[keys] or ()) > 1 and isinstance(found, h5py.h5d.DatasetID):
                _refuse_jpeg(keys, len(found.shape) < 3)
            parts.append(hdf5.load(found, _name(keys), budget))
        lengths = {len(parts[-1]) - (keys[0] == "observations") for keys, parts in columns.items()}
        if len(lengths) > 1:
            raise InputError(f"episode {number} must have one more observation than it has of all else")
        budget.spend(rows=lengths.pop())
    whole = {_name(keys): hdf5.joined(_name(keys), parts) for keys, parts in columns.items()}
    return _table("Minari HDF5", np.array([len(part) for part in columns["rewards",]]), whole)


def _table(kind: str, lengths: np.ndarray, columns: dict[str, np.ndarray]) -> Table:
    observations = {name: column for name, column in columns.items() if name.startswith("observations")}
    steps = {name: column for name, column in columns.items() if name not in observations}
    return from_episodes(kind, lengths, observations, steps)


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / "metadata.json"
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise InputError(f"metadata.json is over the limit of {MAX_METADATA_BYTES >> 20} MiB")
    return dict(json.loads(path.read_bytes()))


def _check_count(numbers: list[int], metadata: dict[str, Any]) -> None:
    expected = metadata.get("total_episodes", len(numbers))
    if not numbers:
        raise InputError("the log is empty: it has no episodes")
    if len(numbers) != expected:
        raise InputError(f"its metadata counts {expected} episodes, but {len(numbers)} are there")


def _leaves(metadata: dict[str, Any]) -> Leaves:
    """List the arrays in the order of their spaces, which the files themselves do not keep."""

    def walk(space: dict[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        if space["type"] == "Dict":
            for key, inner in space["subspaces"].items():
                yield from walk(inner, (*keys, key))
        elif space["type"] == "Tuple":
            for index, inner in enumerate(space["subspaces"]):
                yield from walk(inner, (*keys, f"_index_{index}"))
        elif space["type"] != "Text":
            yield keys, tuple(space["shape"]) if "shape" in space else None

    leaves: Leaves = {}
    for name in ("observation", "action"):
        leaves.update(walk(json.loads(metadata.get(f"{name}_space", '{"type": "Box"}')), (f"{name}s",)))
    return leaves | {(name,): None for name in FLAGS}


def _refuse_jpeg(keys: tuple[str, ...], is_encoded: bool) -> None:
    if is_encoded:
        raise InputError(f"{_name(keys)!r} holds JPEG images, which are not read: log features instead")


def _name(keys: tuple[str, ...]) -> str:
    return ".".join(key.removeprefix("_index_") for key in keys)
