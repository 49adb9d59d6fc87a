"""The pruned search and the search shared among devices, against NumPy and against one device."""

import dataclasses
import functools
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import envelope
from npalp_jax.data.transitions import checked
from npalp_jax.envelope import pruned
from npalp_jax.envelope.layout import lay_out
from npalp_jax.lp import problem
from tests import problems

SIZE = 2001


def two_devices():
    return jax.make_mesh((2,), ("device",), devices=jax.devices("cpu"))


def cases(width, queries):
    """Yield (apex, height, slope, points), in multiples of 1/16, so that float32 keeps every tie."""
    random = np.random.default_rng(width)
    apex, points = random.integers(-200, 200, (SIZE, width)), random.integers(-200, 200, (queries, width))
    rough, flat, one = random.integers(-80, 80, SIZE) / 16, np.zeros(SIZE), np.ones(SIZE)
    yield apex, rough, random.integers(1, 4, SIZE), points
    yield apex, apex[:, 0] * 2.0, one, points  # a hill steeper than the cones, so far ones win
    yield apex // 40, flat, one, points // 40  # ties across many tiles
    yield apex, flat, flat, points  # all tie
    yield apex, np.where(np.arange(SIZE) % 1000 == 7, rough, -np.inf), one, points  # two cones are present
    yield apex, flat - np.inf, one, points
    yield np.r_[apex[:-1], [[10**6] * width]], rough, one, np.r_[[[-(10**5)] * width], points[1:]]
    yield apex * 0, rough, one, points * 0


@pytest.mark.parametrize(
    ("width", "queries", "norm", "count", "precision"),
    [
        pytest.param(2, SIZE, 1, 1, np.float32, marks=pytest.mark.core),
        (3, 700, math.inf, 3, np.float64),
    ],
    indirect=["precision"],
)
def test_pruning_matches_a_stable_sort(width, queries, norm, count, precision):
    for apex, height, slope, points in cases(width, queries):
        scores = problems.envelope(apex, height, slope, points, norm)
        expected = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        expected = np.where(np.take_along_axis(scores, expected, 1) > -np.inf, expected, expected[:, :1])
        apex, height, slope, points = map(precision, (apex, height, slope, points))
        cones, layout = (
            envelope.Cones(apex=apex, height=height, slope=slope, norm=norm),
            lay_out(apex, points),
        )
        found, _ = never_giving_up(cones, layout.tiles, points[layout.packets], count)
        np.testing.assert_array_equal(found, expected.T[:, layout.packets])
        if count == 1:
            np.testing.assert_array_equal(envelope.highest(cones, points, layout), expected[:, 0])


never_giving_up = jax.jit(functools.partial(pruned.search, lanes=512, most_share=np.inf), static_argnums=3)


def test_pruning_skips_most_pairs_and_a_nan_point_spoils_no_other():
    apex, height, slope, points = map(np.float32, next(cases(2, SIZE)))
    cones = envelope.Cones(apex=apex, height=height, slope=slope * 0 + 1, norm=1)
    layout = lay_out(apex, points)
    assert never_giving_up(cones, layout.tiles, points[layout.packets], 1)[1] < 0.25
    expected = problems.envelope(apex, height, 1, points, 1).argmax(axis=1)
    points[5], points[900], expected[[5, 900]] = np.nan, np.inf, 0
    np.testing.assert_array_equal(envelope.highest(cones, points, lay_out(apex, points)), expected)


def test_small_problems_do_not_prune_and_large_ones_do():
    def prunes(rows, width):
        points = jax.ShapeDtypeStruct((rows, width), np.float32)
        return jax.eval_shape(envelope.reusable_layout, points, points) is not None

    assert [prunes(*size) for size in ((4000, 2), (10_000, 4), (10**6, 8), (10**6, 64))] == [0, 1, 1, 0]


@pytest.fixture
def always_pruning(monkeypatch):
    """For a size that no other test has compiled."""
    monkeypatch.setattr(envelope, "MIN_REUSED_SIZE", 1)
    data = problems.random_log(0, rows=703)
    assert (
        problem.assemble.eval_shape(problem.make_problem(checked(data), 1.0, 0.9, None, 1))[0].layout
        is not None
    )
    return data


@pytest.mark.core
def test_a_pruned_solve_on_two_devices_is_that_of_one(always_pruning):
    data, solver = always_pruning, npalp.PolicyIteration()
    for lipschitz in (0.0, 20.0):  # at 0 the dense search takes over
        alone = npalp.solve(data, lipschitz, 0.9, solver=solver)
        shared = npalp.solve(data, lipschitz, 0.9, solver=solver, mesh=two_devices())
        problems.assert_close(alone.q, problems.exact_q(data, lipschitz, 0.9), 1e-5)
        assert len(shared.q.sharding.device_set) == 2
        chex.assert_trees_all_equal(
            *jax.device_get([dataclasses.replace(s, handover_residual=0) for s in (alone, shared)])
        )


def test_pruning_composes_with_shard_map_vmap_and_jvp(always_pruning):
    def value_and_slope(lipschitz):
        def mean_value(lipschitz):
            return npalp.solve(always_pruning, lipschitz, 0.9, solver=npalp.PolicyIteration()).q.mean()

        return jax.jvp(mean_value, (lipschitz,), (jnp.ones_like(lipschitz),))

    grid, spec = np.array([3.0, 5.0, 8.0, 30.0]), jax.P("device")
    run = jax.shard_map(jax.vmap(value_and_slope), mesh=two_devices(), in_specs=spec, out_specs=spec)
    found = jax.jit(run)(jax.device_put(grid, jax.NamedSharding(two_devices(), spec)))
    here, ahead = (
        np.array([problems.exact_q(always_pruning, x + step, 0.9).mean() for x in grid]) for step in (0, 1e-6)
    )
    np.testing.assert_allclose(found, [here, (ahead - here) / 1e-6], rtol=1e-3)


def test_devices_share_the_points_of_a_dense_search():
    apex, height, slope, points = map(np.float32, next(cases(2, 7)))
    cones, mesh = (
        envelope.Cones(apex=apex, height=height, slope=slope, norm=1),
        problem.checked_mesh(two_devices()),
    )
    search = jax.jit(functools.partial(envelope.several_highest, count=2, mesh=mesh))
    expected = np.argsort(-problems.envelope(apex, height, slope, points, 1), axis=1, kind="stable")[:, :2]
    np.testing.assert_array_equal(search(cones, points).T, expected)
    assert f"f32[4,{SIZE}]" in search.lower(cones, points).compile().as_text()
    with pytest.raises(npalp.InputError, match="mesh must be"):
        npalp.solve(problems.random_log(0), 1.0, 0.9, mesh=jax.devices())
