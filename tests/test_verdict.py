"""The verdict on a policy: where its models come from, what its error holds, and when it cannot tell."""

import dataclasses

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.data.episodes import find_episodes, split_runs
from npalp_jax.data.transitions import checked
from npalp_jax.model.dataset import Dataset
from npalp_jax.model.domain import LearnedModel
from npalp_jax.model.estimation import compare_with_log

DISCOUNT, STEPS = 0.9, 20


def walk(episodes, steps=STEPS, gain=0.0, dither=1.0):
    """A point that the action moves, and that should stay at 0, under a proportional controller."""
    random = np.random.default_rng(0)
    position, rows = random.uniform(-1, 1, episodes), []
    for _ in range(steps):
        action = np.clip(-gain * position + dither * random.uniform(-1, 1, episodes), -1, 1)
        rows.append((position, action, -abs(position), 0.95 * position + 0.3 * action))
        position = rows[-1][-1]
    state, action, reward, reached = (np.transpose(column).ravel() for column in zip(*rows, strict=True))
    return npalp.Transitions(
        state=state, action=action, reward=reward, next_state=reached, terminal=np.zeros(len(state), bool)
    )


def solved(data, lipschitz=5.0):
    return npalp.fit(data, DISCOUNT, lipschitz=lipschitz, neighbors=1, solver=npalp.PolicyIteration())


DATA = walk(24)


@pytest.fixture(scope="module")
def policy():
    return solved(DATA)


@pytest.fixture
def holds_out(monkeypatch):
    monkeypatch.setattr("npalp_jax.model.dataset.LEAST_HELD_OUT", 100)


@pytest.mark.parametrize("sample_rows", [20_000, 300])
def test_the_judge_and_the_verdict_learn_from_different_rows(holds_out, monkeypatch, sample_rows):
    monkeypatch.setattr("npalp_jax.model.dataset.SAMPLE_ROWS", sample_rows)
    before = Dataset(checked(DATA), 0)
    held = np.isin(np.arange(len(DATA.state)), before.held_out)
    assert held.sum() == max(120, len(held) - sample_rows)
    assert np.ptp(held.reshape(-1, STEPS).astype(int), axis=1).max() == 0  # whole episodes

    def changes(rows):
        """Tell whether the judge's model and the verdict's see a change in these rows' actions."""
        after = Dataset(checked(dataclasses.replace(DATA, action=np.where(rows, -1, 1) * DATA.action)), 0)
        return [
            not all(map(np.array_equal, *(jax.tree.leaves(getattr(each, name)) for each in (before, after))))
            for name in ("judge_dynamics", "verdict_dynamics")
        ]

    assert (changes(held), changes(~held)) == ([False, True], [True, False])


def test_each_fold_of_one_run_gets_blocks_of_time_and_a_share_of_a_sparse_reward():
    reward = np.isin(np.arange(480), [5, 25, 45, 65])
    log = checked(dataclasses.replace(walk(1, 480), reward=reward))
    folds = split_runs(log, find_episodes(log), 4, np.random.default_rng(0))
    assert sorted(np.concatenate(folds)) == list(range(480))
    assert [reward[rows].sum() for rows in folds] == [1] * 4
    assert all((np.diff(rows.reshape(-1, 20)) == 1).all() for rows in folds)


def test_a_flattering_judge_widens_the_error_and_leaves_the_estimate(policy):
    dataset = Dataset(checked(DATA), 0)

    def verdict(bonus):
        flattering = Dataset(checked(dataclasses.replace(DATA, reward=DATA.reward + bonus / STEPS)), 0)
        return compare_with_log(LearnedModel.of(dataset, DISCOUNT, flattering.dynamics), dataset, policy)

    fair, flattered, wild = map(verdict, (0, 2, 20))
    assert fair.verdict == "better"
    assert flattered.estimated_return == fair.estimated_return
    assert flattered.gain_error == pytest.approx(np.hypot(fair.gain_error, 2), rel=0.1)
    assert np.ptp(flattered.interval) == pytest.approx(np.hypot(np.ptp(fair.interval), 8), rel=0.1)
    assert (wild.verdict, "disagree" in wild.cause) == ("cannot tell", True)


def test_one_unbroken_run_can_earn_better(policy):
    estimate = npalp.estimate(policy, walk(1, 480))
    assert (estimate.verdict, estimate.steps) == ("better", 60)


def test_a_policy_worse_than_its_log_is_no_better(policy):
    timid = dataclasses.replace(policy, action=0.1 * policy.action)
    estimate = npalp.estimate(timid, walk(24, gain=3.0, dither=0.5))
    assert estimate.verdict == "no better"
    assert estimate.estimated_return < estimate.logged_return
    assert "Verdict: no better than the log." in str(estimate)


def test_a_log_that_cannot_tell_gives_its_cause_and_no_number(policy):
    reckless = dataclasses.replace(policy, action=np.full_like(policy.action, 3))
    for acting, data, cause in [(policy, walk(4), "only 80 rows"), (reckless, DATA, "left the data")]:
        estimate = npalp.estimate(acting, data)
        assert estimate.verdict == "cannot tell"
        assert cause in str(estimate)
        assert np.isnan(estimate.estimated_return)
        assert estimate.logged_return == pytest.approx(data.reward.mean() * STEPS)


@pytest.mark.parametrize(("step_reward", "quits", "flagged"), [(-1, 1, True), (-1, 0, False), (1, 1, False)])
def test_ending_sooner_is_flagged_only_where_it_pays(step_reward, quits, flagged):
    ends = np.arange(100) % 10 == 9
    still = np.zeros(100)
    data = npalp.Transitions(
        state=still, action=ends.astype(int), reward=step_reward * ~ends, next_state=still, terminal=ends
    )
    policy = solved(data)
    estimate = npalp.estimate(dataclasses.replace(policy, action=np.full_like(policy.action, quits)), data)
    assert estimate.ends_sooner == flagged
    assert ("ends episodes sooner" in str(estimate)) == flagged


def test_a_tables_error_holds_the_luck_of_its_few_rows():
    # Both actions pay the same noise. One was tried four times and got lucky.
    reward = np.r_[np.resize([-1.0, 1.0], 400), 1, 1, 1, -1]
    still, action = np.zeros(404), np.arange(404) // 400
    data = npalp.Transitions(state=still, action=action, reward=reward, next_state=still, terminal=still == 0)
    policy = solved(data)
    estimate = npalp.estimate(dataclasses.replace(policy, action=np.ones_like(policy.action)), data)
    assert estimate.verdict == "no better"
    assert estimate.gain_error > 0.2
