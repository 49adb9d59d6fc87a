"""A learned model as a domain."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import domains
from npalp_jax.data.repeats import conflicting_rows
from tests.problems import log_of

KEY = jax.random.key(0)
EPISODES, STEPS, SETPOINT = 40, 15, 350.0


def heated(kelvin, watts):
    return kelvin + 0.2 * (SETPOINT - kelvin) + 0.02 * (watts - 500)


def cost(kelvin):
    return (kelvin - SETPOINT) ** 2


def run(act):
    kelvin, rows = np.linspace(-10, 10, EPISODES)[:, None] + SETPOINT, []
    for _ in range(STEPS):
        watts = act(kelvin)
        rows.append((kelvin, watts, -cost(kelvin[:, 0]), heated(kelvin, watts)))
        kelvin = rows[-1][-1]
    state, action, reward, reached = (np.concatenate(np.swapaxes(c, 0, 1)) for c in zip(*rows, strict=True))
    return npalp.Transitions(
        state=state,
        action=action,
        reward=reward,
        next_state=reached,
        terminal=np.zeros(len(state), bool),
        notes=npalp.Notes(state_names=["kelvin"]),
    )


RANDOM = np.random.default_rng(0)
DATA = run(lambda kelvin: RANDOM.uniform(300, 700, kelvin.shape))


@pytest.fixture(scope="module")
def model():
    return npalp.model.learn(DATA, 0.9)


def test_collected_rows_follow_the_plant_in_the_logs_units(model):
    data = jax.device_get(domains.collect(model, KEY, 30).data)
    rows = data.valid & ~data.terminal
    assert rows.sum() > 0.9 * 30 * STEPS
    assert data.notes.state_names == ("kelvin",)
    assert 300 <= data.action[rows].min() < 320 < 680 < data.action[rows].max() <= 700
    np.testing.assert_allclose(data.next_state[rows], heated(data.state, data.action)[rows], atol=0.02)
    np.testing.assert_allclose(data.reward[rows], -cost(data.state[rows, 0]), rtol=0.05, atol=0.5)


def test_a_policy_earns_in_the_model_what_it_does_in_the_plant(model):
    policy = npalp.fit(DATA, 0.9, lipschitz=100.0, neighbors=1)
    evaluation = domains.evaluate(model, policy, KEY, 1000)
    assert np.median(evaluation.lengths) == STEPS
    assert evaluation.returns.mean() == pytest.approx(run(policy.act).reward.sum() / EPISODES, rel=0.1)


def test_leaving_the_data_ends_an_episode_at_the_worst_reward(model):
    evaluation = domains.evaluate(model, lambda kelvin: jnp.full(1, 5000.0), KEY, 4)
    assert evaluation.lengths.tolist() == [1] * 4
    np.testing.assert_allclose(evaluation.returns, STEPS * DATA.reward.min(), rtol=1e-5)


def test_a_sweep_learns_from_the_model(model):
    def experiment(key):
        return npalp.sweeps.npalp_trial(key, model, 20, solver=npalp.PolicyIteration(), test_episodes=20)

    runs = npalp.sweep(experiment, 2, progress=False)
    assert runs.failures.empty
    assert (runs.table["return"] > 0.7 * DATA.reward.sum() / EPISODES).all()


def test_a_table_draws_its_logged_outcomes_and_endings():
    rows = [(0, 5, 1, 1, False), (1, 5, 2, 0, True), (0, 5, 1, 1, False), (1, 7, 4, 0, True)]
    model = npalp.model.learn(log_of(*rows, (0, 7, 8, 0, True)))
    data = jax.device_get(domains.collect(model, KEY, 50, steps=3).data)
    drawn = np.c_[data.state, data.action, data.reward, data.terminal][data.valid].round(4)
    assert set(map(tuple, drawn)) == {(0, 5, 1, 0), (1, 5, 2, 1), (1, 7, 4, 1), (0, 7, 8, 1)}


def test_bad_arguments_are_named(model):
    with pytest.raises(npalp.InputError, match="discount must be"):
        npalp.model.learn(DATA, 1.0)
    with pytest.raises(npalp.InputError, match="reward is nan in row 0"):
        npalp.model.learn(dataclasses.replace(DATA, reward=DATA.reward * np.nan))
    with pytest.raises(npalp.InputError, match="runs on the host"):
        jax.jit(npalp.model.learn)(DATA)
    with pytest.raises(npalp.InputError, match="one action has 1 numbers"):
        model.step(KEY, model.start(KEY), [1, 2])
    with pytest.raises(npalp.InputError, match="steps from the states"):
        model.step(KEY, DATA.state[0], [500])


def test_conflicts_are_pairs_with_two_outcomes():
    data = log_of(
        (0.0, 0, 1, 1, False),
        (2.0, 0, 1, np.nan, True),
        (1.0, 1, 1, 1, False),
        (2.0, 0, 1, 7, True),  # a terminal row's successor does not count
        (1.0, 0, 5, 1, False),
        (1.0, 1, 2, 1, False),
        (-0.0, 0, 1, 2, False),
        (1.0, 0, 5, 1, False),
    )
    assert conflicting_rows(data).tolist() == [0, 2]
