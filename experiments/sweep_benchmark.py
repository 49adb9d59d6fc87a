"""Time and measure sweeps, and print the tables of docs/sweeps.md."""

import argparse
import functools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import numpy as np

import npalp_jax as npalp
from experiments import numpy_pendulum
from experiments.benchmark import PENDULUM, Rows, seconds
from npalp_jax.data.transitions import checked
from npalp_jax.lp.optimize import optimize
from npalp_jax.lp.problem import assemble, make_problem

RUNS = 1024
SOLVERS = {"default solver": npalp.PDHG(), "`PolicyIteration`": npalp.PolicyIteration()}


def pendulum_sweep(seeds: int, solver: Any, **options: Any) -> np.ndarray:
    experiment = functools.partial(npalp.sweeps.npalp_trial, domain=PENDULUM, solver=solver)
    return npalp.sweep(experiment, seeds, progress=False, **options).table["return"].to_numpy()


def fresh_processes(count: int) -> ProcessPoolExecutor:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def timed(function: Any, *arguments: Any) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def rate() -> Rows:
    yield ["Program", "Runs a second", "Over HiGHS", "Over tuned HiGHS", "With compilation", "Mean return"]
    cores, rows = os.cpu_count() or 1, {}
    with fresh_processes(cores) as pool:

        def rival(runs: int, options: dict[str, int]) -> np.ndarray:
            share = functools.partial(numpy_pendulum.returns, runs=runs // cores, options=options)
            return np.concatenate(list(pool.map(share, range(cores))))

        rival(cores, {})  # starts the processes
        for name, options in (("HiGHS", {}), ("tuned HiGHS", numpy_pendulum.TUNED)):
            rows[f"NumPy and {name}"] = "", *timed(rival, RUNS, options)
    rival_times = [taken for _, taken, _ in rows.values()]
    for name, solver in SOLVERS.items():
        cold, warm = (timed(pendulum_sweep, RUNS, solver) for _ in range(2))
        rows[f"`sweep`, {name}"] = f"{RUNS / cold[0]:.0f} a second", *warm
    for name, (first, taken, returns) in rows.items():
        ratios = [f"{other / taken:.1f}" for other in rival_times]
        yield [name, f"{RUNS / taken:.0f}", *ratios, first, f"{returns.mean():,.0f}"]


def lanes() -> Rows:
    """One run in sixteen has a long horizon and a small L, and needs many more iterations."""
    yield ["64 default solves", "Time", "Over `lax.map`"]

    def collected(key: jax.Array) -> tuple[npalp.Transitions, jax.Array, jax.Array, npalp.Metric]:
        data = npalp.domains.collect(PENDULUM, key, 100).data
        hard = jax.random.key_data(key)[-1] % 16 == 0
        return data, jax.numpy.where(hard, 0.1, 10), jax.numpy.where(hard, 0.999, 0.98), PENDULUM.metric(data)

    def plain(key: jax.Array) -> jax.Array:
        """Leave out the batching rule of `solve`."""
        data, *settings = collected(key)
        return optimize(assemble(make_problem(checked(data), *settings, 1))[0], npalp.PDHG()).value.max()

    def ours(key: jax.Array) -> jax.Array:
        *arguments, metric = collected(key)
        return npalp.solve(*arguments, metric=metric).q.max()

    keys = jax.vmap(jax.random.key)(np.arange(64))
    calls = {
        "`lax.map`": functools.partial(jax.jit(functools.partial(jax.lax.map, plain)), keys),
        "`vmap`, every lane waiting for the slowest": functools.partial(jax.jit(jax.vmap(plain)), keys),
        "`vmap` of `solve`": functools.partial(jax.jit(jax.vmap(ours)), keys),
        "`sweep`": lambda: npalp.sweep(ours, len(keys), progress=False).table.shape,
    }
    times = seconds(*calls.values(), repeats=1)
    for name, taken in zip(calls, times, strict=True):
        yield [name, f"{taken:.2f} s", f"{taken / times[0]:.2f}"]


def peak_megabytes(seeds: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        pendulum_sweep(seeds, npalp.PolicyIteration(), out=folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def memory() -> Rows:
    yield ["Seeds", "Peak memory of a fresh process"]
    for seeds in (100, 1000, 10_000):
        with fresh_processes(1) as pool:
            yield [f"{seeds:,}", f"{pool.submit(peak_megabytes, seeds).result():,.0f} MB"]


def main() -> None:
    tables = {"rate": rate, "lanes": lanes, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    header, *rows = tables[parser.parse_args().table]()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
