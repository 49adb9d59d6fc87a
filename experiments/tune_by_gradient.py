"""Tune L and a metric with Optax, by the gradient of the Bellman error on held-out states.

The task is to steer the first state column to 0. The other two are noise, which the metric should drop.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import npalp_jax as npalp

DISCOUNT, MOVES = 0.9, np.array([-0.1, 0.1])


def transitions(random: np.random.Generator, state: np.ndarray, action: np.ndarray) -> npalp.Transitions:
    next_state = random.uniform(-1, 1, state.shape)
    next_state[:, 0] = np.clip(state[:, 0] + MOVES[action], -1, 1)
    never = np.zeros(len(state), bool)
    return npalp.Transitions(
        state=state, action=action, reward=-abs(state[:, 0]), next_state=next_state, terminal=never
    )


def tune(steps: int) -> list[dict[str, np.ndarray]]:
    """Return the settings, the held-out loss and the share of right actions, before and after."""
    random = np.random.default_rng(0)
    train = transitions(random, random.uniform(-1, 1, (400, 3)), random.integers(2, size=400))
    # Both actions are tried at each held-out state, so that its best backup is known.
    states = random.uniform(-1, 1, (200, 3))
    held_out = transitions(random, np.tile(states, (2, 1)), np.repeat([0, 1], len(states)))

    def loss(params: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        # The weights sum to 1, so that L alone sets the scale.
        lipschitz, weights = jnp.exp(params["log_lipschitz"]), jax.nn.softmax(params["logits"])
        policy = npalp.solve(train, lipschitz, DISCOUNT, metric=npalp.Metric.scaled(weights)).policy
        backup = (held_out.reward + DISCOUNT * policy.value(held_out.next_state)).reshape(2, -1).max(axis=0)
        error = jnp.mean((policy.value(states) - backup) ** 2)
        right = jnp.mean(policy.act(states) == (states[:, 0] < 0).astype(int))
        return error, {"lipschitz": lipschitz, "weights": weights, "loss": error, "right_actions": right}

    optimizer = optax.adam(0.1)

    @jax.jit
    def step(params: optax.Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState, dict]:
        gradient, report = jax.grad(loss, has_aux=True)(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, report

    params = {"log_lipschitz": jnp.zeros(()), "logits": jnp.zeros(3)}
    state, reports = optimizer.init(params), []
    for _ in range(steps):
        params, state, report = step(params, state)
        reports.append(report)
    return jax.device_get([reports[0], reports[-1]])


if __name__ == "__main__":
    for when, report in zip(("before", "after"), tune(steps=100), strict=True):
        print(when, {name: np.round(value.astype(float), 4).tolist() for name, value in report.items()})
