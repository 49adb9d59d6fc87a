"""The entry points under jit, vmap, shard_map and export."""

import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.data.transitions import checked
from npalp_jax.lp import optimize, problem
from npalp_jax.lp.segment_sum import SegmentSum
from tests.problems import assert_close, exact_q, random_log, stack

LOGS = [random_log(seed) for seed in range(4)]


def test_jit_and_nested_vmap_match_the_exact_answer():
    lipschitz, discount = np.array([0.5, 3.0]), np.array([0.5, 0.9, 0.95, 0.99])
    over_logs = jax.vmap(npalp.solve, (0, None, 0))
    solutions = jax.jit(jax.vmap(over_logs, (None, 0, None)))(stack(LOGS), lipschitz, discount).check()
    for i, j in np.ndindex(2, 4):
        assert_close(solutions.q[i, j], exact_q(LOGS[j], lipschitz[i], discount[j]), 1e-4)


def test_the_accelerators_code_matches_the_exact_answer(monkeypatch):
    """Its kernel, sums, blocks of steps and batching, on a size that no other test has traced."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *operands, cpu, default: default(*operands))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    logs = [random_log(seed, rows=301) for seed in range(4)]

    def q(data, lipschitz):
        program, _ = problem.assemble(problem.make_problem(checked(data), lipschitz, 0.9, None, 1))
        optimum = optimize.optimize_compiled(program, npalp.PDHG())
        return program.backup(optimum.value), optimum.handover_residual

    lipschitz = np.array([0.0, 1.0, 10.0, 100.0])
    found, residual = jax.jit(jax.vmap(q))(stack(logs), lipschitz)
    assert (residual <= 1e-3).all()
    for lane, data in enumerate(logs):
        assert_close(found[lane], exact_q(data, lipschitz[lane], 0.9), 1e-5)


def test_the_accelerators_sum_adds_seldom_to_one_address():
    random = np.random.default_rng(0)
    index = np.where(random.random(100_001) < 0.9, 7, random.integers(500, size=100_001)).astype(np.int32)
    mass = random.integers(10, size=len(index)).astype(np.float32)

    @jax.jit
    def total(index, mass):
        segment_sum = SegmentSum.by(index)
        return segment_sum.add_by_blocks(jnp.zeros(500), mass), (segment_sum.address == 7).sum()

    sums, additions = total(index, mass)
    np.testing.assert_array_equal(sums, np.bincount(index, mass))
    assert additions < 1000


@pytest.mark.parametrize(("neighbors", "solver"), [(1, npalp.PDHG()), (3, npalp.PolicyIteration())])
def test_shard_map_matches_one_device(neighbors, solver):
    domain = npalp.domains.InvertedPendulum()

    def run(seed, lipschitz):
        key = jax.random.key(seed[0])
        data = npalp.domains.collect(domain, key, 8).data
        solution = npalp.solve(data, lipschitz[0], 0.9, neighbors=neighbors, solver=solver)
        return solution.q[None], npalp.domains.evaluate(domain, solution.policy, key, steps=3).returns

    mesh = jax.make_mesh((2,), ("seed",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    spec, seeds, lipschitz = jax.P("seed"), np.array([0, 1]), np.array([1.0, 5.0])
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec))(seeds, lipschitz)
    alone = jax.jit(run)(seeds[1:], lipschitz[1:])
    chex.assert_trees_all_close(
        jax.tree.map(lambda x: np.asarray(x)[1:], sharded), alone, rtol=1e-4, atol=1e-4
    )


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_new_numbers_do_not_recompile(compilations):
    jax.jit(lambda x: x + 1)(0)
    assert compilations
    npalp.solve(random_log(0), 1.0, 0.9)
    npalp.fit(random_log(0, rows=50), 0.9, lipschitz=1.0)
    compilations.clear()
    npalp.solve(random_log(1), 7, np.float32(0.5))
    npalp.fit(random_log(1, rows=57), 0.8, lipschitz=3)
    assert not compilations


@pytest.mark.core
def test_solve_act_and_rollout_lower_for_accelerators():
    domain = npalp.domains.InvertedPendulum()

    def run(seed, episodes, neighbors):
        key = jax.random.key(seed)
        data = npalp.domains.collect(domain, key, episodes).data
        solution = npalp.solve(data, 10.0, 0.98, metric=domain.metric(data), neighbors=neighbors)
        return solution.policy.act(jnp.zeros((9, 2))), npalp.domains.evaluate(domain, solution.policy, key)

    for function, seed in (
        (functools.partial(run, episodes=30_000, neighbors=3), np.int32(0)),
        (jax.vmap(functools.partial(run, episodes=20, neighbors=1)), np.arange(3)),
    ):
        flat = jax.jit(lambda seed, function=function: jax.tree.leaves(function(seed)))
        module = jax.export.export(flat, platforms=["cuda", "tpu"])(seed).mlir_module()
        assert ("stablehlo.popcnt" in module) == (seed.ndim == 0)  # only the large solve prunes
        assert "stablehlo.while" in module
        assert "callback" not in module
        products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)


def test_importing_changes_no_jax_setting():
    script = (
        "import jax; before = dict(jax.config.values); from npalp_jax import *; import npalp_jax.cli;"
        "assert solve and all(jax.config.values[name] == value for name, value in before.items())"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
