"""A sweep's folder: one file that says which sweep it is, and one file for each finished chunk.

Nothing is ever deleted, and only a damaged chunk of this same sweep is replaced.
"""

import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from npalp_jax._util import storage
from npalp_jax.errors import InputError
from npalp_jax.sweeps.plan import Plan
from npalp_jax.sweeps.program import Outputs

VERSION = 1
MANIFEST = "npalp-sweep.npz"
_DIFFERENCES = {
    "grid": "another grid",
    "seeds": "other seeds",
    "precision": "another precision",
    "programs": "other code, fixed settings or closed-over data",
}


class Folder:
    """`header` describes the sweep in JSON: its grid, seeds, precision, programs and library versions."""

    def __init__(self, path: str | os.PathLike[str], plan: Plan, header: dict[str, Any]):
        self.path, self.plan, self.header = Path(path), plan, header

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> "Folder":
        if not (Path(path) / MANIFEST).is_file():
            raise InputError(f"{path} holds no sweep: it has no {MANIFEST}")
        header, arrays = storage.read_archive(Path(path) / MANIFEST, "sweep", VERSION)
        return cls(path, Plan(arrays["seeds"], dict(header["grid"]), header["traced"]), header)

    @functools.cached_property
    def identity(self) -> str:
        text = json.dumps([self.header[part] for part in _DIFFERENCES])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def claim(self) -> None:
        """Mark the folder as this sweep's, or raise if it is another's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"cannot keep a sweep in {self.path}: it is not a folder")
        if not os.path.lexists(self.path / MANIFEST):
            self.path.mkdir(parents=True, exist_ok=True)
            storage.write_archive(
                self.path / MANIFEST, "sweep", VERSION, self.header, {"seeds": self.plan.seeds}
            )
        held = Folder.existing(self.path).header
        for part, difference in _DIFFERENCES.items():
            if json.dumps(held[part]) != json.dumps(self.header[part]):
                other_versions = part == "programs" and held["versions"] != self.header["versions"]
                raise InputError(
                    f"{self.path} holds a different sweep, with {difference}"
                    + (f" (it ran on {held['versions']})" if other_versions else "")
                    + ": choose another folder"
                )

    def save(self, program: int, indices: np.ndarray, outputs: Outputs) -> None:
        """Keep the outputs of the runs at these indices among a program's rows."""
        name = f"chunk-{self.identity}-{program}-{indices[0]}-{indices[-1]}.npz"
        columns = {f"output_{number}": column for number, column in enumerate(outputs.values())}
        header = {"outputs": list(outputs)}
        storage.write_archive(
            self.path / name, "sweep chunk", VERSION, header, {"places": indices, **columns}
        )

    def saved(
        self, program: int, runs: int, like: Outputs | None = None
    ) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Yield what `save` was given for a program of this many runs, whose outputs are `like` these."""
        for path in sorted(self.path.glob(f"chunk-{self.identity}-{program}-*.npz")):
            try:
                chunk = _read_chunk(path, runs, like)
            except InputError as error:
                warnings.warn(f"{error}; its runs count as not done", RuntimeWarning, stacklevel=2)
                continue
            yield chunk


def _read_chunk(path: Path, runs: int, like: Outputs | None) -> tuple[np.ndarray, Outputs]:
    header, arrays = storage.read_archive(path, "sweep chunk", VERSION)

    def damaged(cause: str) -> InputError:
        return InputError(f"{path} is damaged: {cause}")

    try:
        indices = arrays["places"]
        outputs = {name: arrays[f"output_{number}"] for number, name in enumerate(header["outputs"])}
    except (KeyError, TypeError) as error:
        raise damaged(f"a part is missing ({error})") from error
    is_list = indices.ndim == 1 and indices.dtype.kind in "iu" and len(indices)
    if not (is_list and 0 <= indices[0] <= indices[-1] < runs and (indices[1:] > indices[:-1]).all()):
        raise damaged(f"its indices are not among the program's {runs:,} runs, in order")
    if like is not None and outputs.keys() != like.keys():
        raise damaged(f"it holds the outputs {list(outputs)}, not {list(like)}")
    for name, column in outputs.items():
        model = column if like is None else like[name]
        shape = (len(indices), *model.shape[1:])
        if (column.shape, column.dtype) != (shape, model.dtype):
            raise damaged(f"{name!r} is {column.dtype}{list(column.shape)}, not {model.dtype}{list(shape)}")
    return indices, outputs
