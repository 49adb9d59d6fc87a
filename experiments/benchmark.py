"""Time the library beside its rivals, on whatever device JAX finds, and print the tables of docs/speed.md.

Name the tables to run, or none for all. All together take about five minutes on two cores.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import npalp_jax as npalp
from experiments.printed_lp import solve_as_printed
from experiments.rival_kernels import numba_kernel, plain_argmax
from npalp_jax import envelope

PENDULUM = npalp.domains.InvertedPendulum()
DOMAINS = {"pendulum": PENDULUM, "car": npalp.domains.CarOnHill(), "bicycle": npalp.domains.Bicycle()}
HIGHS_DEFAULT = 1e-7
Rows = Iterator[list[str]]


def seconds(*calls: Callable[[], Any], repeats: int = 5) -> list[float]:
    """Return each call's least time after compilation. They take turns, so that drift hits them alike."""
    times = np.empty((repeats + 1, len(calls)))
    for place in np.ndindex(times.shape):
        started = time.perf_counter()
        jax.block_until_ready(calls[place[1]]())
        times[place] = time.perf_counter() - started
    return times[1:].min(axis=0).tolist()


def sampled(domain: npalp.domains.Domain, rows: int) -> tuple[npalp.Transitions, dict[str, Any]]:
    """Return exactly `rows` random transitions, and the paper's discount and metric for them."""
    episodes = int(1.3 * rows / domain.random_episode_length[0]) + 10
    data = jax.device_get(npalp.domains.collect(domain, jax.random.key(7), episodes).data)
    data = jax.tree.map(lambda column: column[:rows], data)
    assert data.valid.all()
    return data, {"discount": domain.discount, "metric": domain.metric(data)}


def kernel() -> Rows:
    yield ["Points", "Dimensions", "Ours, 1e9 pairs/s", "Over plain `argmax`", "Over Numba"]
    random = np.random.default_rng(0)
    for size, width in ((1001, 2), (10_000, 2), (10_000, 8), (20_011, 4)):
        points, apex = random.normal(size=(2, size, width)).astype(np.float32)
        height, slope = random.normal(size=size).astype(np.float32), np.float32(3)
        cones = envelope.Cones(apex=apex, height=height, slope=np.full(size, slope))
        calls = (
            functools.partial(jax.jit(envelope.highest), *jax.device_put((cones, points))),
            functools.partial(plain_argmax, *jax.device_put((points, apex, height, slope))),
            functools.partial(numba_kernel(width), points, apex, height, slope),
        )
        assert all(np.mean(call() == calls[0]()) > 0.999 for call in calls[1:])
        # Not in turns: Numba's threads spin for a while after each call.
        ours, plain, numba = (seconds(call, repeats=n)[0] for call, n in zip(calls, (30, 2, 30), strict=True))
        yield [
            f"{size:,}",
            f"{width}",
            f"{size**2 / ours / 1e9:.1f}",
            f"{plain / ours:.0f}",
            f"{numba / ours:.2f}",
        ]


def printed() -> Rows:
    yield ["Rows", "HiGHS", "Default solve", "Ratio", "With compilation", "Difference / largest value"]
    for rows in (250, 1000):
        data, settings = sampled(PENDULUM, rows)
        solve = functools.partial(npalp.solve, data, PENDULUM.lipschitz, **settings)
        embedded = {name: settings["metric"].embed(getattr(data, name)) for name in ("state", "next_state")}
        jax.clear_caches()
        started = time.perf_counter()
        q = solve().check().q
        cold = time.perf_counter() - started
        expected = solve_as_printed(
            npalp.Transitions(**vars(data) | embedded),
            PENDULUM.lipschitz,
            PENDULUM.discount,
            tolerance=HIGHS_DEFAULT,
        ).q
        highs, (ours,) = time.perf_counter() - started - cold, seconds(solve)
        error = abs(q - expected).max() / abs(expected).max()
        yield [
            f"{rows:,}",
            f"{highs:.1f} s",
            f"{ours:.4f} s",
            f"{highs / ours:,.0f}",
            f"{cold:.1f} s",
            f"{error:.0e}",
        ]


def solvers() -> Rows:
    yield [
        "Domain",
        "Rows",
        "Default",
        "PDHG alone",
        "`PolicyIteration`",
        "Hand-over residual",
        "Error of PDHG alone",
    ]
    for name, rows in (("pendulum", 1000), *((name, 10_000) for name in DOMAINS), ("car", 30_001)):
        data, settings = sampled(DOMAINS[name], rows)
        calls = [
            functools.partial(npalp.solve, data, DOMAINS[name].lipschitz, solver=solver, **settings)
            for solver in (npalp.PDHG(), npalp.PDHG(crossover=False), npalp.PolicyIteration())
        ]
        exact, alone = calls[0]().check(), calls[1]().check()
        error = abs(alone.q - exact.q).max() / abs(exact.q).max()
        times = [f"{taken:.3f} s" for taken in seconds(*calls, repeats=2)]
        yield [name, f"{rows:,}", *times, f"{exact.handover_residual:.0e}", f"{error:.0e}"]


def interfaces() -> Rows:
    yield ["Call, on the pendulum", "Time"]
    data, settings = sampled(PENDULUM, 10_000)
    fit = functools.partial(npalp.fit, data, lipschitz=PENDULUM.lipschitz, progress=False, **settings)
    policy = fit()

    @jax.jit
    @jax.vmap
    def run(key: jax.Array) -> jax.Array:
        data = npalp.domains.collect(PENDULUM, key, 100).data
        solution = npalp.solve(data, PENDULUM.lipschitz, PENDULUM.discount, metric=PENDULUM.metric(data))
        return npalp.domains.evaluate(PENDULUM, solution.policy, key).returns

    calls = {
        "`fit`, 10,000 rows": fit,
        "`act`, one state": functools.partial(policy.act, data.state[0]),
        "`act`, 10,000 states": functools.partial(policy.act, data.state),
        "`jit(vmap(act))`, 10,000 states": functools.partial(jax.jit(jax.vmap(policy.act)), data.state),
        "`jit(vmap(...))` of 64 runs: 100 episodes, solve, 3,000 steps": functools.partial(
            run, jax.random.split(jax.random.key(0), 64)
        ),
    }
    for name, call in calls.items():
        yield [name, f"{1000 * seconds(call)[0]:,.2f} ms"]


def derivative() -> Rows:
    yield ["Domain", "Solver", "Solve", "With gradient / solve", "Scratch memory: solve, with gradient"]
    for name, domain in DOMAINS.items():
        data, settings = sampled(domain, 10_000)
        for solver in (npalp.PDHG(), npalp.PolicyIteration()):

            def mean_value(
                lipschitz: jax.Array, settings: dict, data: npalp.Transitions, solver: Any
            ) -> jax.Array:
                return npalp.solve(data, lipschitz, solver=solver, **settings).q.mean()

            arguments = domain.lipschitz, settings, data, solver
            both = [
                jax.jit(f).lower(*arguments).compile()
                for f in (mean_value, jax.value_and_grad(mean_value, (0, 1)))
            ]
            alone, with_gradient = seconds(*(functools.partial(f, *arguments) for f in both))
            memory = ", ".join(f"{f.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB" for f in both)
            yield [
                name,
                f"`{type(solver).__name__}`",
                f"{alone:.3f} s",
                f"{with_gradient / alone:.2f}",
                memory,
            ]


def path() -> Rows:
    yield ["Domain", "50-point path", "Over 50 default solves", "Over 50 `PolicyIteration` solves"]
    for name, domain in DOMAINS.items():
        data, settings = sampled(domain, 10_000)
        grid = domain.lipschitz * np.logspace(-1, 1, 50)
        (warm,) = seconds(functools.partial(npalp.path, data, grid, **settings), repeats=1)
        ratios = []
        for solver in (npalp.PDHG(), npalp.PolicyIteration()):
            solve = functools.partial(npalp.solve, data, solver=solver, **settings)
            solve(grid[0]).check()
            started = time.perf_counter()
            for lipschitz in grid:
                solve(lipschitz).check()
            ratios.append(f"{warm / (time.perf_counter() - started):.2f}")
        yield [name, f"{warm:.1f} s", *ratios]


def main() -> None:
    tables = {table.__name__: table for table in (kernel, solvers, interfaces, derivative, path, printed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(tables))
    names = parser.parse_args().tables or list(tables)
    if unknown := set(names) - set(tables):
        parser.error(f"no table named {unknown.pop()}")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    for name in names:
        print(f"\n{name}\n")
        for number, row in enumerate(tables[name]()):
            print(
                "| " + " | ".join(row) + " |" + ("\n" + "|---" * len(row) + "|") * (number == 0), flush=True
            )


if __name__ == "__main__":
    main()
