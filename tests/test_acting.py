"""`start`, `step` and the controller, and that every rollout carries a policy's memory."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import domains
from npalp_jax._util.pytrees import pytree
from tests.problems import log_of

KEY = jax.random.key(0)


@pytree
class Counting(npalp.Policy):
    """Takes action 0 for an episode's first three steps, and then action 1. It sees nothing."""

    def start(self, observation, applied=None):
        return jnp.zeros(np.shape(observation)[: np.ndim(observation) - len(self.state_shape)], jnp.int32)

    def step(self, memory, observation):
        return (memory >= 3).astype(jnp.int32), memory + 1

    def with_applied(self, memory, action):
        return jnp.where(jnp.asarray(action) == 1, 3, memory)


def counting(data):
    policy = npalp.fit(data, 0.9, lipschitz=1.0, neighbors=1)
    return Counting(**{field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)})


@pytest.fixture(scope="module")
def ring():
    """Episodes of ten steps between two states. The reward is the action."""
    actions = np.random.default_rng(0).integers(2, size=200)
    data = log_of(*[(time % 2, action, action, 1 - time % 2, False) for time, action in enumerate(actions)])
    data = dataclasses.replace(data, episode=np.arange(200) // 10)
    return data, counting(data)


def test_step_acts_as_act_does_in_a_scan_and_on_the_host(fitted):
    data, policy = fitted
    expected = policy.explain(data.state).action

    @jax.jit
    def run(policy, states):
        return jax.lax.scan(lambda *now: policy.step(*now)[::-1], policy.start(states[0]), states)[1]

    np.testing.assert_array_equal(run(policy, data.state), expected)
    control = policy.controller()
    np.testing.assert_array_equal([control(state) for state in data.state], expected)
    np.testing.assert_array_equal(policy.controller()(data.state), expected)


def test_a_controller_remembers_until_it_is_reset(ring):
    control, lanes = ring[1].controller(), np.zeros(2)
    assert [control(lanes).tolist() for _ in range(4)] == [[0, 0]] * 3 + [[1, 1]]
    control.reset([True, False])
    assert [control(lanes).tolist() for _ in range(4)] == [[0, 1]] * 3 + [[1, 1]]
    control.reset()
    assert control(lanes, applied=[1, 1]).tolist() == [0, 0]  # that action was the last episode's
    assert control(lanes, applied=[0, 1]).tolist() == [0, 1]


def test_a_controller_is_refused_where_it_would_share_its_memory(fitted):
    data, policy = fitted
    with pytest.raises(npalp.InputError, match=r"use policy\.start"):
        jax.jit(policy.controller())(data.state)
    with pytest.raises(npalp.InputError, match="not its controller"):
        domains.evaluate(domains.InvertedPendulum(), policy.controller(), KEY)
    with pytest.raises(npalp.InputError, match="not its controller"):
        domains.evaluate_gymnasium(policy.controller(), "MountainCar-v0", 1)
    with pytest.raises(npalp.InputError, match="true or false"):
        policy.controller().reset([0])


def test_a_domain_and_the_judge_carry_the_memory(ring):
    data, policy = ring
    assert domains.evaluate(npalp.model.learn(data), policy, KEY, 3).returns.tolist() == [7, 7, 7]
    assert npalp.estimate(policy, data).estimated_return == pytest.approx(7)


@pytest.mark.parametrize("lanes", [1, 2])
def test_gymnasium_restarts_the_memory_at_each_episode(lanes):
    import gymnasium

    policy = counting(domains.collect_gymnasium("MountainCar-v0", 1, steps=5))
    env = gymnasium.make_vec("MountainCar-v0", lanes, vectorization_mode="sync")
    log = domains.collect_gymnasium(env, 3, policy=policy, steps=5)
    assert log.action.tolist() == [0, 0, 0, 1, 1] * 3


def test_a_new_report_does_not_compile_again(ring):
    policy = npalp.fit(ring[0], 0.9)
    other = dataclasses.replace(policy, report=dataclasses.replace(policy.report, searched_rows=1))
    traces = []

    @jax.jit
    def passed_through(policy):
        traces.append(policy.report)
        return policy

    results = [passed_through(each) for each in (policy, other, dataclasses.replace(policy, report=None))]
    assert traces == [None]
    assert [result.report for result in results] == [None] * 3  # and never the first policy's
    assert [jax.device_get(each).report.searched_rows for each in (policy, other)] == [200, 1]
    passed_through(dataclasses.replace(policy, notes=npalp.Notes(state_names=["side"])))
    assert len(traces) == 2
