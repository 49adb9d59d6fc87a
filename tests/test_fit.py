import dataclasses
import functools

import jax
import numpy as np
import pytest
from rich.progress import Progress

import npalp_jax as npalp
from npalp_jax.data import transitions
from tests.problems import ROWS, assert_close, envelope, exact_q, log_of, random_log


def test_fit_standardises_by_default(fitted):
    data, policy = fitted
    scale = data.state.std(axis=0)
    scaled = dataclasses.replace(data, state=data.state / scale, next_state=data.next_state / scale)
    expected = envelope(scaled.state, exact_q(scaled, 2.0, 0.9), 2.0, scaled.state).max(axis=1)
    assert_close(policy.value(data.state), expected, 1e-5)


@pytest.mark.parametrize("metric", [None, npalp.Metric()], ids=["standardized", "euclidean"])
@pytest.mark.parametrize(("state_offset", "reward_offset"), [(1e6, 0), (0, 1e4), (1e6, -1e4)])
def test_offsets_change_no_action(metric, state_offset, reward_offset):
    data = dataclasses.replace(random_log(0, rows=1000, terminal_share=0), action=np.arange(1000))
    moved = dataclasses.replace(
        data,
        state=data.state + state_offset,
        next_state=data.next_state + state_offset,
        reward=data.reward + reward_offset,
    )
    plain, offset = (npalp.fit(log, 0.99, lipschitz=10.0, metric=metric) for log in (data, moved))
    queries = np.random.default_rng(1).normal(size=(1000, 2))
    assert (plain.act(queries) == offset.act(queries + state_offset)).mean() >= 0.998
    assert_close(
        offset.value(queries + state_offset), np.asarray(plain.value(queries)) + reward_offset * 100, 1e-4
    )


def test_rows_keep_their_numbers_among_padding(fitted):
    data, policy = fitted
    spread = jax.tree.map(lambda column: np.repeat(column, 2, axis=0), data)
    valid = np.arange(2 * ROWS) % 2 == 1
    spread = dataclasses.replace(spread, valid=valid, state=np.where(valid[:, None], spread.state, np.nan))
    found, expected = npalp.fit(spread, 0.9, lipschitz=2.0).explain(data.state), policy.explain(data.state)
    np.testing.assert_array_equal(found.row, 2 * expected.row + 1)
    np.testing.assert_array_equal(found.logged_state, expected.logged_state)


def test_column_shaped_rewards_and_flags_do_not_broadcast():
    data = log_of((0, 0, [1], 1, [False]), (1, 0, [1], 0, [False]))
    assert_close(npalp.fit(data, 0.9, lipschitz=100).value([0, 1]), [10, 10], 1e-5)


def test_one_step_episodes():
    data = log_of((0, 0, 1, 9, True), (0, 1, 2, 9, True), (1, 0, 3, 9, True))
    policy = npalp.fit(data, 0.9, lipschitz=100)
    assert_close(policy.value([0, 1]), [2, 3], 1e-4)
    assert policy.act(0) == 1


def test_fit_refuses_a_trace():
    with pytest.raises(npalp.InputError, match=r"use npalp\.solve"):
        jax.jit(lambda lipschitz: npalp.fit(random_log(0), lipschitz=lipschitz))(1.0)


def test_progress_shows_on_a_terminal_only(capsys, monkeypatch):
    npalp.fit(random_log(0), 0.9, lipschitz=2.0)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    # The display redraws on a timer, which a quick solve can outrun.
    monkeypatch.setattr(Progress, "update", functools.partialmethod(Progress.update, refresh=True))
    npalp.fit(random_log(0), 0.9, lipschitz=2.0)
    assert "40 transitions" in capsys.readouterr().err


def test_a_search_checks_the_log_once_and_tells_how_its_solve_went(monkeypatch):
    checks, check = [], transitions._check_values
    monkeypatch.setattr(transitions, "_check_values", lambda data: checks.append(check(data)))
    policy = npalp.fit(random_log(0), 0.9, metric=npalp.Metric())
    assert len(policy.report.trials) > len(checks) == 1
    assert 0 < policy.convergence.error_bound < 1e-2
    assert policy.convergence.pdhg_iterations > 0
