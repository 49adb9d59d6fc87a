"""NumPy's .npz, with the layout of the imitation library."""

import math
import zipfile
from pathlib import Path

import numpy as np

from npalp_jax._util.storage import require_plain_zip
from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.formats.episodes import from_episodes
from npalp_jax.logs.formats.frames import as_cells
from npalp_jax.logs.limits import PICKLE_ADVICE, Budget, check_size
from npalp_jax.logs.table import Table

IMITATION = ("obs", "acts", "indices", "terminal")


def read_npz(path: Path) -> Table:
    with zipfile.ZipFile(path) as archive:
        require_plain_zip(archive)
        stored = [name for name in archive.namelist() if name.endswith(".npy")]
    members, budget = {name.removesuffix(".npy").strip(): name for name in stored}, Budget()

    def header(name: str) -> tuple[tuple[int, ...], bool, np.dtype]:
        with zipfile.ZipFile(path) as archive, archive.open(members[name]) as file:
            is_old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
            return read(file)

    def measure(name: str) -> None:
        shape, _, dtype = header(name)
        if dtype.hasobject:
            raise InputError(f"{name!r} holds Python objects; {PICKLE_ADVICE}")
        if dtype.kind not in "biufSUM" or not shape or min(shape) < 0:
            raise InputError(f"{name!r} must be an array of numbers, not {dtype} {shape}")
        check_size(rows=shape[0])
        budget.spend(size=math.prod(shape) * dtype.itemsize)

    def load(name: str) -> Cells:
        with zipfile.ZipFile(path) as archive, archive.open(members[name]) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return array if array.dtype.kind in "biuf" else as_cells(name, array)

    def fetch(names: list[str]) -> list[Cells]:
        for name in names:
            measure(name)
        return [load(name) for name in names]

    if not all(name in members for name in IMITATION):
        table = Table("npz", list(members), fetch, costly=members)
        table.arrays, table.shape = set(members), lambda name: header(name)[0]
        return table
    # T + 1 states an episode. `indices` counts the actions before each episode but the first.
    obs, acts, indices, ended = fetch(list(IMITATION))
    lengths = np.diff(np.r_[0, indices, len(acts)].astype(int))
    if len(ended) != len(lengths) or (lengths < 1).any():
        raise InputError("'indices' does not split 'acts' into one episode for each entry of 'terminal'")
    done = np.zeros(len(acts), ended.dtype)  # imitation sets its flag at a time limit too
    done[np.cumsum(lengths) - 1] = ended
    steps = {"acts": acts, "done": done} | ({"rews": fetch(["rews"])[0]} if "rews" in members else {})
    return from_episodes("imitation npz", lengths, {"obs": obs}, steps)
