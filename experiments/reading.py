"""Time `npalp.read` against the bare library call that loads the same file's columns.

python -m experiments.reading [--rows N] [--repeats N] [--only WORD]
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import scipy.signal

import npalp_jax as npalp

EPISODE, WIDTH = 1000, 4
Loader = Callable[[Path], Any]


def make_columns(rows: int, with_next: bool) -> dict[str, np.ndarray]:
    """The states change slowly, so that the check for unmarked resets has its full work to do."""
    random, row = np.random.default_rng(0), np.arange(rows)
    ends, state = row % EPISODE == EPISODE - 1, random.normal(size=(rows + 1, WIDTH))
    state = scipy.signal.lfilter([1], [1, -0.99], state, axis=0).astype(np.float32, order="C")
    columns = {
        "observations": state[:-1],
        "actions": random.integers(3, size=rows),
        "rewards": random.normal(size=rows).astype(np.float32),
        "terminals": ends & (row // EPISODE % 2 == 0),
        "timeouts": ends & (row // EPISODE % 2 == 1),
    }
    return columns | ({"next_observations": state[1:] + ends[:, None]} if with_next else {})


def as_table(columns: dict[str, np.ndarray]) -> pa.Table:
    flat = {"episode": np.arange(len(columns["rewards"])) // EPISODE}
    for name, column in columns.items():
        flat |= (
            {f"{name}_{k}": part for k, part in enumerate(column.T)} if column.ndim == 2 else {name: column}
        )
    return pa.table(flat)


def write_gzip(columns: dict[str, np.ndarray], path: Path) -> None:
    pyarrow.csv.write_csv(as_table(columns), plain := path.with_suffix(""))
    path.write_bytes(pa.Codec("gzip", 1).compress(plain.read_bytes(), asbytes=True))


def write_hdf5(columns: dict[str, np.ndarray], path: Path, **options: Any) -> None:
    with h5py.File(path, "w") as file:
        for name, column in columns.items():
            file.create_dataset(name, data=column, **options)


def write_minari(columns: dict[str, np.ndarray], path: Path) -> None:
    names = {
        "actions": "actions",
        "rewards": "rewards",
        "terminations": "terminals",
        "truncations": "timeouts",
    }
    episodes = {}
    for number in range(len(columns["rewards"]) // EPISODE):
        rows = np.arange(number * EPISODE, (number + 1) * EPISODE)
        episodes[f"episode_{number}/observations"] = columns["observations"][np.r_[rows, rows[-1]]]
        episodes |= {f"episode_{number}/{name}": columns[ours][rows] for name, ours in names.items()}
    write_hdf5(episodes, path, chunks=True)


def load_hdf5(path: Path) -> Any:
    def load(node: Any) -> Any:
        return node[()] if isinstance(node, h5py.Dataset) else [load(inner) for inner in node.values()]

    with h5py.File(path) as file:
        return load(file)


def load_npz(path: Path) -> Any:
    with np.load(path) as file:
        return dict(file)


CSV = {"pandas": pd.read_csv, "pyarrow": pyarrow.csv.read_csv}
FORMATS: dict[str, tuple[Callable[[dict[str, np.ndarray], Path], Any], dict[str, Loader]]] = {
    "log.csv": (lambda columns, path: pyarrow.csv.write_csv(as_table(columns), path), CSV),
    "log.csv.gz": (write_gzip, CSV),
    "log.jsonl": (
        lambda columns, path: as_table(columns).to_pandas().to_json(path, orient="records", lines=True),
        {"pyarrow": pyarrow.json.read_json},
    ),
    "log.parquet": (
        lambda columns, path: pyarrow.parquet.write_table(as_table(columns), path),
        {"pandas": pd.read_parquet, "pyarrow": pyarrow.parquet.read_table},
    ),
    "log.npz": (lambda columns, path: np.savez(path, **columns), {"numpy": load_npz}),
    "log.h5": (write_hdf5, {"h5py": load_hdf5}),
    "gzip.h5": (functools.partial(write_hdf5, compression=1), {"h5py": load_hdf5}),
    "minari.hdf5": (write_minari, {"h5py": load_hdf5}),
}


def best_times(loaders: dict[str, Loader], path: Path, repeats: int) -> dict[str, float]:
    best = dict.fromkeys(loaders, np.inf)
    for _ in range(repeats):
        for name, load in loaders.items():
            started = time.perf_counter()
            load(path)
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def measure(folder: Path, rows: int, repeats: int, only: str) -> Iterator[str]:
    for with_next in (False, True):
        columns = make_columns(rows, with_next)
        for name, (write, bare) in FORMATS.items():
            if only not in name or (with_next and write is write_minari):
                continue
            write(columns, folder / name)
            times = best_times({"read": npalp.read, **bare}, folder / name, repeats)
            ours = times.pop("read")
            ratios = ", ".join(f"{ours / seconds:.2f} x {library}" for library, seconds in times.items())
            yield f"{name:12} {'next states' if with_next else 'steps':12} {1000 * ours:7.1f} ms  {ratios}"
            (folder / name).unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="Time the files whose name has this in it.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for line in measure(Path(folder), arguments.rows, arguments.repeats, arguments.only):
            print(line, flush=True)


if __name__ == "__main__":
    main()
