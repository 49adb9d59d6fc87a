"""`fit` with nothing to tune solves tasks whose true return a simulator gives."""

import dataclasses

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import domains
from npalp_jax.model.dataset import FOLDS, LEAST_HELD_OUT

QUICK = npalp.PolicyIteration()
TRAIN, TEST = jax.random.split(jax.random.key(0))


@pytest.fixture(scope="module")
def cartpole():
    """Return a policy from random play, in a log that is large enough to hold rows out, and its return."""
    data = domains.collect_gymnasium("CartPole-v1", 370, seed=10_000)
    assert len(data.state) >= FOLDS * LEAST_HELD_OUT
    policy = npalp.fit(data, solver=QUICK)
    return policy, domains.evaluate_gymnasium(policy, "CartPole-v1", 20).returns.mean()


def test_cartpole_is_solved_from_random_play(cartpole):
    policy, earned = cartpole
    assert policy.report.estimate.logged_return < 30
    assert earned >= 475  # Gymnasium's threshold


def test_cartpoles_estimate_is_near_its_true_return(cartpole):
    policy, earned = cartpole
    assert policy.report.estimate.verdict == "better"
    assert policy.report.estimate.estimated_return == pytest.approx(earned, rel=0.2)


def test_a_noisy_log_is_averaged_over_neighbours():
    # Every state has a safe action, and a gamble that pays less on average but more when it is lucky.
    random = np.random.default_rng(0)
    state, gambles = random.uniform(-1, 1, (2, 1000)), random.integers(2, size=1000)
    data = npalp.Transitions(
        state=state[0],
        action=gambles,
        reward=np.where(gambles, random.normal(-1, 2, 1000), 0),
        next_state=state[1],
        terminal=np.zeros(1000, bool),
    )
    policy = npalp.fit(data, 0.5, solver=QUICK)
    plain = npalp.solve(data, policy.lipschitz, 0.5, metric=policy.metric, solver=QUICK).policy
    states = np.linspace(-1, 1, 200)
    assert policy.report.chosen.neighbors > 1
    assert np.mean(policy.act(states) == 1) < 0.05 < 0.2 < np.mean(np.asarray(plain.act(states)) == 1)


def test_a_simulator_as_judge_balances_the_pendulum():
    pendulum = domains.InvertedPendulum()
    data = domains.collect(pendulum, TRAIN, 100).data
    metric = npalp.Metric.standardized(data.state, valid=data.valid)
    policy = npalp.fit(data, pendulum.discount, metric=metric, judge=pendulum, solver=QUICK)
    assert policy.report.judge == "simulator"
    assert min(trial.score for trial in policy.report.trials) < 100  # so the choice mattered
    assert domains.evaluate(pendulum, policy, TEST, 10).returns.mean() > 2500


def steer(act, headings):
    """Turn a ship towards north, where its compass jumps from 360 to 0, for 12 steps."""
    rows = []
    for _ in range(12):
        rudder = np.asarray(act(headings))
        rows.append((headings, rudder, np.cos(np.radians(headings)) - 1, (headings + 30 * rudder) % 360))
        headings = rows[-1][-1]
    state, action, reward, reached = (np.transpose(column).ravel() for column in zip(*rows, strict=True))
    return npalp.Transitions(
        state=state, action=action, reward=reward, next_state=reached, terminal=np.zeros(len(state), bool)
    )


@pytest.fixture(scope="module")
def helmsman():
    random = np.random.default_rng(0)
    data = steer(lambda headings: random.uniform(-1, 1, len(headings)), random.uniform(0, 360, 80))
    return npalp.fit(dataclasses.replace(data, notes=npalp.Notes(angles={0: 360})), 0.9, solver=QUICK)


HEADINGS = np.arange(0.5, 360)


def test_an_angle_is_steered_across_its_wrap(helmsman):
    best = steer(lambda headings: np.clip(((180 - headings) % 360 - 180) / 30, -1, 1), HEADINGS)
    assert steer(helmsman.act, HEADINGS).reward.mean() > 1.2 * best.reward.mean()
    assert (helmsman.act(HEADINGS - 360) == helmsman.act(HEADINGS)).mean() > 0.99


def test_the_interval_holds_the_true_return_and_not_the_logs(helmsman):
    estimate = helmsman.report.estimate
    low, high = estimate.interval
    assert estimate.logged_return < low < steer(helmsman.act, HEADINGS).reward.sum() / len(HEADINGS) < high
