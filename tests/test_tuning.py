"""`fit` with nothing to tune, its judge and its report."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.cli import main
from npalp_jax.data.episodes import LONGEST_RUN, find_episodes, sample_runs
from npalp_jax.data.repeats import pooled
from npalp_jax.data.transitions import checked
from npalp_jax.model.dataset import Dataset
from npalp_jax.model.invariants import Invariants
from npalp_jax.model.rollouts import LANES
from npalp_jax.model.rollouts import roll_out as roll_out_in_model
from npalp_jax.tuning.metrics import MetricProposals
from npalp_jax.tuning.refine import refined_matrix
from tests.problems import log_of

QUICK = npalp.PolicyIteration()
EPISODES, STEPS, DISCOUNT = 24, 20, 0.9
STARTS = np.random.default_rng(1).uniform(-1, 1, (200, 3))


def step(random, state, action, noise=0.0):
    """A cart that a slow wind pushes, and that should stay at 0. The last column is pure noise."""
    position, wind, _ = state.T
    moved = np.clip(position + 0.2 * action + 0.05 * wind + noise * random.normal(size=len(state)), -2, 2)
    return np.c_[moved, 0.98 * wind, random.uniform(-1, 1, len(state))], -(position**2)


def roll_out(act, starts, noise=0.0):
    random, state, rows = np.random.default_rng(0), starts, []
    for _ in range(STEPS):
        action = np.asarray(act(state))
        reached, reward = step(random, state, action, noise)
        rows.append((state, action, reward, reached))
        state = reached
    state, action, reward, reached = (
        np.concatenate(np.swapaxes(column, 0, 1)) for column in zip(*rows, strict=True)
    )
    never = np.zeros(len(state), bool)
    return npalp.Transitions(state=state, action=action, reward=reward, next_state=reached, terminal=never)


def true_return(act, starts=STARTS):
    return roll_out(act, starts).reward.sum() / len(starts)


def expert(state):
    return np.clip(-(state[:, 0] + 0.05 * state[:, 1]) / 0.2, -1, 1)


def random_log(noise=0.0):
    random = np.random.default_rng(2)
    return roll_out(lambda state: random.uniform(-1, 1, len(state)), STARTS[:EPISODES], noise)


DATA = random_log()


def fit(data=DATA, **settings):
    return npalp.fit(data, DISCOUNT, solver=QUICK, **settings)


@pytest.fixture(scope="module")
def tuned():
    return fit()


def test_fit_nears_the_best_policy_and_drops_the_noise(tuned):
    best, logged = true_return(expert), DATA.reward.sum() / EPISODES
    assert true_return(tuned.act) > best - 0.05 * (best - logged)
    assert tuned.report.ignored_columns == (2,)
    np.testing.assert_array_equal(tuned.act(STARTS), tuned.act(STARTS * [1, 1, -5]))


def test_the_estimate_is_near_the_true_return(tuned):
    estimate = tuned.report.estimate
    assert (estimate.steps, estimate.beats_log) == (STEPS, True)
    assert estimate.logged_return == pytest.approx(DATA.reward.sum() / EPISODES)
    discounted = DATA.reward.reshape(EPISODES, STEPS) @ DISCOUNT ** np.arange(STEPS)
    assert estimate.logged_discounted_return == pytest.approx(discounted.mean())
    assert estimate.estimated_return == pytest.approx(true_return(tuned.act, STARTS[:EPISODES]), rel=0.15)


def test_the_same_seed_and_other_units_give_the_same_policy(tuned):
    units, origin = np.array([1e3, 1e-2, 7]), np.array([273.15, 0, 1e4])
    state, next_state = (column * units + origin for column in (DATA.state, DATA.next_state))
    converted = fit(dataclasses.replace(DATA, state=state, next_state=next_state, reward=3.6 * DATA.reward))
    scores = [[trial.score for trial in policy.report.trials] for policy in (converted, tuned)]
    np.testing.assert_allclose(scores[0], 3.6 * np.array(scores[1]), rtol=1e-12)
    assert converted.lipschitz == pytest.approx(3.6 * float(tuned.lipschitz), rel=1e-4)
    assert (converted.act(STARTS * units + origin) == tuned.act(STARTS)).mean() >= 0.99


def test_a_log_past_the_sample_is_solved_and_estimated_whole(monkeypatch):
    monkeypatch.setattr("npalp_jax.model.dataset.SAMPLE_ROWS", 460)
    state, next_state = (100 * column + 1e6 for column in (DATA.state, DATA.next_state))
    data = dataclasses.replace(DATA, state=state, next_state=next_state, action=5 * DATA.action + 1)
    policy = fit(data)
    assert (policy.report.searched_rows, len(policy.valid)) == (460, 480)
    earned = true_return(lambda state: (policy.act(100 * state + 1e6) - 1) / 5, STARTS[:EPISODES])
    assert policy.report.estimate.estimated_return == pytest.approx(earned, rel=0.15)


def test_given_settings_are_kept():
    metric = npalp.Metric.linear(np.diag([1.0, 0.1, 0.0]))
    policy = fit(metric=metric, neighbors=1)
    np.testing.assert_array_equal(policy.metric.weight, metric.weight)
    assert len({trial.lipschitz for trial in policy.report.trials}) == len(policy.report.trials) > 5
    plain = fit(lipschitz=3.0)
    assert (plain.lipschitz, plain.report) == (3, None)
    np.testing.assert_allclose(plain.metric.weight, 1 / DATA.state.std(axis=0), rtol=1e-6)


def test_a_function_can_judge_and_ranks_the_refined_metric():
    # This judge wants the value of a probe to be -1, which no model of the log would.
    policy = fit(judge=lambda policy: -abs(policy.value([0.5, 0, 0]) + 1), refine=True)
    assert policy.report.judge == "simulator"
    assert float(policy.value([0.5, 0, 0])) == pytest.approx(-1, abs=0.1)
    assert policy.report.chosen.score == pytest.approx(-abs(float(policy.value([0.5, 0, 0])) + 1), abs=1e-4)
    assert "refined" in {trial.metric for trial in policy.report.trials}


def test_refinement_shrinks_a_column_that_the_values_ignore():
    dataset = Dataset(checked(DATA), 0)
    metrics = MetricProposals(dataset, None, "standardised")
    metrics.kept = np.ones(3, bool)  # the column of noise too
    start = metrics.mapping("even", np.eye(3))
    matrix = refined_matrix(dataset, dataset.sample, metrics, start, 2.0, DISCOUNT, npalp.Neighbors(count=1))
    position, _, noise = np.linalg.norm(matrix, axis=1)
    assert noise < 0.5 * position


def test_the_judge_is_pessimistic_off_the_data(tuned):
    reckless = dataclasses.replace(tuned, action=np.full_like(tuned.action, 3))
    for data in (DATA, roll_out(expert, STARTS[:EPISODES])):
        model, random = npalp.model.learn(data, DISCOUNT), np.random.default_rng(0)
        returns = roll_out_in_model(model, reckless, STARTS[:LANES], STEPS, random)
        assert returns.unknown.mean() > 0.95
        assert returns.total.mean() == pytest.approx(STEPS * data.reward.min(), rel=0.15)


def test_a_tuned_policy_does_not_beat_an_experts_log(tuned):
    assert not npalp.estimate(tuned, roll_out(expert, STARTS[:EPISODES])).beats_log


def test_a_trial_that_outscores_the_chosen_one_says_why_it_lost():
    def score(trial):
        return trial.score if trial.final_score is None else trial.final_score

    # A judge that grows stricter leaves those that dropped out early with the higher scores.
    calls = itertools.count()
    report = fit(metric=npalp.Metric(), judge=lambda policy: -max(next(calls), 12)).report
    higher = [score(trial) > score(report.chosen) for trial in report.trials]
    assert any(higher)
    assert [", but " in str(trial) for trial in report.trials] == higher


def test_the_report_is_saved_printed_and_drawn(tuned, tmp_path, capsys):
    named = dataclasses.replace(tuned, notes=npalp.Notes(state_names=["$\\x$", "wind", "noise"]))
    named.save(tmp_path / "policy.npz")
    assert npalp.load(tmp_path / "policy.npz").report == tuned.report
    assert str(tuned.report).count("runner-up") == 3
    figure = npalp.plot.tuning(named)
    npalp.plot.save(figure, tmp_path / "tuning.svg")
    position, wind, noise = (bar.get_width() for bar in figure.axes[1].patches)
    assert position > 0
    assert noise == 0
    step_apart = tuned.metric.distance(np.zeros((1, 3)), [[0, DATA.state[:, 1].std(), 0]])
    assert wind == pytest.approx(float(step_apart[0]), rel=1e-3)

    columns = {name: column for name, column in vars(DATA).items() if isinstance(column, np.ndarray)}
    np.savez(tmp_path / "log.npz", **columns)
    tuned.save(tmp_path / "policy.npz")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", str(tmp_path / "policy.npz"), "--data", str(tmp_path / "log.npz"), "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["estimated_return"] == pytest.approx(tuned.report.estimate.estimated_return, rel=0.02)


@pytest.mark.parametrize("settings", [{}, {"lipschitz": 100, "metric": npalp.Metric()}])
def test_the_luckiest_outcome_does_not_win(settings):
    policy = fit(log_of((0, 0, 1, 0, False), (0, 0, -1, 0, True), (0, 1, 2, 0, True)), **settings)
    assert (float(policy.value(0)), policy.act(0)) == (pytest.approx(2, rel=1e-4), 1)
    assert policy.report.estimate.estimated_return == pytest.approx(2)


def test_pooling_gives_each_pair_the_mean_of_its_outcomes():
    random = np.random.default_rng(0)
    state, action, reached = random.integers(3, size=(3, 200))
    reward, terminal, valid = random.normal(size=200), random.random(200) < 0.2, random.random(200) < 0.9
    data = npalp.Transitions(
        state=state, action=action, reward=reward, next_state=reached, terminal=terminal, valid=valid
    )
    merged, value = checked(pooled(checked(data))), random.normal(size=3)
    backups = merged.reward + (merged.probability * ~merged.terminal * value[merged.next_state]).sum(axis=1)
    assert merged.valid.sum() == 9
    for row in np.flatnonzero(merged.valid):
        same = valid & (state == state[row]) & (action == action[row])
        assert backups[row] == pytest.approx((reward + ~terminal * value[reached])[same].mean())


def test_noise_is_told_from_smooth_dynamics():
    assert Dataset(checked(random_log(noise=0.1)), 0).noisy
    assert not Dataset(checked(DATA), 0).noisy


def test_endings_are_learned_as_a_sharp_boundary():
    fell = abs(DATA.next_state[:, 0]) > 1
    model = npalp.model.learn(dataclasses.replace(DATA, terminal=fell), DISCOUNT)
    assert 20 < fell.sum() < 200
    # Steps that the model never saw, which land a little to either side of the boundary.
    random = np.random.default_rng(3)
    state, action = random.uniform(-1, 1, (2000, 3)) * [1.1, 0.5, 1], random.uniform(-1, 1, 2000)
    beyond = abs(step(random, state, action)[0][:, 0]) - 1
    centered, seeds = model.dynamics.encoding.state.centered(state), np.zeros(2000, np.int32)
    ending = np.asarray(model.dynamics.step(centered, np.float32(action), np.int32(0), seeds).termination)
    assert ending[(beyond > -0.1) & (beyond < -0.02)].mean() < 0.05
    assert ending[(beyond > 0.02) & (beyond < 0.1)].mean() > 0.95


def test_rollouts_are_put_back_on_the_circle():
    angle, speed = np.random.default_rng(0).uniform(-3, 3, (2, 200))
    states = np.c_[np.cos(angle), np.sin(angle), speed]
    invariants = jax.tree.map(np.float32, Invariants.of(states - states.mean(axis=0)))
    restored = jax.jit(invariants.project)(np.float32(states * [1.05, 1.05, 1] - states.mean(axis=0)))
    restored = np.asarray(restored) + states.mean(axis=0)
    np.testing.assert_allclose(np.hypot(restored[:, 0], restored[:, 1]), 1, atol=1e-4)
    np.testing.assert_allclose(restored[:, 2], speed, atol=1e-4)
    assert Invariants.of(DATA.state) is None


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_of_a_shuffled_log_is_whole_episodes_and_long_runs(seed):
    random = np.random.default_rng(seed)
    lengths = np.r_[random.integers(1, 300, 100), 5 * LONGEST_RUN]
    episode = np.repeat(np.arange(len(lengths)), lengths)
    state = np.arange(len(episode)) + episode  # counts up, and skips a number between episodes
    reward = state == state[1234]
    data = npalp.Transitions(
        state=state, action=episode, reward=reward, next_state=state + 1, terminal=np.zeros(len(state), bool)
    )
    order = random.permutation(len(state))
    log = checked(jax.tree.map(lambda column: column[order], data))
    episodes = find_episodes(log)
    assert sorted(episodes.lengths) == sorted(lengths)
    sample = sample_runs(log, episodes, 8000, random)
    taken = np.bincount(log.action[sample], minlength=len(lengths))
    assert 8000 - LONGEST_RUN < taken.sum() <= 8000
    assert ((taken == 0) | (taken == lengths))[:-1].all()
    assert taken[-1] % LONGEST_RUN == 0
    assert log.reward[sample].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": -1}, "seed must be"),
        ({"judge": 3}, "judge must be"),
        ({"judge": lambda policy: np.nan}, "must return finite"),
        ({"refine": True, "lipschitz": 1}, "refine changes"),
    ],
)
def test_bad_options_are_named(settings, message):
    with pytest.raises(npalp.InputError, match=message):
        fit(**settings)
