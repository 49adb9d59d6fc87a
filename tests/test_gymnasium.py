import gymnasium
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax.domains import evaluate_gymnasium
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
