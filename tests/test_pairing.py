"""From rows to episodes: their order, gaps and endings, and what `inspect` says of them."""

import numpy as np
import pandas as pd
import pytest

import npalp_jax as npalp


def random_episodes(seed):
    """Return steps in order, and the transitions that a plain loop makes of them."""
    random, rows, expected = np.random.default_rng(seed), [], []
    for episode in range(6):
        states, falls = random.normal(size=random.integers(5, 12)).tolist(), bool(random.integers(2))
        for step, state in enumerate(states[:-1]):
            last = step == len(states) - 2
            flags = {"terminated": last and falls, "truncated": last and not falls}
            rows.append(
                {"episode": episode, "step": step, "obs": state, "action": step % 3, "reward": -state} | flags
            )
            rows[-1]["next_obs"] = states[step + 1]
            if falls or not last:
                expected.append((state, None if last else states[step + 1]))
    return pd.DataFrame(rows), expected


def pairs(data):
    return [
        (s, None if end else t) for s, t, end in zip(data.state, data.next_state, data.terminal, strict=True)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_rows_gives_the_same_transitions(seed):
    full, expected = random_episodes(seed)
    steps = full.drop(columns="next_obs")
    shuffled, in_turn = steps.sample(frac=1, random_state=seed), steps.sort_values(["step", "episode"])
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(steps.index, "s")
    for source in (
        steps,
        shuffled,
        in_turn.drop(columns="step"),
        steps.drop(columns=["episode", "step"]),
        steps.drop(columns=["episode", "truncated"]),
        steps.assign(episode=steps.episode % 2),
        steps.drop(columns=["episode", "step"]).assign(time=dates.astype(str))[::-1],
    ):
        assert pairs(npalp.read(source)) == expected
    with pytest.raises(npalp.InputError, match=r"shuffled.*time="):
        npalp.read(shuffled.drop(columns="step"))

    loose = full.drop(columns=["episode", "step"])
    assert npalp.read(loose).episode.tolist() == full.episode.tolist()
    loose = loose.sample(frac=1, random_state=seed)
    data = npalp.read(loose)
    assert (data.episode, data.next_state.tolist()) == (None, loose.next_obs.tolist())


@pytest.mark.parametrize("style", [None, "%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y %H:%M:%S.%f", "%H:%M:%S"])
def test_no_transition_spans_a_gap_in_time(saved, style):
    seconds = np.r_[0:10, 50:60]
    time = (
        (pd.Timestamp("2024-01-02 23:59:55") + pd.to_timedelta(seconds, "s")).strftime(style)
        if style
        else seconds
    )
    found = npalp.inspect(
        saved(pd.DataFrame({"time": time, "state": seconds, "action": 0, "reward": 0}).to_csv())
    )
    assert (found.transitions, found.jumps) == (18, 0)
    assert found.dropped["followed by a gap or a repeat in 'time'"] == 1


def test_two_runs_with_their_own_clocks_are_not_merged():
    state = np.arange(40.0)
    data = npalp.read(
        {"time": state % 20 + state // 20 / 2, "state": state, "action": state, "reward": state}
    )
    assert (len(data.state), (data.next_state - data.state).tolist()) == (38, [1] * 38)


def test_a_temperature_is_no_clock():
    state = np.arange(50.0)
    columns = {
        "T": np.random.default_rng(0).normal(size=50),
        "state": state,
        "action": state,
        "reward": state,
    }
    assert npalp.read(columns).next_state.tolist() == state[1:].tolist()


def test_an_episode_may_close_with_its_last_state_alone(saved):
    path = saved(
        "episode,state,action,reward\n0,1,0,-1\n0,2,1,0\n0,3,,\n1,7,1,-1\n1,8,0,-1\n1,9,0,-1\n1,10,,\n"
    )
    with pytest.raises(npalp.InputError, match=r"1 of 2 episodes.*terminal="):
        npalp.read(path)
    for terminal in ("reward == 0", "state == 3", "next_state == 3"):
        data = npalp.read(path, terminal=terminal)
        assert pairs(data) == [(1, 2), (2, None), (7, 8), (8, 9), (9, 10)]
        assert (data.action.dtype.kind, data.episode.tolist()) == ("i", [0, 0, 1, 1, 1])
    assert not npalp.read(path, terminal=False).terminal.any()


def test_a_flag_that_may_be_a_time_limit_is_asked_about():
    done = np.isin(np.arange(67), [19, 26, 46, 66])
    columns = {"obs": np.arange(67.0), "action": np.zeros(67), "reward": np.ones(67), "done": done}
    columns = {name: np.r_[column, column] for name, column in columns.items()}
    with pytest.raises(npalp.InputError, match="time_limit=20"):
        npalp.read(columns)
    assert npalp.read(columns, time_limit=20).terminal.sum() == 2
    assert npalp.read(columns, time_limit=0).terminal.sum() == 8
    loose = pd.DataFrame(columns).assign(next_obs=0.0, episode=np.cumsum(columns["done"]) - columns["done"])
    loose = loose.sample(frac=1, random_state=0)
    with pytest.raises(npalp.InputError, match="time_limit=20"):
        npalp.read(loose)
    assert npalp.read(loose, time_limit=20).terminal.sum() == 2
    with pytest.raises(npalp.InputError, match="terminal="):
        npalp.read(loose.drop(columns="done"))
    del columns["done"]
    assert len(npalp.read(columns, time_limit=67).reward) == 132


def test_inspect_finds_what_was_planted():
    position = np.r_[0:30, 500:510, 509, 509].astype(float)
    columns = {"episode": np.zeros(42), "state_x": position, "state_c": np.full(42, 7.0), "note": ["a"] * 42}
    found = npalp.inspect(columns | {"action": np.arange(42) // 39, "reward": np.arange(42.0)}, jumps="keep")
    assert (found.rows, found.transitions, found.episodes, found.dropped_rows) == (42, 41, 1, 1)
    assert (found.returns["mean"], found.ignored_columns) == (41 * 42 / 2, ["note"])
    assert (found.constant_columns, found.still_steps) == (["state_c"], 2)
    assert found.jump_examples == ["row 29: state_x changes by 471"]
    assert (found.conflicting_pairs, found.conflict_examples) == (1, ["row 39"])
    assert "no state is terminal" in found.assumptions[0]


@pytest.mark.parametrize("falls", [False, True])
def test_long_episodes_pair_as_short_ones_do(falls):
    row = np.arange(3000)
    columns = {"episode": row // 1000, "state_0": row, "state_1": -row / 2, "action": row, "reward": row}
    data = npalp.read(columns | {"terminated": (row == 999) | (falls & (row == 2999))})
    kept = np.delete(row, [1999] if falls else [1999, 2999])
    np.testing.assert_array_equal(data.state, np.c_[kept, -kept / 2])
    np.testing.assert_array_equal(data.next_state[:, 0], kept + ~data.terminal)
    np.testing.assert_array_equal(data.episode, kept // 1000)
