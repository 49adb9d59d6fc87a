import dataclasses

import chex
import gymnasium
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.domains import collect_gymnasium, evaluate_gymnasium, from_gymnax
from tests.problems import log_of


@pytest.fixture(scope="module")
def lean():
    """Push a CartPole towards the side that its pole turns to."""
    data = log_of(([0, 0, 0, -1], 0, 1, [0] * 4, True), ([0, 0, 0, 1], 1, 1, [0] * 4, True))
    return npalp.fit(data, 0.9, lipschitz=1.0)


def test_episodes_match_a_plain_loop(lean):
    env, expected = gymnasium.make("CartPole-v1"), []
    for seed in (5, 6, 7):
        state, total, ended = env.reset(seed=seed)[0], 0, False
        while not ended:
            state, reward, terminated, truncated, _ = env.step(int(state[3] > 0))
            total, ended = total + reward, terminated or truncated
        expected.append(total)
    for source in ("CartPole-v1", env, lambda: gymnasium.make("CartPole-v1")):
        evaluation = evaluate_gymnasium(lean, source, 3, seed=5)
        assert evaluation.returns.tolist() == evaluation.lengths.tolist() == expected
        np.testing.assert_allclose(
            evaluation.discounted_returns, (1 - 0.9 ** np.array(expected)) / 0.1, rtol=1e-5
        )
        assert not evaluation.capped.any()


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(4), {}

    def step(self, action):
        return np.zeros(4), 1.0, False, False, {}


def test_an_endless_environment_stops_at_the_cap(lean):
    evaluation = evaluate_gymnasium(lean, Endless, 1)
    assert (evaluation.returns[0], evaluation.capped[0]) == (10_000, True)


def test_the_wrong_environment_is_refused(lean):
    with pytest.raises(npalp.InputError, match="observations are Box"):
        evaluate_gymnasium(lean, "Pendulum-v1", 1)
    with pytest.raises(npalp.InputError, match="cannot make"):
        evaluate_gymnasium(lean, "Nothing-v0", 1)
    fractional = npalp.fit(log_of(([0] * 4, 0.5, 1, [0] * 4, True)), lipschitz=1.0)
    with pytest.raises(npalp.InputError, match="not in the environment's Discrete"):
        evaluate_gymnasium(fractional, "CartPole-v1", 1)


def short_pole():
    return gymnasium.make("CartPole-v1", max_episode_steps=18)


def test_collected_steps_are_the_environments_own():
    data, env = collect_gymnasium(short_pole, 8), short_pole()
    for episode in range(8):
        state = env.reset(seed=episode)[0]
        for row in np.flatnonzero(data.episode == episode):
            assert (data.state[row] == state).all()
            state, reward, terminated, truncated, _ = env.step(data.action[row])
            assert (data.next_state[row] == state).all()
            assert (data.reward[row], data.terminal[row]) == (reward, terminated)
        assert terminated or truncated
    assert 0 < data.terminal.sum() < 8
    alone = collect_gymnasium(env, 1, seed=3)
    assert alone.action.tolist() == data.action[data.episode == 3].tolist()
    assert len(set(data.action[np.unique(data.episode, return_index=True)[1]])) == 2


# Gymnasium 1.0 has one mode, and no name for it.
MODES = [{"autoreset_mode": mode} for mode in getattr(gymnasium.vector, "AutoresetMode", ())] or [{}]


@pytest.mark.core
@pytest.mark.parametrize("mode", range(len(MODES)))
def test_a_vector_environment_logs_no_reset(lean, mode):
    vector = gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([short_pole] * 3, **MODES[mode]))
    gymnasium.vector.SyncVectorEnv([short_pole], **MODES[mode - 1])  # writes to the metadata of both
    chex.assert_trees_all_equal(collect_gymnasium(vector, 8), collect_gymnasium(short_pole, 8))
    chex.assert_trees_all_equal(evaluate_gymnasium(lean, vector, 3), evaluate_gymnasium(lean, short_pole, 3))


@pytest.mark.parametrize(
    ("name", "mode", "limit"),
    [("Pendulum-v1", "sync", 300), ("Pendulum-v1", "sync", 30), ("CartPole-v1", "vector_entry_point", 520)],
)
def test_a_vector_environment_keeps_the_time_limit_it_was_given(name, mode, limit):
    def act(state):
        return [0.0] if name == "Pendulum-v1" else int(state @ [0.1, 0.5, 10, 2] > 0)

    vector = gymnasium.make_vec(name, 2, mode, max_episode_steps=limit)
    evaluation = evaluate_gymnasium(act, vector, 2)
    assert evaluation.lengths.tolist() == [limit] * 2
    assert not evaluation.capped.any()


def test_a_time_limit_with_no_spec_outlasts_the_default_cap():
    def make():
        return gymnasium.wrappers.TimeLimit(Endless(), 10_001)

    for env in (make, gymnasium.vector.SyncVectorEnv([make])):
        assert evaluate_gymnasium(lambda _: 0, env, 1).lengths[0] == 10_001


def test_lanes_that_share_a_generator_take_one_seed_per_batch():
    vector = gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point")
    data = collect_gymnasium(vector, 6, seed=4, steps=1)
    np.testing.assert_array_equal(data.state, np.concatenate([vector.reset(seed=seed)[0] for seed in (4, 7)]))


def test_a_function_is_evaluated_as_a_policy_is(lean):
    expected = evaluate_gymnasium(lean, short_pole, 3)
    evaluation = evaluate_gymnasium(lambda state: int(state[3] > 0), short_pole, 3, discount=0.9)
    chex.assert_trees_all_close(evaluation, expected)
    with pytest.raises(npalp.InputError, match="Policy or a function"):
        evaluate_gymnasium("policy.npz", short_pole, 1)


@pytest.mark.parametrize(
    ("name", "dtype"), [("FrozenLake-v1", np.int64), ("Blackjack-v1", np.int64), ("CartPole-v1", np.float32)]
)
def test_a_function_gets_states_in_the_environments_dtype(name, dtype):
    seen = []
    for env in (name, gymnasium.make_vec(name, 2)):
        collect_gymnasium(env, 2, policy=lambda state: seen.append(state) or 0, steps=2)
    assert {state.dtype for state in seen} == {np.dtype(dtype)}
    assert np.isscalar(seen[0]) == (name == "FrozenLake-v1")


def as_dictionary():
    space = gymnasium.spaces.Dict({name: gymnasium.spaces.Box(-np.inf, np.inf, (2,)) for name in ("a", "z")})
    return gymnasium.wrappers.TransformObservation(short_pole(), lambda s: {"z": s[:2], "a": s[2:]}, space)


def test_dictionary_observations_are_matched_by_name(lean):
    plain = collect_gymnasium(short_pole, 3, policy=lambda state: int(state[3] > 0))
    names = ["obs.z[0]", "obs.z[1]", "obs.a[0]", "obs.a[1]"]
    data = collect_gymnasium(
        as_dictionary, 3, policy=dataclasses.replace(lean, notes=npalp.Notes(state_names=names))
    )
    assert data.notes.state_names[1:3] == ("observations.a[1]", "observations.z[0]")
    np.testing.assert_array_equal(data.state, plain.state[:, [2, 3, 0, 1]])


def test_a_gymnax_environment_is_a_domain_that_sweeps():
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make("CartPole-v1")

    def experiment(key, gravity):
        domain = from_gymnax(env, params.replace(gravity=gravity, max_steps_in_episode=12))
        data = npalp.domains.collect(domain, key, 8).data
        evaluation = npalp.domains.evaluate(domain, lambda state: state[3] > 0, key)
        return {"data": vars(data) | {"notes": None}, "length": evaluation.lengths[0]}

    runs = npalp.sweep(experiment, seeds=2, grid={"gravity": [9.8, 20.0]}, progress=False).table
    assert (runs.length == 12).all()
    reference, cut = gymnasium.make("CartPole-v1").unwrapped, 0
    for _, run in runs.iterrows():
        reference.gravity = run.gravity
        for row in np.flatnonzero(run["data.valid"]):
            reference.reset()
            reference.state = run["data.state"][row]
            state, _, terminated, _, _ = reference.step(run["data.action"][row])
            np.testing.assert_allclose(run["data.next_state"][row], state, atol=1e-5)
            assert run["data.terminal"][row] == terminated
        cut += 8 - run["data.terminal"].sum()
    assert 0 < cut < 32
