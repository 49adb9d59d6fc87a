"""NumPy's .npz, with the layout of the imitation library."""

import math
import zipfile

import numpy as np

from npalp_jax._util.storage import require_plain_zip
from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.episodes import from_episodes
from npalp_jax.logs.frames import as_cells
from npalp_jax.logs.limits import PICKLE_ADVICE, Budget, check_size
from npalp_jax.logs.table import Table

IMITATION = ("obs", "acts", "indices", "terminal")


def read_npz(archive: zipfile.ZipFile) -> Table:
    require_plain_zip(archive)
    members = {
        name.removesuffix(".npy").strip(): name for name in archive.namelist() if name.endswith(".npy")
    }
    budget = Budget()

    def measure(name: str) -> None:
        with archive.open(members[name]) as file:
            is_old = np.lib.format.read_magic(file) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
            shape, _, dtype = header(file)
        if dtype.hasobject:
            raise InputError(f"{name!r} holds Python objects; {PICKLE_ADVICE}")
        if dtype.kind not in "biufSUM" or not shape or min(shape) < 0:
            raise InputError(f"{name!r} must be an array of numbers, not {dtype} {shape}")
        check_size(rows=shape[0])
        budget.spend(size=math.prod(shape) * dtype.itemsize)

    def load(name: str) -> Cells:
        with archive.open(members[name]) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        return array if array.dtype.kind in "biuf" else as_cells(name, array)

    def fetch(names: list[str]) -> list[Cells]:
        for name in names:
            measure(name)
        return [load(name) for name in names]

    if not all(name in members for name in IMITATION):
        return Table("npz", list(members), fetch)
    # T + 1 states an episode. `indices` counts the actions before each episode but the first.
    obs, acts, indices, ended = fetch(list(IMITATION))
    lengths = np.diff(np.r_[0, indices, len(acts)].astype(int))
    if len(ended) != len(lengths) or (lengths < 1).any():
        raise InputError("'indices' does not split 'acts' into one episode for each entry of 'terminal'")
    done = np.zeros(len(acts), ended.dtype)  # imitation sets its flag at a time limit too
    done[np.cumsum(lengths) - 1] = ended
    steps = {"acts": acts, "done": done} | ({"rews": fetch(["rews"])[0]} if "rews" in members else {})
    return from_episodes("imitation npz", lengths, {"obs": obs}, steps)
