"""Cells that hold no reading, and rows that do not join up."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

import npalp_jax as npalp
from npalp_jax.domains import collect_gymnasium
from tests.plant_logs import TANK, read_steps, tank, true_steps

CLEAN = tank()
OUTAGE = range(300, 310)


def spoilt(column, value, rows=OUTAGE, table=CLEAN):
    return table.assign(**{column: table[column].astype(object).mask(table.index.isin(rows), value)})


@pytest.mark.parametrize(
    "value", [None, "Bad", "Sensor kaputt", "#DIV/0!", np.inf, -9999, 32767, 3.4e38, 1e6]
)
@pytest.mark.parametrize("columns", [["Time", "Temp", "Inflow", "Heater"], ["Temp", "Inflow", "Heater"]])
def test_a_bad_reading_drops_the_steps_that_touch_it(saved, value, columns):
    path = saved(spoilt("Temp", value)[columns].to_csv(index=False))
    assert read_steps(path) == true_steps(CLEAN, OUTAGE)
    found = npalp.inspect(path, **TANK)
    assert (found.dropped["with a bad cell, or followed by one"], found.dropped_rows) == (11, 12)
    assert any("row 301 (line 302), column 'Temp' is" in text for text in found.assumptions)


@pytest.mark.parametrize("word", ["I/O Timeout", "Bad Input", "Comm Fail", "Shutdown", "No Data", "???", ""])
def test_a_status_is_no_action(word):
    steps = true_steps(CLEAN)
    assert read_steps(table := spoilt("Heater", word)) == steps[:300] + steps[310:]
    assert npalp.read(table, **TANK).notes.action_labels == ("off", "on")


def test_a_word_is_an_action_unless_the_sensors_show_it_too():
    table = spoilt("Heater", "boost")
    assert npalp.read(table, **TANK).notes.action_labels == ("boost", "off", "on")
    assert read_steps(table := spoilt("Temp", "boost", table=table)) == true_steps(CLEAN, OUTAGE)
    assert npalp.read(table, **TANK).notes.action_labels == ("off", "on")


def test_whole_numbers_stay_whole_around_bad_cells():
    table = CLEAN.assign(Heater=(CLEAN.Heater == "on").astype(int), Temp=CLEAN.Temp.astype(int))
    data = npalp.read(
        spoilt("Temp", "Bad", table=spoilt("Heater", "Bad", table=table)), **TANK | {"state": "temp"}
    )
    assert [array.dtype.kind for array in (data.state, data.action, data.next_state)] == ["i"] * 3


@pytest.mark.parametrize(
    ("column", "value"), [("Temp", "Bad"), ("Heater", "I/O Timeout"), ("Temp", -9999), ("Time", None)]
)
def test_a_log_with_many_bad_cells_is_refused(column, value):
    with pytest.raises(npalp.InputError, match=f"row 100, column '{column}' is .* of 600 rows"):
        read_steps(spoilt(column, value, range(100, 300)))


@pytest.mark.parametrize("companion", [{"Temp Quality": ("Good", "Bad")}, {"temp_valid": (1, 0)}])
def test_a_reading_that_its_neighbour_calls_bad_is_dropped(companion):
    marks = {name: np.where(CLEAN.index.isin(OUTAGE), bad, good) for name, (good, bad) in companion.items()}
    assert read_steps(CLEAN.assign(**marks)) == true_steps(CLEAN, OUTAGE)


def test_a_status_hides_whether_a_step_is_terminal():
    table = spoilt("Mode", "I/O Timeout", table=spoilt("Mode", "Trip", [599], CLEAN.assign(Mode="Run")))
    assert len(npalp.read(table, **TANK | {"reward": "1"}, terminal="mode == 'trip'").reward) == 590


@pytest.mark.parametrize(
    "footer", ["Average,58.1,1.0,\n", "\nMin,1,1,on\nMax,9,9,on\n", "-----\n600 rows exported\n"]
)
@pytest.mark.parametrize("first", ["Time", "Note"])
def test_a_footer_is_no_step(saved, footer, first):
    table = CLEAN if first == "Time" else CLEAN.assign(Time="x").rename(columns={"Time": first})
    assert read_steps(saved(table.to_csv(index=False) + footer)) == true_steps(CLEAN)


def test_points_that_may_group_thousands_are_asked_about(saved):
    path = saved("state;action;reward\n987;0;1\n1.063;0;1\n990;0;1\n")
    with pytest.raises(npalp.InputError, match=r"row 2 .*'1.063'.*decimal=','.*decimal='\.'"):
        npalp.read(path)
    assert npalp.read(path, decimal=",").next_state.tolist() == [1063, 990]
    assert npalp.read(path, decimal=".").next_state.tolist() == [1.063, 990]
    for text in ("987,5;0;1\n1.063,5;0;1\n", "987.5;0;1\n1,063.5;0;1\n", "987,5;0;1\n1 063,5;0;1\n"):
        assert npalp.read(saved("state;action;reward\n" + text)).next_state.tolist() == [1063.5]


def test_a_brief_zero_is_a_dropout_and_a_long_one_is_real():
    assert read_steps(spoilt("Inflow", 0.0, [300])) == true_steps(CLEAN, [300])
    assert len(read_steps(spoilt("Inflow", 0.0, range(300, 360)))) == 599
    assert len(read_steps(spoilt("Inflow", -9999, [300]), jumps="keep")) == 599


def unmarked(data):
    return {"obs": data.state, "action": data.action, "reward": data.reward}


@pytest.mark.parametrize(
    ("name", "episodes"), [("CartPole-v1", 40), ("Pendulum-v1", 15), ("MountainCar-v0", 15)]
)
def test_resets_that_nothing_marks_are_refused(name, episodes):
    data = collect_gymnasium(gymnasium.make(name), episodes)
    with pytest.raises(
        npalp.InputError, match=r"jumps \d+ times, first after row \d+.*episode=.*jumps='keep'"
    ):
        npalp.read(unmarked(data))
    assert len(npalp.read(unmarked(data), jumps="keep").reward) == len(data.reward) - 1
    dropped = npalp.inspect(unmarked(data), jumps="drop").dropped["followed by a jump that nothing marks"]
    assert episodes / 3 < dropped < episodes
    marked = npalp.inspect(unmarked(data) | {"episode": data.episode, "terminated": data.terminal})
    assert marked.transitions == len(data.reward) - episodes + data.terminal.sum()


def test_a_lone_reset_is_dropped():
    walks = (
        np.random.default_rng(0).normal(size=(400, 2)).cumsum(axis=0) + 99 * (np.arange(400) >= 250)[:, None]
    )
    data = npalp.read({"obs": walks, "action": np.zeros(400), "reward": np.zeros(400)})
    np.testing.assert_array_equal(data.state, np.delete(walks, [249, 399], axis=0))
    assert np.bincount(data.episode).tolist() == [249, 149]


def bouncing_ball(random):
    height, speed = 1.0, 0.0
    while True:
        yield height, speed
        height, speed = height + 0.01 * speed, speed - 0.1 + 0.01 * random.normal()
        speed = 4.0 if height < 0 and speed < 0 else speed


def turning_wheel(random):
    angle = 0.0
    while True:
        yield (angle := (angle + 0.1 + 0.01 * random.normal()) % (2 * np.pi),)


def measured_setpoint(random):
    level, setpoint = 0.0, 0.0
    while True:
        yield level, setpoint + 0.001 * random.normal()
        level, setpoint = (
            level + 0.1 * (setpoint - level),
            random.normal() if random.random() < 0.02 else setpoint,
        )


@pytest.mark.parametrize("system", [bouncing_ball, turning_wheel, measured_setpoint])
def test_impacts_wrapped_angles_and_setpoint_steps_pass(system):
    states = system(np.random.default_rng(0))
    table = pd.DataFrame([next(states) for _ in range(3000)]).add_prefix("obs").assign(action=0, reward=0)
    assert npalp.read(table).notes.dropped_rows == 1
