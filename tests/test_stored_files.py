"""Files that a release wrote must open in every later one. Add a folder for a new version; rewrite none."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from experiments.plants.catalogue import PLANTS
from npalp_jax import kwik

VERSION_1 = Path(__file__).parent / "stored" / "version-1"


def test_a_policy():
    """Its log: at heading 10, "left" earns 1 and leads to 180, where "right" earns 4 and ends."""
    policy = npalp.load(VERSION_1 / "policy.npz")
    assert policy.notes.state_names == ("heading",)
    np.testing.assert_allclose(policy.value([10, 180, 370]), [1 + 0.5 * 4, 4, 3], rtol=1e-5)
    assert [policy.notes.action_labels[action] for action in policy.act([355, -170])] == ["left", "right"]
    assert policy.explain(175).row == 1
    assert policy.report.chosen.lipschitz == pytest.approx(float(policy.lipschitz))
    assert policy.report.estimate.logged_return == 5


def test_a_sweep():
    """Its experiment: gain times the seed, and NaN for seed 1 at gain 2."""
    with pytest.warns(RuntimeWarning, match="1 of 6 runs failed"):
        runs = npalp.sweeps.load(VERSION_1 / "sweep")
    table = runs.table.sort_values(["gain", "seed"])
    np.testing.assert_array_equal(table["product"], [0, np.nan, 4, 0, 3, 6])
    assert runs.failures[["seed", "gain"]].to_numpy().tolist() == [[1, 2]]
    assert runs.summary("product")["mean"].tolist() == [2, 3]


def new_agent():
    return kwik.rmax(
        features=lambda state, action: jnp.stack([state[0], action.astype(float), 1.0]),
        states=kwik.grid((-1, 1), 5),
        actions=[0, 1],
        terminal=lambda state: state[0] > 1,
        reward_range=(-1, -1),
        discount=0.9,
        noise=0,
        alpha1=1.0,
        alpha2=0.1,
        feature_bound=2,
        parameter_bound=2,
        lipschitz=5.0,
    )


def test_a_checkpoint():
    """Its agent saw 40 steps of next state = 0.9 state + 0.3 action - 0.1, each with a reward of -1."""
    agent = new_agent().resume(VERSION_1 / "agent.npz")
    assert agent.steps == 40
    np.testing.assert_allclose(agent.model.learner.inner.theta.T, [[0.9, 0.3, -0.1], [0, 0, -1]], atol=1e-4)
    assert agent.act(np.float32([0.95])) == 1


def test_a_policy_with_history_and_a_linear_law():
    """Its log: 2,500 steps of the neutraliser in experiments/plants, with pH above 9.5 to be avoided."""
    policy = npalp.load(VERSION_1.with_name("version-2") / "policy.npz")
    assert (policy.report.setpoints, policy.report.chosen.parts) == (("Set",), "linear law and cones")
    assert policy.settings["max_move"] == {"0": 30}
    assert policy.outside([[7, 7], [20, 7]]).tolist() == [False, True]
    plant, control = PLANTS["neutraliser"], policy.controller()
    seen, actions, _ = plant.run(control, np.random.default_rng(0), 8, 400)
    assert abs(seen[..., 0] - seen[..., 1]).mean() < 0.2
    assert abs(np.diff(actions, axis=1)).max() <= 30
    again = npalp.read({"PH": [7, 8], "SET": [9, 9], "BASE": [50, 50]}, like=policy)
    assert again.reward.tolist() == [-1]
