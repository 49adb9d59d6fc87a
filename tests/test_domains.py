import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import domains
from npalp_jax._util.trigonometry import sine_and_cosine
from npalp_jax.envelope import Cones
from npalp_jax.policy.compact import compacted
from tests.problems import assert_close

KEY = jax.random.key(0)
DOMAINS = {
    "car_on_hill": domains.CarOnHill(),
    "inverted_pendulum": domains.InvertedPendulum(),
    "bicycle": domains.Bicycle(),
}
each_domain = pytest.mark.parametrize("domain", DOMAINS.values(), ids=DOMAINS)


def step_all(domain, states, actions):
    return jax.jit(jax.vmap(domain.step, (None, 0, 0)))(KEY, states, actions)


@pytest.mark.parametrize("name", DOMAINS)
def test_dynamics_match_outside_implementations(outside_data, precision, name):
    table = np.loadtxt(outside_data / "dynamics" / f"{name}.csv", delimiter=",", skiprows=1)
    domain = DOMAINS[name]
    width = len(domain.notes.state_names)
    inputs = width + len(domain.notes.action_names)
    next_state, reward, terminal = step_all(domain, table[:, :width], table[:, width:inputs])
    tolerance = 1e-5 if precision is np.float32 else 2e-6 if name == "inverted_pendulum" else 1e-12
    np.testing.assert_allclose(next_state, table[:, inputs : inputs + width], rtol=0, atol=tolerance)
    np.testing.assert_array_equal(terminal, table[:, -1] == 1)
    if name == "car_on_hill":
        np.testing.assert_array_equal(reward, table[:, -2])


@pytest.mark.parametrize(
    ("name", "state", "action", "reward", "terminal"),
    [
        ("car_on_hill", [0.99, 2.0], 4.0, 1, True),
        ("car_on_hill", [-0.99, -2.0], -4.0, -1, True),
        ("car_on_hill", [-0.5, 0.0], 4.0, 0, False),
        ("inverted_pendulum", [0.0, 0.0], 25.0, 0.75, False),
        ("inverted_pendulum", [1.5, 3.0], 0.0, 0, True),
        ("bicycle", [0, 0, np.pi / 30, 0], [0.0, 0.0], 0.5, False),
        ("bicycle", [0, 0, np.pi / 15, 1], [0.0, 0.0], 0, True),
    ],
)
def test_rewards_by_hand(name, state, action, reward, terminal):
    _, found, ended = DOMAINS[name].step(KEY, state, action)
    assert (float(found), bool(ended)) == (pytest.approx(reward, abs=1e-6), terminal)


@each_domain
def test_steps_differentiate_and_vmap_in_their_constants(float64, domain):
    state, action = domain.start(KEY), domain.random_action(KEY)

    def moved(gravity):
        return dataclasses.replace(domain, gravity=gravity).step(KEY, state, action)[0].sum()

    low, high = jax.jit(jax.vmap(moved))(jnp.array([9.8 - 1e-4, 9.8 + 1e-4]))
    assert high != low
    np.testing.assert_allclose(jax.jit(jax.grad(moved))(9.8), (high - low) / 2e-4, rtol=1e-6)


def test_noise_follows_the_key():
    for domain in (domains.InvertedPendulum(force_noise=10.0), domains.Bicycle(displacement_noise=0.02)):
        arguments = domain.start(KEY), domain.random_action(KEY)
        keys = jax.vmap(jax.random.key)(jnp.array([1, 1, 2]))
        first, again, other = jax.jit(jax.vmap(domain.step, (0, None, None)))(keys, *arguments)[0]
        assert (first == again).all()
        assert (first != other).any()


@each_domain
def test_collection_packs_whole_true_episodes(domain):
    collection = domains.collect(domain, KEY, 100)
    rows = int(collection.data.valid.sum())
    assert collection.overflow == 0
    assert rows > len(collection.data.valid) / 2
    data = jax.tree.map(lambda column: np.asarray(column)[:rows], collection.data)
    assert data.valid.all()
    continues = np.diff(data.episode) == 0
    np.testing.assert_array_equal(np.unique(data.episode), np.arange(100))
    np.testing.assert_array_equal(data.state[1:][continues], data.next_state[:-1][continues])
    assert not data.terminal[:-1][continues].any()
    last = np.append(~continues, True)
    assert (data.terminal[last] | (np.bincount(data.episode) == domain.training_steps)).all()
    expected = step_all(domain, data.state, data.action)
    chex.assert_trees_all_close((data.next_state, data.reward, data.terminal), expected, atol=1e-5)


def test_overflow_is_counted():
    collection = domains.collect(domains.Bicycle(), KEY, 10, capacity=150)
    assert collection.overflow == 10 * 20 - 150
    assert collection.data.valid.all()


def test_a_seed_gives_the_same_data_alone_and_in_a_batch():
    def collect(seed):
        return domains.collect(domains.InvertedPendulum(), jax.random.key(seed), 100).data

    batch = jax.vmap(collect)(jnp.arange(8))
    chex.assert_trees_all_close(jax.tree.map(lambda column: column[3], batch), collect(3), atol=1e-4)


def test_evaluation_matches_a_loop():
    domain = domains.CarOnHill()

    def swing(state):
        return jnp.where((state[1] < 0) & (state[0] > -0.7), -4.0, 4.0) * jnp.where(state[1] == 0, -1, 1)

    state, rewards, terminal, step = jnp.array([-0.5, 0.0]), [], False, jax.jit(domain.step)
    while not terminal and len(rewards) < 200:
        state, reward, terminal = step(KEY, state, swing(state))
        rewards.append(float(reward))
    evaluation = domains.evaluate(domain, swing, KEY)
    assert terminal
    assert (evaluation.lengths[0], evaluation.returns[0], evaluation.capped[0]) == (
        len(rewards),
        sum(rewards),
        False,
    )
    assert_close(evaluation.discounted_returns, [rewards[-1] * 0.98 ** (len(rewards) - 1)], 1e-5)


def test_the_papers_pendulum_balances_and_a_failed_solve_earns_nan():
    domain = domains.InvertedPendulum()

    def run(seed, lipschitz):
        key = jax.random.key(seed)
        data = domains.collect(domain, key, 100).data
        policy = npalp.solve(data, lipschitz, domain.discount, metric=domain.metric(data)).policy
        return domains.evaluate(domain, policy, key).returns[0]

    returns = jax.jit(jax.vmap(run))(jnp.arange(6), jnp.array([10.0] * 5 + [-1.0]))
    assert returns[:5].mean() > 2850
    assert np.isnan(returns[5])


def test_a_traced_policy_acts_from_its_basic_samples_alone():
    """At the second L every sample is basic, which is more than their room."""
    random = np.random.default_rng(0)
    state, height = (
        random.normal(size=(300, 2)).astype(np.float32),
        random.normal(size=300).astype(np.float32),
    )

    @jax.jit
    def act_both_ways(slope):
        policy = npalp.Policy(
            metric=npalp.Metric(),
            cones=Cones(apex=state, height=height, slope=jnp.full(300, slope)),
            row=jnp.arange(300),
            action=jnp.arange(300),
            offset=slope,
            lipschitz=slope,
            discount=0.9,
            centered_state=state,
            valid=np.ones(300, bool),
        )
        actor, queries = compacted(policy, 300), state[:7] + 0.01
        return actor.step(actor.start(queries), queries)[0], policy.act(queries), policy.basic().sum()

    few, many = act_both_ways(1.0), act_both_ways(1e4)
    assert few[2] < 64 < many[2]
    np.testing.assert_array_equal([few[0], many[0]], [few[1], many[1]])


def test_evaluation_stops_with_the_last_episode_and_differentiates(float64):
    def earned(gravity, steps):
        domain = domains.Bicycle(gravity=gravity)
        return domains.evaluate(domain, coast, KEY, 2, steps=steps).returns.sum()

    def coast(state):
        return jnp.array([0.0, 0.02])

    # With no early stop, this many steps would take minutes.
    low, high = jax.vmap(lambda gravity: earned(gravity, 10**8))(jnp.array([9.8 - 1e-6, 9.8 + 1e-6]))
    np.testing.assert_allclose(jax.grad(earned)(9.8, 500), (high - low) / 2e-6, rtol=1e-5)


def test_the_series_for_sine_and_cosine():
    angle = np.linspace(-630, 630, 100_001, dtype=np.float32)
    exact = angle.astype(np.float64)
    np.testing.assert_allclose(sine_and_cosine(angle), [np.sin(exact), np.cos(exact)], rtol=0, atol=3e-7)
