"""The paper's full expectation, from a domain's model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from npalp_jax._util.arrays import as_float
from npalp_jax._util.checks import positive_count
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.domains.domain import Domain


def with_outcomes(domain: Domain, key: jax.Array, data: Transitions, outcomes: int) -> Transitions:
    """Step each row's state and action `outcomes` times, for equally likely successors and a mean reward.

    Returns:
        `Transitions` with next_state [n, outcomes, ...] and probability [n, outcomes].

    >>> noisy, key = npalp.domains.InvertedPendulum(force_noise=10.0), jax.random.key(0)
    >>> data = npalp.domains.collect(noisy, key, 2, capacity=4, steps=3).data
    >>> npalp.domains.with_outcomes(noisy, key, data, outcomes=5).next_state.shape
    (4, 5, 2)
    """
    return _with_outcomes(domain, key, checked(data), positive_count(outcomes, "outcomes"))


@functools.partial(jax.jit, static_argnames="outcomes")
def _with_outcomes(domain: Domain, key: jax.Array, data: Transitions, outcomes: int) -> Transitions:
    keys = jax.random.split(key, (len(data.state), outcomes))
    step = jax.vmap(jax.vmap(domain.step, (0, None, None)))
    next_state, reward, terminal = step(keys, as_float(data.state), data.action)
    return dataclasses.replace(
        data,
        reward=reward.mean(axis=1),
        next_state=next_state,
        terminal=terminal,
        probability=jnp.full_like(reward, 1 / outcomes),
    )
