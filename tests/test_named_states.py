"""A policy takes a frame's columns by name."""

import dataclasses

import chex
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import npalp_jax as npalp
from tests.problems import log_of

STATES = np.random.default_rng(1).normal(size=(20, 2))
SWAPPED = pd.DataFrame({"flow": STATES[:, 1], "unit": "A", "Level": STATES[:, 0]})


def named(policy, *names):
    return dataclasses.replace(policy, notes=npalp.Notes(state_names=names))


@pytest.fixture
def policy(fitted):
    return named(fitted[1], "level", "flow")


@pytest.mark.core
@pytest.mark.parametrize(
    ("states", "rows"),
    [
        (SWAPPED, slice(None)),
        (SWAPPED[["flow", "Level"]], slice(None)),
        (SWAPPED[:1], slice(1)),
        (SWAPPED[:0], slice(0)),
        (pa.table(SWAPPED), slice(None)),
        (SWAPPED.to_dict("list"), slice(None)),
        (SWAPPED.iloc[3], 3),
        (SWAPPED[["flow", "Level"]].iloc[3], 3),
        (SWAPPED.iloc[3].to_dict(), 3),
    ],
)
def test_columns_are_taken_by_name(policy, states, rows):
    for method in (policy.act, policy.value, policy.explain):
        chex.assert_trees_all_equal(method(states), method(STATES[rows]), strict=True)


def test_a_missing_column_is_named(policy):
    frame = pd.DataFrame(STATES, columns=["level", "speed"])
    for states in (frame, frame.iloc[0], frame.iloc[0].to_dict()):
        with pytest.raises(npalp.InputError, match="no column 'flow'"):
            policy.act(states)


def test_without_names_on_both_sides_columns_go_by_position(policy):
    frame, expected = pd.DataFrame(STATES, columns=["b", "a"]), policy.value(STATES)
    vector = named(policy, "obs[0]", "obs[1]")
    for asked, states in ((named(policy), frame), (vector, frame), (policy, pd.DataFrame(STATES))):
        np.testing.assert_array_equal(asked.value(states), expected)
        np.testing.assert_array_equal(asked.value(states.iloc[2]), policy.value(STATES[2]))
    with pytest.raises(npalp.InputError, match="no names"):
        named(policy).act({"b": 0, "a": 1})


def test_numbers_that_are_the_policys_names_go_by_name(policy):
    for names, labels in ((("obs[0]", "obs[1]"), ["obs_1", "obs_0"]), (("0", "1"), [1, 0])):
        frame = pd.DataFrame(STATES[:, ::-1], columns=labels)
        np.testing.assert_array_equal(named(policy, *names).value(frame), policy.value(STATES))


def test_a_series_of_one_number_states_is_a_column_or_a_row():
    data = log_of((0.0, 0, 1, 0.0, True), (1.0, 1, 1, 0.0, True))
    data = dataclasses.replace(data, state=data.state.ravel(), next_state=data.next_state.ravel())
    policy = named(npalp.fit(data, 0.9, lipschitz=1.0), "level")
    for index in (None, pd.date_range("2024", periods=2), ["north", "south"]):
        assert policy.act(pd.Series([1.0, 0.0], index, name="level")).tolist() == [1, 0]
    assert policy.act(pd.Series({"flow": 0.0, "level": 1.0})).tolist() == 1
    with pytest.raises(npalp.InputError, match="no column 'level'"):
        policy.act(pd.Series({"flow": 0.0}))
