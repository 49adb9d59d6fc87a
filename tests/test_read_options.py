"""The options of `read` that name columns or compute from them."""

import numpy as np
import pytest

import npalp_jax as npalp
from tests.problems import PLANT, PLANT_ROLES


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("-u", [-5, -6, -7]),
        ("next_angle_rad**2 - 0.5 * U", [-1.5, 1, 45.5]),
        ("1 if 0 < angle_rad <= 1 or u == 7 else -max(u, 9)", [-9, 1, 1]),
        ("-(wrap(next_angle_rad) < 1)", [0, 0, -1]),
        (lambda columns: columns["Angle (rad)"] + 1, [1, 2, 3]),
    ],
)
def test_a_reward_is_computed_from_the_columns(reward, expected):
    data = npalp.read(PLANT, **PLANT_ROLES, reward=reward, angles={"Angle (rad)": 360})
    assert (data.reward.tolist(), data.notes.angles) == (expected, ((0, 360),))


def test_components_of_a_vector_have_names():
    columns = {
        "obs": np.arange(9.0).reshape(3, 3),
        "action": ["up", " down", "UP"],
        "mode": ["ok", "Trip", "ok"],
    }
    columns["next_obs"] = columns["obs"] + 3
    data = npalp.read(
        columns, state=["obs[2]", "obs[0]"], reward="obs[1]", terminal="mode == 'Trip'", angles="obs[0]"
    )
    assert (data.state[0].tolist(), data.next_state[0].tolist()) == ([2, 0], [5, 3])
    assert (data.reward.tolist(), data.terminal.tolist()) == ([1, 4, 7], [False, True, False])
    assert (data.action.tolist(), data.notes.action_labels) == ([1, 0, 1], ("down", "up"))
    assert data.notes.angles == ((1, 2 * np.pi),)


TAGS = {
    "TIC101.PV": [1.0, 2, 3, 4],
    "10-FT-2": [5.0, 6, 7, 8],
    "Heater": ["On", "off", "ON", "off"],
    "Mode": ["Run", "Trip", "RUN", "Failed"],
    "Wanted": ["run", "run", "run", "run"],
}


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("next_TIC101.PV - 2 * tic101.pv", [0, -1, -2]),
        ("`10-FT-2` + `next_10-FT-2`", [11, 13, 15]),
        ("heater == 'on'", [1, 0, 1]),
        ("'OFF' != heater", [1, 0, 1]),
        ("mode == 'run'", [1, 0, 1]),
        ("mode == wanted", [1, 0, 1]),
        ("next_mode == 'failed'", [0, 0, 1]),
    ],
)
def test_formulas_take_tags_and_words(reward, expected):
    assert npalp.read(TAGS, state="TIC101.PV", action="heater", reward=reward).reward.tolist() == expected


def test_a_misspelt_word_is_an_error():
    with pytest.raises(npalp.InputError, match=r"'tripped' never occurs.*'Trip'"):
        npalp.read(TAGS, state="TIC101.PV", action="heater", reward="1", terminal="mode == 'tripped'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "u.tofile('made')"}, "cannot compute"),
        ({"reward": "open('made', 'w')"}, "cannot compute"),
        ({"reward": "sqrt(u, 'square')"}, "cannot compute"),
        ({"reward": "sqrt(u, name='square')"}, "cannot compute"),
        ({"reward": "u.real"}, "needs a column 'u.real'"),
        ({"reward": "u == 'high'"}, "'high' never occurs"),
        ({"reward": "u", "jumps": "ignore"}, "'drop' or 'keep'"),
        ({"reward": "u ^ 2"}, "its operators are"),
        ({"reward": "9**9**9**9"}, "row 0: the reward.* is inf"),
        ({"reward": "next_u", "terminal": "u == 8"}, "row 3: the reward.*no next one"),
        ({"reward": "speed"}, "needs a column 'speed'.*'Angle"),
        ({"reward": "u", "terminal": "u"}, "must be true or false, but is 5"),
        ({"reward": "u", "terminal": "spare > 0"}, "row 1, column 'spare' is empty or NaN"),
        ({"reward": "u", "angles": "u"}, "no part of the state"),
        ({"reward": "u", "time_limit": -1}, "whole number"),
        ({"rewards": "u"}, "no option 'rewards'"),
    ],
)
def test_bad_options_name_the_cause_and_run_nothing(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(npalp.InputError, match=message):
        npalp.read(PLANT | {"spare": [0, np.nan, 0, 0]}, **PLANT_ROLES, **options)
    assert not list(tmp_path.iterdir())


def test_a_policy_remembers_how_its_log_was_read(tmp_path):
    options = {"reward": "-u", "angles": {"Angle (rad)": 360}, "time_limit": np.int64(0), "terminal": False}
    data = npalp.read(PLANT, **PLANT_ROLES, **options)
    npalp.fit(data, 0.5, lipschitz=2, neighbors=1).save(tmp_path / "policy.npz")
    again = npalp.read(PLANT, like=(policy := npalp.load(tmp_path / "policy.npz")))
    assert (again.notes, again.reward.tolist()) == (data.notes, [-5, -6, -7])
    assert npalp.read(PLANT, like=policy, reward="u").reward.tolist() == [5, 6, 7]
    refit = npalp.fit(again, like=policy)
    assert (refit.report, refit.value(data.state).tolist()) == (None, policy.value(data.state).tolist())
    with pytest.raises(npalp.InputError, match="the reward was a function"):
        npalp.read(PLANT, like=npalp.read(PLANT, **PLANT_ROLES, reward=lambda columns: columns["u"]))
