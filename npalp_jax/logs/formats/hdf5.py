"""HDF5: the flat layout of D4RL and d3rlpy 1, d3rlpy 2's arrays per episode, and a group per episode."""

import importlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from npalp_jax.errors import InputError
from npalp_jax.logs import limits
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.formats.episodes import episode_table, with_episodes
from npalp_jax.logs.limits import Budget, check_size
from npalp_jax.logs.roles import ACTION, matches
from npalp_jax.logs.rows import all_but, following, pick
from npalp_jax.logs.table import Table, numbered

MAX_DEPTH = 8
EPISODE_GROUP = r"((episode|ep|demo|traj|trajectory|rollout|run|trial|batch)_)?\d+"


def member(group: h5py.h5g.GroupID, name: str) -> h5py.h5g.GroupID | h5py.h5d.DatasetID:
    """Open a group's own member. A link could pull any other file on this machine into the policy.

    This module uses h5py's low-level objects, which take a third of the time with many small arrays.
    """
    key = name.encode()
    if "/" in name or not group.links.exists(key):
        raise InputError(f"there is no {name!r} where the layout needs one")
    if group.links.get_info(key).type != h5py.h5l.TYPE_HARD:
        raise InputError(f"{name!r} must be stored in the file itself, not be a link")
    return h5py.h5o.open(group, key)


def measure(dataset: h5py.h5d.DatasetID, name: str, budget: Budget) -> tuple[int, ...]:
    """Return the shape of an array that is safe to load."""
    if not isinstance(dataset, h5py.h5d.DatasetID):
        raise InputError(f"{name!r} must be an array, not a group")
    storage, shape, dtype = dataset.get_create_plist(), dataset.shape, dataset.dtype
    layout = storage.get_layout()
    if layout == h5py.h5d.VIRTUAL or storage.get_external_count():
        raise InputError(f"{name!r} must be stored in the file itself, not be a link")
    if shape is None or (
        dtype.kind not in "biuf" and not (h5py.check_string_dtype(dtype) and len(shape) == 1)
    ):
        raise InputError(f"{name!r} must be an array of numbers, not {dtype} {shape}")
    check_size(rows=shape[0] if shape else 0)
    budget.spend(size=math.prod(shape) * dtype.itemsize)
    if layout == h5py.h5d.CHUNKED:  # a chunk unpacks whole, however little of it is in use
        check_size(size=budget.size + math.prod(storage.get_chunk()) * dtype.itemsize)
        for index in range(storage.get_nfilters()):
            _require_filter(storage.get_filter(index)[0], name)
    return shape


def _require_filter(code: int, name: str) -> None:
    if not h5py.h5z.filter_avail(code):
        importlib.import_module("hdf5plugin")  # registers zstd, Blosc, LZ4 and others
    if not h5py.h5z.filter_avail(code):
        raise InputError(f"{name!r} is packed with the unknown HDF5 filter {code}: save it with gzip")


def load(dataset: h5py.h5d.DatasetID, name: str, budget: Budget) -> np.ndarray:
    shape, dtype = measure(dataset, name, budget), dataset.dtype
    if dtype.kind not in "biuf":
        raise InputError(f"{name!r} must be an array of numbers, not text")
    array = np.empty(shape, dtype)
    if array.size:
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def joined(name: str, parts: list[np.ndarray]) -> np.ndarray:
    if len({part.shape[1:] for part in parts}) > 1 or not all(part.ndim for part in parts):
        raise InputError(f"{name!r} must have rows of one shape in every episode")
    return np.concatenate(parts)


def read_hdf5(path: Path) -> Table:
    """The file is opened for each fetch, since a log may have more files than can be open at once."""
    with h5py.File(path, "r") as file:
        if file.id.links.exists(b"terminated_0"):
            return _read_episodes(file)
        if groups := _episode_groups(file):
            return _read_groups(path, file, groups)
        paths = {".".join(keys).strip(): keys for keys in _paths(file, (), set())}
    budget = Budget()

    def fetch(names: list[str]) -> list[Cells]:
        with h5py.File(path, "r") as file:
            return _load_all({name: descend(file.id, paths[name]) for name in names}, file, budget)

    def shape(name: str) -> tuple[int, ...]:
        with h5py.File(path, "r") as file:
            return getattr(descend(file.id, paths[name]), "shape", None) or ()

    table = Table(
        "d3rlpy 1 HDF5" if "episode_terminals" in paths else "HDF5", list(paths), fetch, costly=paths
    )
    table.arrays, table.shape = set(paths), shape
    return table


def descend(group: h5py.h5g.GroupID, keys: tuple[str, ...]) -> h5py.h5g.GroupID | h5py.h5d.DatasetID:
    for key in keys:
        if not isinstance(group, h5py.h5g.GroupID):
            raise InputError(f"there is no {key!r} where the layout needs one")
        group = member(group, key)
    return group


def _load_all(datasets: dict[str, h5py.h5d.DatasetID], file: h5py.File, budget: Budget) -> list[Cells]:
    for name, found in datasets.items():
        if not measure(found, name, budget):
            raise InputError(f"{name!r} is one value, not a column")
    return [
        load(found, name, Budget()) if found.dtype.kind in "biuf" else _load_text(found, file, budget)
        for name, found in datasets.items()
    ]


def _subgroups(group: h5py.Group) -> list[str]:
    own = [name for name in map(str, group) if isinstance(group.get(name, getlink=True), h5py.HardLink)]
    return [name for name in own if isinstance(member(group.id, name), h5py.h5g.GroupID)]


def _episode_groups(file: h5py.File) -> list[tuple[str, ...]]:
    """Return the paths of groups, at the root or one level down, that are named or filled like episodes."""
    if any(matches(ACTION, str(name)) for name in file):
        return []
    for parent in [(), *((name,) for name in _subgroups(file))]:
        group = h5py.Group(descend(file.id, parent))
        names = _subgroups(group)
        found = [name for name in names if matches(EPISODE_GROUP, name)]
        found = found or [name for name in names if any(matches(ACTION, str(key)) for key in group[name])]
        if len(found) > 1 or (found and matches(EPISODE_GROUP, found[0])):
            return [(*parent, name) for name in sorted(found, key=numbered)]
    return []


def _read_groups(path: Path, file: h5py.File, groups: list[tuple[str, ...]]) -> Table:
    """An array with one more row than the episode has steps also gives the next states."""
    first, budget = h5py.Group(descend(file.id, groups[0])), Budget()
    paths = {".".join(keys).strip(): keys for keys in _paths(first, (), set())}
    rows = {name: shape[0] for name, keys in paths.items() if (shape := descend(first.id, keys).shape)}
    if not rows:
        raise InputError(f"{groups[0][-1]!r} holds no arrays")
    longest = max(rows.values())
    guide = next((name for name in rows if matches(ACTION, name)), None)
    guide = guide or min((name for name in rows if rows[name] >= longest - 1), key=rows.__getitem__)
    lengths = np.array(
        [sum(measure(descend(file.id, (*group, *paths[guide])), guide, Budget())[:1]) for group in groups]
    )
    check_size(rows=lengths.sum())
    twins = {f"next_{name}": name for name in rows if rows[name] == rows[guide] + 1}

    def column(name: str) -> Cells:
        stored = twins.get(name, name)
        extra = stored in twins.values()
        with h5py.File(path, "r") as file:
            found = [descend(file.id, (*group, *paths[stored])) for group in groups]
            parts = [_load_all({stored: dataset}, file, budget)[0] for dataset in found]
        if (wrong := np.array([len(part) for part in parts]) != lengths + extra).any():
            raise InputError(f"the arrays of {groups[wrong.argmax()][-1]!r} differ in length")
        if not isinstance(parts[0], np.ndarray):
            return pa.chunked_array([chunk for part in parts for chunk in part.chunks])
        whole = joined(name, parts)
        steps = all_but(np.cumsum(lengths + 1) - 1, len(whole)) if extra else slice(None)
        return pick(whole, following(steps, len(whole)) if name in twins else steps)

    return episode_table("HDF5, a group for each episode", lengths, [*rows, *twins], column)


def _paths(
    group: h5py.Group, prefix: tuple[str, ...], seen: set[h5py.h5g.GroupID]
) -> Iterator[tuple[str, ...]]:
    """Yield the path of everything but groups, following no link."""
    seen.add(group.id)
    for name in map(str, group):
        is_own = isinstance(group.get(name, getlink=True), h5py.HardLink)
        inner = member(group.id, name) if is_own else None
        if not isinstance(inner, h5py.h5g.GroupID):
            yield (*prefix, name)
        elif inner not in seen and len(prefix) < MAX_DEPTH:
            yield from _paths(h5py.Group(inner), (*prefix, name), seen)


def _load_text(dataset: h5py.h5d.DatasetID, file: h5py.File, budget: Budget) -> pa.Array:
    """Read in pieces, since every row could point to one text as long as the file."""
    texts, step = h5py.Dataset(dataset).asstr(), max(1, limits.MAX_BYTES // 8 // file.id.get_filesize())
    pieces = []
    for start in range(0, dataset.shape[0], step):
        pieces.append(pa.array(texts[start : start + step], pa.large_string()))
        budget.spend(size=pieces[-1].nbytes)
    return pa.chunked_array(pieces, pa.large_string())


def _read_episodes(file: h5py.File) -> Table:
    """Read d3rlpy 2, in which a tuple observation's parts are observations_0_0, observations_0_1, ..."""
    root, budget = file.id, Budget()
    names = [str(name) for name in file]
    numbers = sorted(int(found[1]) for name in names if (found := re.fullmatch(r"terminated_(\d+)", name)))
    parts = sorted(int(found[1]) for name in names if (found := re.fullmatch(r"observations_0_(\d+)", name)))
    stored = {f"observations.{part}": f"observations_{{}}_{part}" for part in parts}
    stored = (stored or {"observations": "observations_{}"}) | {
        "actions": "actions_{}",
        "rewards": "rewards_{}",
    }
    columns: dict[str, list[np.ndarray]] = {name: [] for name in stored}
    ended, lengths = [], []
    for number in numbers:
        for name, pattern in stored.items():
            columns[name].append(load(member(root, pattern.format(number)), pattern.format(number), budget))
        shapes = {column[-1].shape[:1] for column in columns.values()}
        if len(shapes) > 1 or () in shapes:
            raise InputError(f"the arrays of episode {number} differ in length")
        lengths.append(len(columns["actions"][-1]))
        budget.spend(rows=lengths[-1])
        ended.append(bool(load(member(root, f"terminated_{number}"), "terminated", budget).any()))
    terminated = np.zeros(sum(lengths), bool)
    terminated[(np.cumsum(lengths) - 1)[np.array(ended) & (np.array(lengths) > 0)]] = True
    whole = {name: joined(name, column) for name, column in columns.items()}
    return with_episodes("d3rlpy 2 HDF5", np.array(lengths), whole | {"terminated": terminated})
