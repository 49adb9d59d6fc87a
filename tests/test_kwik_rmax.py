"""KWIK-RMAX: its planner against the whole LP, its learning, its checkpoints and its guards."""

import dataclasses
import zipfile
from typing import Any

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import npalp_jax as npalp
from experiments import kwik_rmax as study
from npalp_jax import InputError, domains, kwik
from npalp_jax._util import storage
from npalp_jax._util.pytrees import pytree
from npalp_jax.rmax.model import split_epsilon

QUADRATIC, TERRAIN, KEY = domains.LinearQuadratic(), domains.Terrain(), jax.random.key(0)
STEPS = 150  # three episodes, which leave much of the terrain unknown


@pytest.fixture(scope="module")
def terrain_runs():
    agent = kwik.for_domain(TERRAIN, learn_reward=True, **study.THRESHOLDS)
    return [kwik.run(agent, TERRAIN, KEY, STEPS).agent, agent]


def test_a_terrain_step_by_hand():
    still = dataclasses.replace(TERRAIN, noise=0.0)
    state, reward, terminal = jax.jit(still.step)(
        KEY, [-1.0, -0.5], [1.0, -2.0]
    )  # half way between two nodes
    np.testing.assert_allclose([*state, reward, terminal], [-1 + 0.275, -0.5 - 0.275, 0.1, 0], atol=1e-6)


def test_the_riccati_gain_is_the_limit_of_the_recursion():
    a, b, q, r = (np.array(getattr(QUADRATIC, name)) for name in "abqr")
    cost, discount = q, QUADRATIC.discount
    for _ in range(500):
        gain = np.linalg.solve(r + discount * b.T @ cost @ b, discount * b.T @ cost @ a)
        cost = q + discount * a.T @ cost @ (a - b @ gain)
    np.testing.assert_allclose(QUADRATIC.riccati_gain(), gain)


def test_a_plan_solves_the_program_over_all_pairs(terrain_runs):
    learned, fresh = terrain_runs
    np.testing.assert_allclose(fresh.planner.height, 20, rtol=1e-6)

    model, height = learned.model, np.asarray(learned.planner.height, float)
    pairs = jax.device_get(jax.jit(lambda model: model.transitions(*model.settings.pairs()))(model))
    unknown = pairs.terminal.all(axis=1)
    assert 0 < unknown.mean() < 0.9
    np.testing.assert_allclose(pairs.reward[unknown], 20, rtol=1e-6)
    np.testing.assert_allclose(pairs.next_state.var(axis=1), TERRAIN.noise**2, rtol=1e-3)

    apart = np.linalg.norm(pairs.next_state[:, :, None] - np.asarray(model.settings.states), axis=-1)
    future = (height - TERRAIN.lipschitz * apart).max(axis=2).mean(axis=1)
    q = pairs.reward + TERRAIN.discount * np.where(unknown, 0, future)
    np.testing.assert_allclose(q.reshape(len(height), -1).max(axis=1), height, atol=2e-4)


def test_on_the_terrain_optimism_finds_the_far_reward(terrain_runs):
    agent = terrain_runs[0]
    for _ in range(7):
        later = kwik.run(agent, TERRAIN, KEY, STEPS)
        agent = later.agent
    # The planner with the true model earns 0.78, and the near reward is 0.2.
    assert later.data.reward.mean() > 0.74
    assert agent.steps == 8 * STEPS

    greedy = kwik.for_domain(TERRAIN, learn_reward=True, optimistic=False, **study.THRESHOLDS)
    assert kwik.run(greedy, TERRAIN, KEY, STEPS).data.reward.mean() < 0.2


def test_on_the_quadratic_task_the_agent_nears_riccati():
    agent, gain = kwik.for_domain(QUADRATIC, **study.THRESHOLDS), QUADRATIC.riccati_gain()
    a, b, q, r = (np.array(getattr(QUADRATIC, name)) for name in "abqr")

    def final_reward(act, observe=lambda *_: None):
        rng, rewards = np.random.default_rng(0), []
        for _ in range(14):
            state = rng.uniform(-0.5, 0.5, 2)
            for _ in range(50):
                x, u = state.clip(-1, 1), act(state).clip(-1, 1)
                rewards.append(1 - (x @ q @ x + u @ r @ u) / 1.75)
                next_state = a @ x + b @ u + 0.02 * rng.normal(size=2)
                observe(state, u, None, next_state)
                state = next_state
        np.testing.assert_allclose(jax.jit(QUADRATIC.reward)(x, u), rewards[-1], atol=1e-6)
        return np.mean(rewards[-500:])

    def learn(*transition):
        nonlocal agent
        agent, _ = agent.observe(*transition)

    dice = np.random.default_rng(1)
    random, riccati = final_reward(lambda _: dice.uniform(-1, 1, 1)), final_reward(lambda x: -gain @ x)
    assert final_reward(lambda x: agent.act(x), learn) - random > 0.95 * (riccati - random)
    np.testing.assert_allclose(agent.model.learner.inner.theta.T, QUADRATIC.matrix, atol=0.05)


def test_a_run_resumed_from_a_file_equals_an_unbroken_one(terrain_runs, tmp_path):
    learned, fresh = terrain_runs
    learned.save(tmp_path / "agent.npz")
    resumed = fresh.resume(tmp_path / "agent.npz")
    chex.assert_trees_all_equal(*(kwik.run(agent, TERRAIN, KEY, STEPS) for agent in (learned, resumed)))


class Corridor(gymnasium.Env):
    """Action 1 moves right and action 0 left, at a cost of 1 a step until the far end."""

    observation_space = gymnasium.spaces.Box(-1, 2, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place = np.float32(0.9 * self.place + 0.3 * action - 0.1)
        return self.place, -1.0, bool(self.place[0] > 1), False, {}


@pytree
class NearestState:
    """A planner of the user's own: value iteration on the nearest state."""

    states: Any = None
    values: Any = None

    def plan(self, model):
        task = model.settings
        pairs = model.transitions(*task.pairs())

        def sweep(_, planner):
            future = jnp.where(pairs.terminal[:, 0], 0, planner.value(pairs.next_state[:, 0]))
            q = (pairs.reward + task.discount * future).reshape(len(task.states), -1)
            return NearestState(states=task.states, values=q.max(axis=1))

        return jax.lax.fori_loop(0, 50, sweep, NearestState(states=task.states, values=0 * task.states[:, 0]))

    def value(self, states):
        return self.values[abs(states - self.states.T).argmin(axis=1)]


def features(state, action):
    return jnp.stack([state[0], action.astype(float), 1.0])


CORRIDOR = {
    "features": features,
    "states": kwik.grid((-1, 1), 41),
    "actions": [0, 1],
    "terminal": lambda state: state[0] > 1,
    "reward_range": (-1, -1),
    "discount": 0.9,
    "noise": 0,
    "alpha1": 1.0,
    "alpha2": 0.1,
    "feature_bound": 2,
    "parameter_bound": 2,
    "planner": NearestState(),
}


def drive(agent, episodes):
    env, actions = Corridor(), []
    for _ in range(episodes):
        state, _ = env.reset()
        actions.append([])
        for _ in range(30):
            action = agent.act(state)
            next_state, reward, terminated, _, _ = env.step(action)
            agent, _ = agent.observe(state, action, reward, next_state)
            actions[-1].append(action)
            state = next_state
            if terminated:
                break
    return agent, actions


@pytest.fixture(scope="module")
def walker():
    return kwik.rmax(**CORRIDOR)


@pytest.mark.core
def test_step_by_step_in_gymnasium_with_a_checkpoint(walker, tmp_path):
    agent, actions = drive(walker, 12)
    assert 0 in actions[0]
    assert actions[-1] == [1] * 7
    np.testing.assert_allclose(agent.model.learner.inner.theta.T, [[0.9, 0.3, -0.1], [0, 0, -1]], atol=1e-4)

    early, first = drive(walker, 1)
    early.save(tmp_path / "agent.npz")
    resumed, rest = drive(kwik.rmax(**CORRIDOR, seed=5).resume(tmp_path / "agent.npz"), 11)
    assert early.unknowns < agent.unknowns
    assert first + rest == actions
    chex.assert_trees_all_equal(resumed, agent)


@pytest.mark.parametrize(("part", "value"), [("sums", np.nan), ("weights", np.inf), (".values", -np.inf)])
def test_a_checkpoint_that_is_not_finite_is_refused(walker, tmp_path, part, value):
    walker.save(path := tmp_path / "agent.npz")
    header, arrays = storage.read_archive(path, "KWIK checkpoint", 1)
    next(array for name, array in arrays.items() if name.endswith(part)).flat[0] = value
    storage.write_archive(path, "KWIK checkpoint", 1, header, arrays)
    with pytest.raises(InputError, match=f"damaged: .*{part} holds NaN or infinity"):
        walker.resume(path)


def test_a_failed_plan_is_saved_but_spoilt_sums_replace_nothing(walker, tmp_path):
    def with_nan(part):
        return jax.tree.map_with_path(
            lambda keys, leaf: leaf * np.nan if jax.tree_util.keystr(keys).endswith(part) else leaf, walker
        )

    with_nan(".values").save(path := tmp_path / "agent.npz")
    with pytest.raises(InputError, match="sums holds NaN"):
        with_nan("sums").save(path, overwrite=True)
    assert np.isnan(walker.resume(path).planner.values).all()


def test_a_checkpoint_saved_on_numpy_2_0_resumes(walker, tmp_path):
    walker.save(path := tmp_path / "agent.npz")
    with zipfile.ZipFile(path, "a") as archive, archive.open("allow_pickle.npy", "w") as member:
        np.save(member, False)
    chex.assert_trees_all_equal(walker.resume(path), walker)


def test_checkpoints_refuse_other_agents_and_keep_files(walker, tmp_path):
    path = tmp_path / "agent.npz"
    walker.save(path)
    with pytest.raises(InputError, match="overwrite=True"):
        walker.save(path)
    walker.save(path, overwrite=True)

    def changed(**fields):
        task = dataclasses.replace(walker.model.settings, **fields)
        return dataclasses.replace(walker, model=dataclasses.replace(walker.model, settings=task))

    for other, message in (
        (changed(features=jax.tree_util.Partial(lambda *pair: features(*pair) / 2)), "features function"),
        (changed(discount=np.float32(0.8)), "discount differs"),
        (changed(offsets=np.zeros((2, 1), np.float32)), r"offsets is float32\[1, 1\] there"),
        (changed(terminal=None), "only one of the two has 'terminal'"),
    ):
        with pytest.raises(InputError, match=message):
            other.resume(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="damaged"):
        walker.resume(path)
    storage.write_archive(tmp_path / "new.npz", "KWIK checkpoint", 2, {}, {})
    with pytest.raises(InputError, match="version 2"):
        walker.resume(tmp_path / "new.npz")


@pytest.mark.parametrize(
    ("transition", "message"),
    [
        (([np.nan], 1, -1.0, [0.0]), "state is nan"),
        (([0.0], 1, -1.0, [np.inf]), "next_state is inf"),
        (([3.0], 1, -1.0, [0.0]), r"state \[3.\] and action 1 have norm 3.3"),
        (([0.0], 1, 0.5, [0.0]), "reward is 0.5, but reward_range"),
    ],
)
def test_a_bad_transition_raises_outside_jit_and_changes_nothing_inside(walker, transition, message):
    with pytest.raises(InputError, match=message):
        walker.observe(*transition)
    agent, seen = jax.jit(kwik.Agent.observe)(walker, *map(np.asarray, transition))
    assert seen.rejected
    chex.assert_trees_all_equal(agent, walker)


def test_acting_refuses_what_it_cannot_judge(walker):
    with pytest.raises(InputError, match="not within feature_bound"):
        walker.act([3.0])
    with pytest.raises(InputError, match="whole numbers"):
        walker.observe([0.0], 0.5, -1.0, [0.0])
    assert jax.jit(kwik.Agent.act)(walker, np.float32([3])) == np.iinfo(np.int32).min
    failed = dataclasses.replace(walker.planner, values=np.nan * walker.planner.values)
    with pytest.raises(npalp.ConvergenceError):
        dataclasses.replace(walker, planner=failed).act([0.0])


def test_a_run_that_leaves_its_bounds_raises(terrain_runs):
    rich = dataclasses.replace(TERRAIN, payoff=((9.0,) * 3,) * 3)
    with pytest.raises(InputError, match=r"step 0, .* was rejected"):
        kwik.run(terrain_runs[1], rich, KEY, STEPS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feature_bound": 1}, "not within feature_bound"),
        ({"parameter_bound": None}, "give parameter_bound"),
        ({"reward": lambda state, action: state[0]}, "but reward_range is"),
        ({"actions": None}, "give actions"),
        ({"action_range": (0, 0.5)}, "outside action_range"),
        ({"lipschitz": 1.0}, "give either lipschitz"),
        ({"learner": kwik.TrueModel(matrix=np.zeros((2, 3)))}, "leave them out"),
        ({"alpha1": None, "alpha2": None, "epsilon": 0.1, "delta": 0.1}, "needs noise above 0"),
        ({"margin": 0.5}, "margin must be"),
        ({"discount": 1.0}, "discount must be"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(InputError, match=message):
        kwik.rmax(**CORRIDOR | change)


def test_a_sweep_of_runs_with_the_true_model_and_random_actions():
    box = [-1.0], [1.0]
    line = domains.Linear(
        matrix=[[0.9, 0.3, -0.1]],
        feature_function=lambda state, action: features(state, action[0]),
        reward_function=lambda state, action: (1 + jnp.clip(state[0], -1, 1)) / 2,
        noise=0.1,
        state_range=box,
        start_range=([0.0], [0.0]),
        action_range=box,
    )
    truth = kwik.TrueModel(matrix=line.matrix)
    agent = kwik.for_domain(line, actions=[[-1.0], [1.0]], learner=truth, planner=NearestState())

    def experiment(key, share):
        run = kwik.run(agent, line, key, 400, episode_steps=2, random_share=share)
        data = run.data
        return {"action": data.action.mean(), "first": data.next_state[::2, 0], "stored": run.agent.unknowns}

    table = npalp.sweep(experiment, 2, {"share": [0.0, 0.5]}).table
    np.testing.assert_allclose(table.action, 1 - table.share, atol=0.1)
    assert not table.stored.any()
    first = np.concatenate(list(table[table.share == 0]["first"]))
    np.testing.assert_allclose([first.mean(), first.std()], [0.2, 0.1], atol=0.015)
    assert len(np.unique(first)) > 390


def test_epsilon_is_split_so_that_the_value_is_off_by_half_of_it():
    noise, discount, span = np.array([0.1, 0.4]), 0.9, 2.0
    *states, reward = split_epsilon(0.3, discount, noise, span, learn_reward=True)
    variation = 2 * norm.cdf(np.linalg.norm(states / noise) / 2) - 1
    np.testing.assert_allclose((reward + variation * span / (1 - discount)) / (1 - discount), 0.15, rtol=1e-5)

    options = {"alpha1": None, "alpha2": None, "epsilon": 0.3, "delta": 0.1, "noise": 0.1, "margin": 1}
    settings = kwik.rmax(
        **CORRIDOR | options, noise_points=[[0.0]], reward_noise=0.2
    ).model.learner.inner.settings
    np.testing.assert_allclose(settings.epsilon, split_epsilon(0.3, 0.9, np.array([0.1]), 1, True), rtol=1e-5)
    np.testing.assert_allclose([*settings.noise, settings.delta], [0.1, 0.2, 0.1])
