"""Print the tables of docs/tuning-results.md."""

import argparse
import dataclasses
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import npalp_jax as npalp
from experiments.noisy_pendulum import DOMAIN as NOISY_PENDULUM
from experiments.tuning import peer
from experiments.tuning.tasks import OTHER_LOGS, REAL_LOGS, first_rows
from npalp_jax._util.pytrees import pytree

Rows = Iterator[tuple[Any, ...]]  # the header first
PEERS = dict(zip(REAL_LOGS, ("fitted Q-iteration", "IQL", "discrete CQL"), strict=True))
GRID = (0.3, 3.0, 30.0, 100.0, 300.0)
QUICK = npalp.PolicyIteration()  # the default solver's values, sooner


def peers(options: argparse.Namespace) -> Rows:
    """Cold `npalp fit` runs beside the best peer known for each log, on the same rows and episodes."""
    yield "Log", "Logged", "`fit`", "Its estimate", "CPU s", "Wall s", "Peer", "Peer's return", "Peer's CPU s"
    for name, make in chosen(REAL_LOGS, options):
        task = make(options.logs)
        with tempfile.TemporaryDirectory() as folder:
            log, output = Path(folder, "log.npz"), Path(folder, "policy.npz")
            names = "state", "action", "reward", "next_state", "terminal", "episode"
            np.savez(log, **{name: getattr(task.data, name) for name in names})
            cold = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
            before, started = children_cpu(), time.perf_counter()
            command = [sys.executable, "-m", "npalp_jax", "fit", log, "-o", output]
            subprocess.run(command, env=cold | {"NPALP_CACHE_DIR": ""}, check=True, stdout=subprocess.DEVNULL)
            seconds = children_cpu() - before, time.perf_counter() - started
            policy = npalp.load(output)
            command = [options.peer_python, peer.__file__, PEERS[name], log, task.env]
            rival = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        ours = task.score(policy), policy.report.estimate.estimated_return, *seconds
        yield name, task.logged_return, *ours, PEERS[name], rival["return"], rival["cpu_seconds"]


def seeds(options: argparse.Namespace) -> Rows:
    """The real logs again, with each `seed` of `fit` from 0."""
    yield "Log", "Mean", "Worst seed", "Best seed"
    for name, make in chosen(REAL_LOGS, options):
        task = make(options.logs)
        scores = [task.score(npalp.fit(task.data, seed=seed, solver=QUICK)) for seed in range(options.runs)]
        yield name, np.mean(scores), min(scores), max(scores)


def others(options: argparse.Namespace) -> Rows:
    """Other logs, beside the standardised metric with the L that the true simulator would pick."""
    yield "Log", "Logged", "Grid's worst", "Grid's best", "`fit`", "Its estimate", "Its choice"
    for name, make in chosen(OTHER_LOGS, options):
        task = make(options.logs)
        grid = [
            task.score(npalp.fit(task.data, lipschitz=value, neighbors=1, solver=QUICK)) for value in GRID
        ]
        policy = npalp.fit(task.data, solver=QUICK)
        trial, estimate = policy.report.chosen, policy.report.estimate.estimated_return
        choice = f"{trial.metric.split('-')[0]}, L = {trial.lipschitz:.3g}, k = {trial.neighbors}"
        yield name, task.logged_return, min(grid), max(grid), task.score(policy), estimate, choice


def variations(options: argparse.Namespace) -> Rows:
    """The real logs again, in other units and with `refine=True`."""
    yield "Log", "Return", "In other units", "Same actions", "Best score", "With the gradient"
    for name, make in chosen(REAL_LOGS, options):
        task = make(options.logs)
        data, units = task.data, np.geomspace(1e-3, 1e3, task.data.state.shape[1])
        changed = dataclasses.replace(
            data, state=data.state * units, next_state=data.next_state * units, reward=data.reward * 3.6
        )
        # Refinement comes last in the search, so one run shows both it and what it must beat.
        policy, converted = (npalp.fit(log, refine=True, solver=QUICK) for log in (data, changed))
        same = np.mean(np.asarray(converted.act(changed.state)) == np.asarray(policy.act(data.state)))
        converted = dataclasses.replace(converted, metric=in_old_units(converted.metric, units))
        scores = (
            max(trial.score for trial in policy.report.trials if (trial.metric == "refined") == refined)
            for refined in (False, True)
        )
        yield name, task.score(policy), task.score(converted), f"{same:.1%}", *scores


def in_old_units(metric: npalp.Metric, units: np.ndarray) -> npalp.Metric:
    weight = np.asarray(metric.weight)
    return dataclasses.replace(
        metric, center=np.float32(metric.center / units), weight=np.float32((weight.T * units).T)
    )


def domains(options: argparse.Namespace) -> Rows:
    """The paper's domains with no hint of its metrics."""
    yield "Domain", "Mean", "Worst run", "Best run"
    settings = {
        "Pendulum, 100 episodes": (npalp.domains.InvertedPendulum(), 100, None),
        "Bicycle, 100 episodes": (npalp.domains.Bicycle(), 100, None),
        "Car, 300 episodes": (npalp.domains.CarOnHill(), 300, None),
        "Noisy pendulum, 1,500 samples": (NOISY_PENDULUM, 250, 1500),
    }
    for name, (domain, episodes, rows) in chosen(settings, options):
        scores = []
        for run in range(options.runs):
            train, test = jax.random.split(jax.random.key(run))
            data = first_rows(npalp.domains.collect(domain, train, episodes).data, rows)
            result = npalp.domains.evaluate(domain, npalp.fit(data, domain.discount, solver=QUICK), test, 20)
            scores.append(float(np.mean(result.discounted_returns if "Car" in name else result.returns)))
        yield name, np.mean(scores), min(scores), max(scores)


@pytree
class ErnstsCar(npalp.domains.CarOnHill):
    def start(self, key: jax.Array) -> jax.Array:
        return self.evaluation_start(key)


def yardstick(options: argparse.Namespace) -> Rows:
    """Ernst's measure on the car: discount 0.95, uncut episodes from one start, and 289 evaluation starts."""
    yield "Episodes", "The paper's metric and L", "`fit`", "Fitted Q-iteration"
    car, key = ErnstsCar(), jax.random.key(0)
    step = jax.jit(jax.vmap(car.step, (None, 0, 0)))

    def score(act: peer.Act) -> float:
        state = np.float32([[0.125 * i, 0.375 * j] for i in range(-8, 9) for j in range(-8, 9)])
        running, total = np.ones(len(state), bool), 0.0
        for elapsed in range(150):
            reached, reward, ended = jax.device_get(step(key, state, np.float32(act(state))))
            total += 0.95**elapsed * (running * reward).mean()
            running &= ~ended
            state = np.where(running[:, None], reached, state)
        return total

    for _, episodes in chosen({f"{count} episodes": count for count in (100, 300, 1000)}, options):
        scores = []
        for run in range(options.runs):
            data = npalp.domains.collect(
                car, jax.random.key(run), episodes, steps=2000, capacity=100 * episodes
            ).data
            data = first_rows(data, int(data.valid.sum()))
            plain = npalp.fit(
                data, 0.95, lipschitz=car.lipschitz, metric=car.metric(data), neighbors=1, solver=QUICK
            )
            trees = peer.fitted_q_iteration(vars(data), 0.95, iterations=50)
            scores.append([score(plain.act), score(npalp.fit(data, 0.95, solver=QUICK).act), score(trees)])
        yield episodes, *np.mean(scores, axis=0).round(3)


def chosen(entries: dict[str, Any], options: argparse.Namespace) -> list[tuple[str, Any]]:
    return [(name, entry) for name, entry in entries.items() if any(part in name for part in options.only)]


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    tables = {table.__name__: table for table in (peers, seeds, others, variations, domains, yardstick)}
    parser = argparse.ArgumentParser(prog="python -m experiments.tuning", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--logs", type=Path, default=Path(), help="the folder of public logs")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python with d3rlpy and scikit-learn")
    parser.add_argument("--only", nargs="+", default=[""], help="only the rows whose names hold one of these")
    parser.add_argument("--runs", type=int, default=10, help="for each row of the tables that take a mean")
    arguments = parser.parse_args()
    for number, row in enumerate(tables[arguments.table](arguments)):
        cells = [
            f"{cell:,.{0 if abs(cell) >= 1000 else 1 if abs(cell) >= 1 else 3}f}"
            if isinstance(cell, float)
            else str(cell)
            for cell in row
        ]
        print(
            "| " + " | ".join(cells) + " |" + ("" if number else "\n" + "|---" * len(row) + "|"), flush=True
        )
