"""Checkpoints: an agent's arrays by name, to be loaded into an agent that was made the same way.

The names are the paths of the fields, so renaming a field of an agent, or of a `Metric`, breaks stored files.
"""

import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from npalp_jax._util import storage
from npalp_jax._util.arrays import Array
from npalp_jax._util.pytrees import Tree
from npalp_jax.errors import InputError

KIND, VERSION = "KWIK checkpoint", 1
# Another machine may round the same function, or a computed setting, differently.
PROBE_TOLERANCE, SETTING_TOLERANCE = 1e-5, 1e-6


def save(agent: Any, probes: Mapping[str, Array], path: str | os.PathLike[str], overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{path} exists: pass overwrite=True to replace it")
    arrays = _named(agent)
    for name, array in arrays.items():
        # Such a file would not resume, and might replace one that does.
        if name.endswith(".sums") and not np.isfinite(array).all():
            raise InputError(f"cannot save this agent: {name} holds NaN or infinity")
    storage.write_archive(path, KIND, VERSION, {}, {**arrays, **probes})


def restore(agent: Tree, probes: Mapping[str, Array], path: str | os.PathLike[str]) -> Tree:
    """Take every array from the file. Those under a field called `settings` must equal the agent's own."""
    _, saved = storage.read_archive(path, KIND, VERSION)
    own = _named(agent)

    def refuse(cause: str) -> InputError:
        return InputError(f"{path} was saved by another kind of agent: {cause}")

    if unmatched := sorted(saved.keys() ^ (own.keys() | probes.keys())):
        raise refuse(f"only one of the two has {unmatched[0]!r}")
    for name, array in {**jax.device_get(probes), **own}.items():
        found = saved[name]
        if (found.shape, found.dtype) != (array.shape, array.dtype):
            raise refuse(
                f"{name} is {found.dtype}{list(found.shape)} there, {array.dtype}{list(array.shape)} here"
            )
        if name in probes:
            if not np.allclose(found, array, rtol=0, atol=PROBE_TOLERANCE * abs(array).max()):
                raise refuse(f"its {name} function gives other values")
        elif ".settings" in name and not np.allclose(found, array, rtol=SETTING_TOLERANCE, atol=0):
            raise refuse(f"{name} differs")
        elif np.isfinite(array).all() and not (np.isfinite(found).all() or _is_failed_plan(name, found)):
            raise InputError(f"{path} is damaged: {name} holds NaN or infinity")
    # Equal leaves stay the agent's own, which keeps their weak types, and so its compiled code.
    leaves = [
        leaf if np.array_equal(saved[name], own[name]) else jax.device_put(saved[name])
        for name, leaf in zip(own, jax.tree.leaves(agent), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(agent), leaves)


def _is_failed_plan(name: str, array: np.ndarray) -> bool:
    """What the agent has learned is then sound: `act` reports the failure, and the next plan may succeed."""
    return name.startswith("agent.planner") and bool(np.isnan(array).all())


def _named(agent: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(agent)
    return {f"agent{jax.tree_util.keystr(path)}": np.asarray(leaf) for path, leaf in leaves}
