"""The bounds, on an MDP whose optimal value and constants are known."""

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import bounds
from tests.problems import assert_close, envelope, log_of, random_log

# On [0, 1], action a takes s to (s + a) / 2, and the reward is s. So L_r = 1, L_p = 1/2; action 1 is best.
DISCOUNT = 0.8
SLOPE = 1 / (1 - DISCOUNT / 2)
V_MAX = 1 / (1 - DISCOUNT)
PROBES = np.linspace(0, 1, 2001)


def optimal(state):
    return V_MAX - SLOPE * (1 - state)


def halving(state, action, valid=None):
    never = np.zeros(len(state), bool)
    return npalp.Transitions(
        state=state, action=action, reward=state, next_state=(state + action) / 2, terminal=never, valid=valid
    )


def test_the_optimum_lies_between_the_bounds_and_within_theorem_5_4():
    random = np.random.default_rng(0)
    data = halving(random.random(4000), random.integers(2, size=4000))
    constant = bounds.value_lipschitz(reward_lipschitz=1, transition_lipschitz=0.5, discount=DISCOUNT)
    assert constant == pytest.approx(SLOPE)
    lower = npalp.solve(data, 2.0, DISCOUNT, solver=npalp.PolicyIteration()).policy.value(PROBES)
    upper = bounds.upper_bound(data, 2.0, DISCOUNT, v_max=V_MAX).value(PROBES)
    assert (lower <= optimal(PROBES) + 1e-5).all()
    assert (upper >= optimal(PROBES) - 1e-5).all()
    assert (upper - lower).max() < 0.05

    gaps = [abs(PROBES[:, None] - data.state[data.action == a]).min(axis=1).max() for a in (0, 1)]
    d_max = bounds.d_max(data, PROBES)
    assert d_max == pytest.approx(max(gaps), rel=1e-3)
    bound = bounds.value_error(
        d_max=d_max, reward_range=1, discount=DISCOUNT, lipschitz=2.0, true_lipschitz=constant
    )
    assert 0 < abs(lower - optimal(PROBES)).max() <= bound < 0.1 * np.ptp(optimal(PROBES))

    estimates = bounds.estimate_constants(halving(PROBES[::50], np.arange(41) % 2))
    assert estimates.reward_lipschitz_estimate == pytest.approx(1, rel=1e-4)
    assert estimates.transition_lipschitz_estimate == pytest.approx(0.5, rel=1e-4)


def test_the_theorems_by_hand():
    common = {"reward_range": 2, "discount": 0.5, "true_lipschitz": 4}
    assert bounds.constraint_violation(d_max=0.5, lipschitz=1, true_lipschitz=4) == 2.5
    assert bounds.approximation_error(lipschitz=[1, 4, 9], **common).tolist() == [6, 0, 0]
    assert bounds.value_error(d_max=0.5, lipschitz=1, sampling_error=0.25, **common) == 6 + 10 + 1.5
    assert bounds.value_lipschitz(reward_lipschitz=1, transition_lipschitz=2, discount=0.5) == np.inf
    with pytest.raises(npalp.InputError, match="d_max must be at least 0"):
        bounds.value_error(d_max=-1, lipschitz=1, **common)
    assert np.isnan(jax.jit(lambda d_max: bounds.value_error(d_max=d_max, lipschitz=1, **common))(-1.0))


def test_d_max_by_hand():
    data = log_of((0, 0, 0, 0, True), (4, 1, 0, 0, True))
    assert bounds.d_max(data, [0, 1, 3], per_action=False) == 1
    assert bounds.d_max(data, [0, 1, 3]) == 4
    assert bounds.d_max(data, [0, 1, 3], actions=[0, 1, 2]) == np.inf
    with pytest.raises(npalp.InputError, match="row 1 has action 1"):
        bounds.d_max(data, [0], actions=[0])


@pytest.mark.parametrize(("terminal_share", "reward"), [(0.15, 0), (0, 10)])
def test_the_twin_matches_plain_iteration(terminal_share, reward):
    data = random_log(0, terminal_share=terminal_share)
    data = npalp.Transitions(**vars(data) | {"reward": data.reward + reward})
    v_max, constants = 8 + 10 * reward, np.array([0.5, 1.0, 2.0])

    def action_values(q, states):
        cones = -envelope(data.state, -q, constants[data.action], states)
        return np.minimum(v_max, np.stack([cones[:, data.action == a].min(axis=1) for a in range(3)], axis=1))

    value = np.full(len(data.state), v_max)
    for _ in range(300):
        q = data.reward + 0.9 * ~data.terminal * value
        value = action_values(q, data.next_state).max(axis=1)
    upper = bounds.upper_bound(data.padded(48), constants, 0.9, v_max=v_max)
    assert upper.status == npalp.Status.CONVERGED
    assert_close(upper.action_values(data.state), action_values(q, data.state), 1e-5)
    unsampled = bounds.upper_bound(data, constants, 0.9, v_max=v_max, actions=[0, 1, 2, 7])
    assert (unsampled.explore(data.state) == 7).all()
    assert (unsampled.value(data.state) == v_max).all()


def test_following_the_suggestions_closes_the_bounds_faster_than_random_actions():
    from experiments.exploration import gaps

    guided, random = gaps(runs=8, rounds=6)
    assert (guided[:, -1] >= -1e-5).all()
    assert guided[:, -1].mean() < 0.75 * random[:, -1].mean()
