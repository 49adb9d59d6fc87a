"""MATLAB's .mat files. From version 7.3 they are HDF5, with every array transposed."""

import collections
import math
from pathlib import Path

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.formats import frames, hdf5
from npalp_jax.logs.limits import check_size
from npalp_jax.logs.table import Table


def read_mat(path: Path, is_hdf5: bool) -> Table:
    stored = hdf5.read_hdf5(path) if is_hdf5 else _load(path)
    names = [name for name in stored.names if not name.startswith("#")]
    # A file that holds one struct is named by its fields.
    is_struct = all("." in name for name in names) and len({name.split(".")[0] for name in names}) == 1
    spelling = {name.partition(".")[2] if is_struct else name: name for name in names}

    def fetch(wanted: list[str]) -> list[Cells]:
        columns = stored.fetch([spelling[name] for name in wanted])
        return [_with_time_first(column.T if is_hdf5 else column, steps) for column in columns]

    # MATLAB has no vectors, so the steps are the length that most rows or columns have.
    shapes = [stored.shape(name) for name in names if name in stored.arrays]
    lengths = collections.Counter(size for shape in shapes for size in set(shape) if size > 1)
    steps = max(lengths, key=lambda size: (lengths[size], size), default=1)
    return Table("MATLAB", list(spelling), fetch, costly=spelling if is_hdf5 else ())


def _load(path: Path) -> Table:
    import scipy.io

    try:
        check_size(size=sum(8 * math.prod(shape) for _, shape, _ in scipy.io.whosmat(path)))
        variables = scipy.io.loadmat(path, simplify_cells=True)
    except scipy.io.matlab.MatReadError as error:
        raise InputError(f"the file is damaged or cut off: {error}") from error
    except TypeError as error:  # SciPy cannot size a MATLAB object
        raise InputError("it holds a table or another object: save arrays, or use writetable") from error
    return frames.from_memory({name: value for name, value in variables.items() if not name.startswith("__")})


def _with_time_first(column: Cells, steps: int) -> Cells:
    if not isinstance(column, np.ndarray):
        return column
    if column.shape[0] != steps == column.shape[-1]:
        column = np.moveaxis(column, -1, 0)
    return column[:, 0] if column.shape[1:] == (1,) else column
