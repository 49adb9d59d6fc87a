"""Read logs in outside formats. A reader only names the columns; `pairing` makes transitions of them."""

import os

from npalp_jax.errors import InputError
from npalp_jax.logs import hdf5
from npalp_jax.logs.pairing import pair
from npalp_jax.transitions import Transitions

__all__ = ["read"]


def read(path: str | os.PathLike[str]) -> Transitions:
    """Read a flat HDF5 log, in the layout of D4RL or of d3rlpy 1.x, into NumPy arrays."""
    try:
        return pair(hdf5.read_steps(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
