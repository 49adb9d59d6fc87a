"""A plant's controller: history, the linear law, limits, the guard and the verdict, against true plants."""

import dataclasses
import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import scipy.linalg

import npalp_jax as npalp
from experiments.plants.catalogue import PLANTS
from npalp_jax.data.transitions import checked
from npalp_jax.model.dataset import one_blas_thread
from npalp_jax.model.plant.identification import Plant
from npalp_jax.model.plant.record import Record
from npalp_jax.model.plant.stacking import needed_steps
from tests.plant_logs import TANK, tank

ROOT = Path(__file__).parents[1]
HEATER, NEUTRALISER, BLENDER = (PLANTS[name] for name in ("heater", "neutraliser", "blender"))
NAMES = npalp.Notes(state_names=("Temp", "Set"), action_names=("Power",))


def logged(plant, notes=npalp.Notes(), **options):  # noqa: B008
    return npalp.Transitions(**plant.log(**options), notes=notes)


def closed_loop(plant, control, steps=300, lanes=4):
    return plant.run(control, np.random.default_rng(5), lanes, steps)


@pytest.fixture(scope="module")
def heater():
    return npalp.fit(logged(HEATER, NAMES), 0.95)


@pytest.fixture(scope="module")
def limited():
    return npalp.fit(logged(NEUTRALISER), 0.95, bounds=(10.1, 90.1), max_move=25.1)


@pytest.fixture(scope="module")
def thermostat():
    """An on-off heater whose power arrives a step late."""
    random = np.random.default_rng(0)
    states, actions = late_heater(lambda _: random.integers(2), 600)
    data = npalp.read({"temp": states, "action": actions}, state="temp", reward="-abs(next_temp - 50)")
    return npalp.fit(data, 0.9)


def late_heater(control, steps):
    states, actions = [50.0], [0, 1]
    for _ in range(steps):
        actions.append(int(control(np.array(states[-1]))))
        states.append(states[-1] + 6 * actions[-2] - 0.1 * (states[-1] - 20))
    return np.array(states[:-1]), np.array(actions[2:])


def test_it_beats_the_best_pi_on_a_plant_with_dead_time(heater):
    cost, move = HEATER.score(heater.controller())
    assert cost < 0.9 * HEATER.score(HEATER.pi(0.12, 0.0084))[0]
    assert move < 0.02
    assert (heater.history > 3, heater.report.setpoints, heater.report.chosen.parts) == (
        True,
        ("Set",),
        "linear law",
    )


def test_the_verdict_holds_the_true_return(heater):
    estimate = heater.report.estimate
    true = -estimate.steps * HEATER.score(heater.controller())[0]
    assert estimate.verdict == "better"
    assert estimate.logged_return < estimate.interval[0] < true < estimate.interval[1] < 0
    assert npalp.estimate(heater, logged(HEATER, NAMES)) == estimate


def test_a_worse_policy_is_no_better(heater):
    frozen = dataclasses.replace(heater.law.limits, max_move=np.array([0.01]))
    worse = dataclasses.replace(heater, law=dataclasses.replace(heater.law, limits=frozen))
    assert npalp.estimate(worse, logged(HEATER, NAMES)).verdict == "no better"


def test_a_log_with_no_dither_gives_no_number(heater):
    estimate = npalp.estimate(heater, logged(HEATER, NAMES, dither=0))
    assert (estimate.verdict, "no dither" in str(estimate), re.search(r"\d", str(estimate))) == (
        "cannot tell",
        True,
        None,
    )
    assert np.isnan(estimate.estimated_return)


def test_it_leaves_no_offset_under_a_steady_load(heater):
    control, x, inputs = heater.controller(), np.array([[45.0, 45.0]]), [np.array([[35.0]])] * 4
    for _ in range(600):
        inputs = [*inputs[1:], control(np.c_[x[:, 1], 52.0])]
        x = HEATER.step(x, inputs, np.array([4.0]))
    assert abs(x[0, 1] - 52) < 0.01


def test_it_starts_without_a_bump_and_heeds_what_was_applied(heater):
    control = heater.controller()
    np.testing.assert_allclose(control([50, 50], applied=[61]), [61], atol=1e-9)
    assert abs(control([50, 50], applied=[30]) - 61) > 1
    control.reset()
    np.testing.assert_allclose(control([[50, 50], [40, 40]], applied=[[20], [25]]), [[20], [25]], atol=1e-9)


def test_act_names_the_controller_and_no_history_brings_it_back(heater):
    for method in (heater.act, heater.explain):
        with pytest.raises(npalp.InputError, match=r"controller\(\).*history=0"):
            method([50, 50])
    plain = npalp.fit(logged(HEATER), 0.95, history=0)
    assert plain.act([45, 55]) > plain.act([45, 45]) > plain.act([45, 35])
    assert plain.explain([45, 55]).action == plain.act([45, 55])


def test_the_cones_beat_the_linear_law_on_a_nonlinear_plant(limited):
    alone = dataclasses.replace(limited, law=dataclasses.replace(limited.law, corrections=None))
    assert [trial.parts for trial in limited.report.trials] == ["linear law and cones", "linear law"]
    assert NEUTRALISER.score(limited.controller())[0] < 0.95 * NEUTRALISER.score(alone.controller())[0]
    # Outside the data, the linear law acts alone.
    far, near = (
        [policy.controller()(state, applied=50) for policy in (limited, alone)]
        for state in ([13, 13.1], [7, 7.1])
    )
    assert (far[0] == far[1], near[0] == near[1], limited.outside([[13, 13.1], [7, 7.1]]).tolist()) == (
        True,
        False,
        [True, False],
    )


def test_limits_hold_whatever_is_observed_and_in_a_trace(limited):
    observations = np.random.default_rng(0).normal(7, 30, (100, 1, 2)).repeat(30, axis=0).astype(np.float32)

    @jax.jit
    def traced(policy, observations):
        return jax.lax.scan(
            lambda memory, x: policy.step(memory, x)[::-1], policy.start(observations[0]), observations
        )[1]

    control = limited.controller()
    on_host, in_trace = (
        np.array([control(x) for x in observations]),
        np.asarray(traced(limited, observations), float),
    )
    for actions in (on_host, in_trace):
        assert 10.1 <= actions.min() < 10.11
        assert 90.09 < actions.max() <= 90.1
        assert 25.09 < abs(np.diff(actions, axis=0)).max() <= 25.1


def test_a_price_on_moves_calms_the_input(heater):
    calm = npalp.fit(logged(HEATER, NAMES), 0.95, move_price={"power": 0.3})
    assert HEATER.score(calm.controller())[1] < 0.5 * HEATER.score(heater.controller())[1]


def test_a_condition_is_avoided_and_a_refit_remembers_it(heater):
    careful = npalp.fit(logged(HEATER, NAMES), 0.95, avoid="temp > 55")
    refit = npalp.fit(logged(HEATER, NAMES, seed=1), like=careful)
    usual, *shares = (
        (closed_loop(HEATER, p.controller(), 1000)[0][..., 0] > 55).mean() for p in (heater, careful, refit)
    )
    assert max(*shares, careful.report.estimate.avoided_share) < 0.02 < 0.1 < usual
    assert (refit.history, refit.discount, refit.report.avoid) == (
        careful.history,
        careful.discount,
        ("temp > 55",),
    )


def test_the_blender_survives_a_draw_that_its_log_never_saw():
    policy = npalp.fit(logged(BLENDER), 0.95)
    assert (policy.report.setpoints, policy.report.disturbances) == (("state[3]", "state[4]"), ("state[2]",))
    control, x, inputs = (
        policy.controller(),
        np.array([BLENDER.start], float),
        [np.array([BLENDER.rest], float)] * 11,
    )
    for _ in range(400):
        inputs = [*inputs[1:], control(np.c_[BLENDER.measure(x), 65, 50])]
        x = BLENDER.step(x, inputs, np.array([25 / 4]))
        assert x[0, 1] > 25
    assert (x[0, 2], control.outside.tolist()) == (75, [True])


def test_cones_get_history_where_actions_are_discrete(thermostat):
    assert (thermostat.history, thermostat.law) == (1, None)
    states, _ = late_heater(thermostat.controller(), 200)
    # The best cycle is on and off in turn, 3 / 1.9 from the target. At 50, only the past tells which is due.
    assert abs(states - 50).mean() < 1.6
    assert [thermostat.controller()(50, applied=last) for last in (0, 1)] == [1, 0]


def test_with_nothing_to_learn_from_the_log_s_own_controller_is_kept():
    steady = type("Steady", (type(HEATER),), {"targets": (50, 50)})()
    policy = npalp.fit(logged(steady, dither=0), 0.95)
    assert (policy.report.chosen.parts, policy.report.estimate.verdict) == (
        "imitation of the log's controller",
        "cannot tell",
    )
    log, control = steady.log(1, 300, dither=0), policy.controller()
    actions = [
        control(state, applied=last) for state, last in zip(log["state"][1:], log["action"], strict=False)
    ]
    np.testing.assert_allclose(actions[30:], log["action"][31:], atol=0.01)


def test_cones_avoid_a_trip_that_they_would_seek_as_a_terminal():
    table = tank(1500)
    trips = npalp.read(table, **TANK | {"reward": "-1 - abs(next_temp - 60) / 10"}, terminal="next_temp > 77")
    seeking = npalp.fit(trips, 0.95, lipschitz=5.0, neighbors=1)
    assert (npalp.estimate(seeking, trips).ends_sooner, int(seeking.act([74, 1]))) == (True, 1)
    careful = npalp.fit(npalp.read(table, **TANK | {"reward": "next_temp"}), 0.9, avoid="temp > 70")
    assert careful.act([[55, 1], [69, 1]]).tolist() == [1, 0]
    assert careful.report.estimate.avoided_share < 0.05


def swing_up_log():
    def pump(state):
        cos, sin, speed = state
        push = -10 * sin - 2 * speed if cos > 0.9 else speed * (15 - 15 * cos - speed**2 / 2)
        return np.float32([np.clip(push + random.normal(0, 0.3), -2, 2)])

    random = np.random.default_rng(0)
    return npalp.domains.collect_gymnasium("Pendulum-v1", 10, policy=pump)


def bicycle_log():
    return jax.device_get(npalp.domains.collect(npalp.domains.Bicycle(), jax.random.key(0), 100)).data


@pytest.mark.parametrize("log", [swing_up_log, bicycle_log])
def test_a_task_of_the_papers_kind_is_no_plant(log):
    plant = Plant(record=Record.of(checked(log())))
    with one_blas_thread():
        assert (plant.is_regulated, needed_steps(plant)) == (False, 0)


def test_an_observation_that_is_a_state_gets_no_history():
    random, state = np.random.default_rng(0), np.zeros((2001, 2))
    action = random.normal(size=2000)
    for step in range(2000):
        state[step + 1] = (
            state[step] @ [[0.9, -0.2], [0.2, 0.9]] + [0, action[step]] + 0.1 * random.normal(size=2)
        )
    data = npalp.read(
        {"obs": state[:-1], "action": action, "reward": -(state[1:] ** 2).sum(axis=1) - action**2}
    )
    policy = npalp.fit(data, 0.95, move_price=0)
    dynamics, steering = np.array([[0.9, 0.2], [-0.2, 0.9]]), np.array([[0.0], [1.0]])
    cost = scipy.linalg.solve_discrete_are(dynamics, steering, np.eye(2), np.eye(1))
    optimal = -np.linalg.solve(1 + steering.T @ cost @ steering, steering.T @ cost @ dynamics)[0]
    assert policy.history == 0
    np.testing.assert_allclose(policy.act(np.eye(2)) - policy.act([0, 0]), optimal, atol=0.05)


@pytest.mark.parametrize("name", ["heater", "limited", "thermostat", "fitted"])
def test_the_file_onnx_and_numpy_match_the_controller_in_a_closed_loop(request, tmp_path, name):
    policy = request.getfixturevalue(name)
    policy = policy[1] if name == "fitted" else policy
    policy.save(path := tmp_path / "policy.npz")
    loaded = npalp.load(path)
    assert (loaded.report, loaded.settings) == (policy.report, policy.settings)
    npalp.export_onnx(loaded, tmp_path / "policy.onnx")
    session, recipe = onnxruntime.InferenceSession(tmp_path / "policy.onnx"), {}
    exec(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploy.md").read_text("utf-8"), re.DOTALL)[-1],
        recipe,
    )
    ours, reopened, in_numpy = policy.controller(), loaded.controller(), recipe["load_controller"](path)
    memory = {"memory": np.full((1, policy.window.memory_size), np.nan, np.float32)} if policy.history else {}
    signs = []

    def control(observation):
        # Now and then the observation is far off, and the actuator does as it likes.
        observation = np.reshape(observation, policy.state_shape) + 40 * (len(signs) % 50 == 49)
        applied = policy.action[0] if policy.history and len(signs) % 7 == 3 else None
        if applied is not None:
            memory["memory"][0, : applied.size] = applied
        action = ours(observation, applied=applied)
        outputs = session.run(None, {"state": np.float32(observation).reshape(1, -1), **memory})
        found = {output.name: value for output, value in zip(session.get_outputs(), outputs, strict=True)}
        memory.update({"memory": found["next_memory"]} if policy.history else {})
        own, outside = in_numpy(observation, applied)
        for other in (reopened(observation, applied=applied), own):
            np.testing.assert_allclose(other, action, atol=1e-8)
        np.testing.assert_allclose(found["action"][0], action, atol=0.02)
        assert ours.outside == outside == found["outside"][0]
        signs.append(outside)
        return action

    if name == "thermostat":
        late_heater(control, 200)
    elif name == "fitted":
        list(map(control, np.tile(request.getfixturevalue(name)[0].state, (3, 1))))
    else:
        closed_loop(HEATER if name == "heater" else NEUTRALISER, control, 200, 1)
    assert 0 < np.mean(signs) < 0.3

    released = runpy.run_path(ROOT / "tests/stored/version-1/recipe.py")["load_act"]
    if name == "fitted":
        assert released(path)(np.ones(policy.state_shape)) == policy.act(np.ones(policy.state_shape))
    else:
        with pytest.raises((KeyError, ValueError)):
            released(path)(np.ones(policy.state_shape))


def test_the_guard_is_calibrated(heater):
    fresh = logged(HEATER, seed=7).state
    assert heater.outside(fresh).mean() < 0.03
    assert heater.outside(fresh + np.array([35, 0])).mean() > 0.9


@pytest.mark.parametrize("member", ["law_gain", "guard_points", "low", "usual_action"])
def test_a_damaged_law_is_refused(heater, tmp_path, member):
    heater.save(path := tmp_path / "policy.npz")
    arrays = dict(np.load(path))
    assert json.loads(str(arrays["header"]))["version"] == 2
    np.savez(path, **arrays | {member: arrays[member][..., :-1]})
    with pytest.raises(npalp.InputError, match="damaged"):
        npalp.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (5, 1)}, "low below the high"),
        ({"bounds": {"steam": (0, 1)}}, "no column 'steam'.*'Power'"),
        ({"bounds": 3}, "a low and a high"),
        ({"max_move": 0}, "above 0"),
        ({"max_move": 1, "lipschitz": 1}, "lipschitz is for the paper's policy"),
        ({"avoid": "level > 3"}, "needs a state column 'level'"),
        ({"avoid": "temp"}, "must compare"),
        ({"avoid": "temp == 3"}, "by < or >"),
        ({"setpoints": ["temp", "set"]}, "nothing to control"),
        ({"history": -1}, "count of past steps"),
        ({"like": "policy.npz"}, "must be an npalp.Policy"),
    ],
)
def test_bad_requirements_name_the_cause(options, message):
    with pytest.raises(npalp.InputError, match=message):
        npalp.fit(logged(HEATER, NAMES, steps=600), **options)


def test_the_picture_shows_the_policy_beside_the_log(heater):
    (output, forecast, inputs, _) = npalp.plot.control(heater, logged(HEATER, NAMES)).axes
    log, own, setpoint = (line.get_ydata() for line in output.lines)
    assert (output.get_ylabel(), inputs.get_ylabel(), np.ptp(setpoint) > 5) == ("Temp", "Power", True)
    assert abs(own - setpoint).mean() < abs(log - setpoint).mean()
    assert 0 < abs(forecast.lines[1].get_ydata() - log).mean() < 0.3 * log.std()
