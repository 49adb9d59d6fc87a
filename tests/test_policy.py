import dataclasses

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.envelope import Cones
from tests.problems import ROWS, assert_close, envelope, exact_q, log_of, random_log

DATA = random_log(0)
QUERIES = 2 * np.random.default_rng(1).normal(size=(200, 2))


@pytest.mark.core
def test_value_act_and_explain_match_the_envelope():
    policy = npalp.solve(DATA, 2.0, 0.9).policy
    scores = envelope(DATA.state, exact_q(DATA, 2.0, 0.9), 2.0, QUERIES)
    distances, row = -envelope(DATA.state, np.zeros(ROWS), 1.0, QUERIES), scores.argmax(axis=1)
    for each in (policy, policy.sparsify()):
        assert_close(each.value(QUERIES), scores.max(axis=1), 1e-5)
        np.testing.assert_array_equal(each.act(QUERIES), DATA.action[row])
        explanation = each.explain(QUERIES)
        np.testing.assert_array_equal(explanation.row, row)
        np.testing.assert_array_equal(explanation.action, DATA.action[row])
        assert_close(explanation.value, scores.max(axis=1), 1e-5)
        assert_close(explanation.logged_state, DATA.state[row], 1e-5)
        assert_close(explanation.distance, distances[np.arange(200), row], 1e-5)
        assert_close(explanation.distance_to_data, distances.min(axis=1), 1e-5)
    assert len(policy.sparsify().row) == len(
        set(envelope(DATA.state, exact_q(DATA, 2.0, 0.9), 2.0, DATA.state).argmax(1))
    )


def test_batch_axes_jit_and_vmap_agree(fitted):
    _, policy = fitted
    actions = policy.act(QUERIES)
    assert policy.act(QUERIES[3]) == actions[3]
    assert policy.value(QUERIES[3]).shape == ()
    assert policy.act(np.zeros((0, 2))).shape == (0,)
    np.testing.assert_array_equal(policy.act(QUERIES.reshape(4, 50, 2)), actions.reshape(4, 50))
    np.testing.assert_array_equal(jax.jit(jax.vmap(policy.act))(QUERIES), actions)
    np.testing.assert_array_equal(jax.jit(npalp.Policy.act)(policy, QUERIES), actions)


@pytest.mark.parametrize("lipschitz", [0.0, 0.3, 5.0, [0.5, 2.0, 8.0]])
def test_sparsify_changes_no_value_with_duplicates_and_ties(lipschitz):
    for seed in range(5):
        data = random_log(seed)
        data = dataclasses.replace(data, state=data.state.round(), reward=data.reward.round())
        policy = npalp.solve(data, lipschitz, 0.9).policy
        assert len(policy.sparsify().row) < ROWS
        assert_close(policy.sparsify().value(QUERIES), policy.value(QUERIES), 1e-6)


def test_a_sample_with_no_dual_weight_is_kept_if_it_wins_somewhere():
    solution = npalp.solve(
        log_of((0, 0, 1.0, 0, False), (50, 1, 2.0, 0, True), (0, 2, 0.0, 0, True)), 1.0, 0.9
    )
    assert solution.dual[1] == 0
    assert solution.policy.sparsify().row.tolist() == [0, 1]


@pytest.mark.parametrize(
    "action",
    [
        np.linspace(20.1, 30.1, ROWS),
        2**40 + np.arange(ROWS),
        np.arange(ROWS, dtype=np.uint8)[:, None],
        np.arange(ROWS * 6, dtype=np.float32).reshape(ROWS, 2, 3),
        np.arange(ROWS) % 2 == 0,
    ],
)
def test_actions_come_back_with_their_dtype_and_shape(action, tmp_path):
    policy = npalp.fit(dataclasses.replace(DATA, action=action), 0.9, lipschitz=2.0)
    policy.save(tmp_path / "policy.npz")
    for each in (policy, npalp.load(tmp_path / "policy.npz")):
        np.testing.assert_array_equal(each.act(QUERIES), action[each.explain(QUERIES).row], strict=True)


def test_bad_states_raise_outside_a_trace_and_give_nan_inside():
    policy = npalp.fit(dataclasses.replace(DATA, action=np.ones(ROWS, np.float32)), 0.9, lipschitz=2.0)
    with pytest.raises(npalp.InputError, match=r"one state has shape \(2,\)"):
        policy.act([1.0, 2.0, 3.0])
    with pytest.raises(npalp.InputError, match="nan in row 1, column 0"):
        policy.act([[1.0, 2.0], [np.nan, 0.0]])
    states = np.array([[np.nan, 0.0], [0.0, 0.0]])
    for method in (policy.act, policy.value):
        assert np.isnan(jax.jit(method)(states)).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_state_whose_distance_overflows_raises(fitted, dtype):
    policy = dataclasses.replace(fitted[1], action=fitted[1].action.astype(dtype))
    far = np.array([1e30, 0.0])
    on_device = dataclasses.replace(policy, action=jax.device_put(policy.action))
    for method in (policy.act, policy.explain, on_device.act):
        with pytest.raises(npalp.InputError, match="too far from the data"):
            method(far)


@pytest.mark.parametrize(
    "metric",
    [
        npalp.Metric.scaled([0.1, 0.3]),
        npalp.Metric.linear([[0.3], [0.7]]),
        npalp.Metric.linear([[0.3, 1], [0.7, 0]], norm=np.inf),
    ],
)
def test_one_state_gets_the_action_that_it_gets_in_a_batch(fitted, metric):
    """On a grid with few heights, where many cones tie or nearly tie."""
    random = np.random.default_rng(0)
    grid = random.integers(-8, 8, (ROWS + 200, 2)) / 2
    height = np.where(np.arange(ROWS) < 3, -np.inf, random.integers(3, size=ROWS) / 10).astype(np.float32)
    cones = Cones(apex=metric.embed(grid[:ROWS]), height=height, slope=np.ones_like(height), norm=metric.norm)
    policy = dataclasses.replace(fitted[1], metric=metric, cones=cones, action=np.arange(ROWS))
    states = grid[ROWS:]
    np.testing.assert_array_equal([policy.act(state) for state in states], policy.act(states), strict=True)
    assert 100 < sum(policy._numpy_search.winner(state) is not None for state in states) < 200
