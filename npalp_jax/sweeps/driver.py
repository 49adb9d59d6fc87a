"""The entry points: run a sweep, resuming what its folder holds, or read a folder."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from npalp_jax._util.arrays import working_dtype
from npalp_jax._util.checks import positive_count
from npalp_jax._util.progress import activity
from npalp_jax.errors import InputError
from npalp_jax.sweeps import chunks, processes
from npalp_jax.sweeps.folder import Folder
from npalp_jax.sweeps.plan import Plan, planned
from npalp_jax.sweeps.program import BY_RUN, Chunk, Outputs, TracedExperiment
from npalp_jax.sweeps.runs import Runs, count_failures, tabulated


@dataclasses.dataclass
class _Batch:
    """The runs that share one program."""

    program: TracedExperiment
    rows: np.ndarray  # in the plan
    outputs: Outputs
    done: np.ndarray

    def record(self, indices: np.ndarray, outputs: Outputs) -> None:
        self.done[indices] = True
        for name, column in outputs.items():
            self.outputs[name][indices] = column


def sweep(
    experiment: Callable[..., Any],
    seeds: int | Iterable[int],
    grid: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    static: str | Iterable[str] = (),
    chunk: int | None = None,
    memory: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: bool = True,
) -> Runs:
    """Run the pure function `experiment(jax.random.key(seed), **settings)` for every seed and grid point.

    seeds: a count, or a list. grid: each setting's values, as a list or as a dict that names them.
    Floats are traced and share one compilation; other values, and settings named in `static`, get one each.
    out: a folder that keeps each finished chunk; the same call resumes from it.
    chunk: the most runs in one compiled call. memory: the most bytes to use on a device; by default half.
    devices: by default all. After `jax.distributed.initialize`, make the same call in every process.

    Returns:
        `sweeps.Runs`, whose table has a row for each run.

    >>> def experiment(key, scale):
    ...     return {"draw": scale * jax.random.uniform(key)}
    >>> npalp.sweep(experiment, seeds=2, grid={"scale": [1.0, 2.0]}).table.columns.tolist()
    ['seed', 'scale', 'draw', 'failed']
    """
    plan, values = planned(seeds, grid, static)
    chunk = None if chunk is None else positive_count(chunk, "chunk")
    memory = None if memory is None else positive_count(memory, "memory")
    mesh = _mesh(devices)
    with activity("Tracing the experiment", progress and processes.is_first()) as show:
        batches = []
        for indices, rows in plan.programs():
            fixed = {name: values[name][index] for name, index in indices.items()}
            program = TracedExperiment(experiment, fixed, plan.traced)
            batches.append(_Batch(program, rows, program.empty(len(rows)), np.zeros(len(rows), bool)))
        header = _header(plan, values, batches)
        processes.require_same(
            json.dumps([header, chunk, out is None]), "the processes were given different sweeps"
        )
        folder = None if out is None else Folder(out, plan, header)
        if folder:
            _resume(folder, batches)

        done = sum(int(batch.done.sum()) for batch in batches)
        failed = sum(count_failures(batch.outputs, batch.done) for batch in batches)

        def report(doing: str = "") -> None:
            show(f"{done:,} of {math.prod(plan.shape):,} runs done, {failed:,} failed{doing}")

        for number, batch in enumerate(batches):
            if batch.done.all():
                continue
            report("; compiling")
            compiled, threads = chunks.fitted(batch.program, mesh, len(batch.rows), chunk, memory)
            report()
            for finished, outputs in _remaining(plan, values, batch, compiled, threads):
                if folder:
                    processes.on_first(functools.partial(folder.save, number, finished, outputs))
                batch.record(finished, outputs)
                done, failed = done + len(finished), failed + count_failures(batch.outputs, finished)
                report()
    return _announced(tabulated(plan, [(batch.rows, batch.outputs) for batch in batches]))


def load(folder: str | os.PathLike[str], *, partial: bool = False) -> Runs:
    """Read a sweep's folder without its experiment. An unfinished sweep needs `partial=True`.

    >>> _ = npalp.sweep(jax.random.uniform, seeds=2, out="runs")
    >>> npalp.sweeps.load("runs").table["seed"].tolist()
    [0, 1]
    """
    held = Folder.existing(folder)
    pieces = [
        (rows[indices], outputs)
        for number, (_, rows) in enumerate(held.plan.programs())
        for indices, outputs in held.saved(number, len(rows))
    ]
    if not pieces:
        raise InputError(f"{folder} holds no finished run")
    runs, total = tabulated(held.plan, pieces), math.prod(held.plan.shape)
    if len(runs.table) < total and not partial:
        raise InputError(
            f"{folder} holds {len(runs.table):,} of {total:,} runs: resume the sweep, or pass partial=True"
        )
    return _announced(runs)


def _mesh(devices: Sequence[jax.Device] | None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    if not isinstance(devices, Sequence) or not all(isinstance(device, jax.Device) for device in devices):
        raise InputError(f"devices must be a list, such as jax.devices()[:2], not {devices!r}")
    if len({device.process_index for device in devices}) < jax.process_count():
        raise InputError("devices must hold at least one device of every process")
    return Mesh(np.array(list(dict.fromkeys(devices))), tuple(BY_RUN))


def _header(plan: Plan, values: dict[str, list[Any]], batches: list[_Batch]) -> dict[str, Any]:
    return {
        "grid": list(plan.labels.items()),
        "traced": plan.traced,
        "seeds": hashlib.sha256(plan.seeds.astype("<i8").tobytes()).hexdigest(),
        "precision": working_dtype().name,
        "programs": [
            [(name, values[name]) for name in plan.traced],
            [batch.program.fingerprint.digest for batch in batches],
        ],
        "versions": f"JAX {jax.__version__} and npalp_jax {_own_version()}",
    }


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("npalp-jax")
    except importlib.metadata.PackageNotFoundError:
        return "from source"


def _resume(folder: Folder, batches: list[_Batch]) -> None:
    """Only the first process reads the folder, so the machines need not share a disk."""

    def read() -> None:
        folder.claim()
        for number, batch in enumerate(batches):
            for indices, outputs in folder.saved(number, len(batch.rows), batch.outputs):
                batch.record(indices, outputs)

    processes.on_first(read)
    for batch in batches:
        batch.done = processes.from_first(batch.done)
        if batch.done.any():
            batch.outputs = {name: processes.from_first(column) for name, column in batch.outputs.items()}


def _remaining(
    plan: Plan, values: dict[str, list[Any]], batch: _Batch, chunk: Chunk, threads: int
) -> Iterator[tuple[np.ndarray, Outputs]]:
    """Do the runs that are left. Yield each chunk's indices in the batch, and its outputs."""
    left = np.flatnonzero(~batch.done)
    cuts = np.split(left, range(chunk.size, len(left), chunk.size))
    inputs = {"seed": plan.seeds} | {name: np.array(values[name], np.float64) for name in plan.traced}

    def call(cut: np.ndarray) -> Callable[[], list[jax.Array]]:
        indices = plan.indices(batch.rows[cut])
        return chunk.prepared([column[indices[name]] for name, column in inputs.items()])

    for cut, arrays in zip(cuts, chunks.in_order(map(call, cuts), threads), strict=True):
        columns = [processes.gathered(array)[: len(cut)] for array in arrays]
        yield cut, dict(zip(batch.outputs, columns, strict=True))


def _announced(runs: Runs) -> Runs:
    if failed := len(runs.failures):
        warnings.warn(
            f"{failed:,} of {len(runs.table):,} runs failed, and are in no average: see `failures`",
            RuntimeWarning,
            stacklevel=3,
        )
    return runs
