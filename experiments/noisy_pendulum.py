"""Neighbour averaging on the noisy three-action pendulum of Lagoudakis and Parr."""

import jax
import jax.numpy as jnp
import numpy as np

import npalp_jax as npalp

DOMAIN = npalp.domains.InvertedPendulum(force_noise=10.0, force_levels=3, effort_cost=0.0)
SAMPLES = 1500


def balanced_steps(neighbors: int, runs: int) -> np.ndarray:
    """Return each run's steps in balance, of at most 3,000."""

    def run(seed: jax.Array) -> jax.Array:
        train, test = jax.random.split(jax.random.key(seed))
        data = jax.tree.map(lambda column: column[:SAMPLES], npalp.domains.collect(DOMAIN, train, 250).data)
        averaging = npalp.Neighbors(count=neighbors, discrete=True)
        solution = npalp.solve(data, 10.0, 0.95, metric=DOMAIN.metric(data), neighbors=averaging)
        return npalp.domains.evaluate(DOMAIN, solution.policy, test).returns[0]

    return np.asarray(jax.jit(jax.vmap(run))(jnp.arange(runs)))


if __name__ == "__main__":
    for count in (1, 5, 15):
        print(
            f"{count:2} neighbours: {balanced_steps(count, runs=20).mean():.0f} of 3,000 steps over 20 runs"
        )
