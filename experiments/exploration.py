"""Do the optimistic twin's suggestions close the bounds faster than random actions?

On [0, 1], action a of 5 moves the state half way to a / 4, and the reward is the state.
"""

import jax
import jax.numpy as jnp
import numpy as np

import npalp_jax as npalp

ACTIONS, DISCOUNT, BATCH = np.arange(5), 0.8, 10
LIPSCHITZ = 2.0  # theorem 5.9 gives 1 / (1 - 0.8 / 2)


def gaps(runs: int, rounds: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean gap between the bounds [runs, rounds], with suggested and with random actions."""
    probes, row = jnp.linspace(0, 1, 101), jnp.arange(rounds * BATCH)

    def run(seed: jax.Array, guided: jax.Array) -> jax.Array:
        state_key, action_key = jax.random.split(jax.random.key(seed))
        state = jax.random.uniform(state_key, row.shape)

        def sample_more(action: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            data = npalp.Transitions(
                state=state,
                action=action,
                reward=state,
                next_state=(state + action / 4) / 2,
                terminal=row < 0,
                valid=row < rows,
            )
            lower = npalp.solve(data, LIPSCHITZ, DISCOUNT, solver=npalp.PolicyIteration()).policy
            upper = npalp.bounds.upper_bound(
                data, LIPSCHITZ, DISCOUNT, v_max=1 / (1 - DISCOUNT), actions=ACTIONS
            )
            gap = (upper.value(probes) - lower.value(probes)).mean()
            return jnp.where(guided & ~data.valid, upper.explore(state), action), gap

        random_actions = jax.random.choice(action_key, ACTIONS, row.shape)
        return jax.lax.scan(sample_more, random_actions, BATCH * jnp.arange(1, rounds + 1))[1]

    both = jax.jit(jax.vmap(run))(jnp.tile(jnp.arange(runs), 2), jnp.arange(2 * runs) < runs)
    return np.asarray(both[:runs]), np.asarray(both[runs:])


if __name__ == "__main__":
    suggested, random = (gap.mean(axis=0) for gap in gaps(runs=20, rounds=20))
    print("| Samples | Gap, suggested actions | Gap, random actions |\n|---|---|---|")
    for place in (0, 4, 9, 19):
        print(f"| {BATCH * (place + 1)} | {suggested[place]:.3f} | {random[place]:.3f} |")
