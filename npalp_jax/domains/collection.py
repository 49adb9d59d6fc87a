"""Collect random episodes into a table of fixed size."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.arrays import trailing
from npalp_jax._util.batching import in_any_lane
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.data.transitions import Transitions
from npalp_jax.domains.domain import Domain


@pytree
class Collection:
    """data: the valid rows first, episode by episode. overflow: how many rows did not fit.

    >>> pendulum = npalp.domains.InvertedPendulum()
    >>> collection = npalp.domains.collect(pendulum, jax.random.key(0), 2, capacity=4, steps=3)
    >>> int(collection.data.valid.sum()), int(collection.overflow)
    (4, 2)
    """

    data: Transitions
    overflow: jax.Array


def collect(
    domain: Domain, key: jax.Array, episodes: int, *, capacity: int | None = None, steps: int | None = None
) -> Collection:
    """Run the uniformly random policy for `episodes` episodes of at most `steps` steps.

    The default `capacity` is five deviations above the usual number of rows.
    On overflow it is the latest steps that are left out, so every episode that is kept starts whole.

    Returns:
        A `Collection`, whose `data` has `capacity` rows.

    >>> pendulum = npalp.domains.InvertedPendulum()
    >>> data = npalp.domains.collect(pendulum, jax.random.key(0), 2, capacity=4, steps=3).data
    >>> data.state.shape, data.episode.tolist()
    ((4, 2), [0, 0, 1, 1])
    """
    episodes = positive_count(episodes, "episodes")
    steps = positive_count(domain.training_steps if steps is None else steps, "steps")
    if capacity is None:
        mean, deviation = domain.random_episode_length
        capacity = min(episodes * steps, math.ceil(episodes * mean + 5 * deviation * math.sqrt(episodes)))
    return _collect(domain, key, episodes, positive_count(capacity, "capacity"), steps)


@pytree
class _Progress:
    time: jax.Array
    state: Any  # [episodes, ...]
    alive: jax.Array  # [episodes]
    rows: jax.Array  # produced so far, kept or not
    table: Transitions  # in order of time


@functools.partial(jax.jit, static_argnames=("episodes", "capacity", "steps"))
def _collect(domain: Domain, key: jax.Array, episodes: int, capacity: int, steps: int) -> Collection:
    # XLA would fold the constants in one way on one device and in another on several, and so round the data.
    domain = lax.optimization_barrier(domain)
    episode = jnp.arange(episodes, dtype=jnp.int32)
    # A key per episode and step, so that an episode does not depend on how many others there are.
    keys = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number)))(episode)

    @jax.jit
    def act(time: jax.Array, state: Any) -> tuple[Any, Transitions]:
        def one(key: jax.Array, state: Any, number: jax.Array) -> tuple[Any, Transitions]:
            action_key, step_key = jax.random.split(jax.random.fold_in(key, time))
            action = domain.random_action(action_key)
            next_state, reward, terminal = domain.step(step_key, state, action)
            return next_state, Transitions(
                state=domain.observe(state),
                action=action,
                reward=reward,
                next_state=domain.observe(next_state),
                terminal=terminal,
                valid=jnp.bool_(True),
                episode=number,
            )

        return jax.vmap(one)(keys[:, 1], state, episode)

    def advance(now: _Progress) -> _Progress:
        moved, new = act(now.time, now.state)
        filled = now.rows + jnp.cumsum(now.alive, dtype=jnp.int32)
        index = jnp.where(now.alive, filled - 1, capacity)
        alive = now.alive & ~new.terminal
        return _Progress(
            time=now.time + 1,
            state=jax.tree.map(lambda a, b: jnp.where(trailing(alive, a.ndim), a, b), moved, now.state),
            alive=alive,
            rows=filled[-1],
            table=jax.tree.map(lambda old, rows: old.at[index].set(rows, mode="drop"), now.table, new),
        )

    state, zero = jax.vmap(domain.start)(keys[:, 0]), jnp.int32(0)
    row = jax.eval_shape(act, zero, state)[1]
    table = jax.tree.map(lambda column: jnp.zeros((capacity, *column.shape[1:]), column.dtype), row)
    start = _Progress(time=zero, state=state, alive=jnp.ones(episodes, bool), rows=zero, table=table)
    end = lax.while_loop(
        lambda now: in_any_lane(now.alive.any()) & (now.time < steps),
        advance,
        varying_like(start, (domain, key)),
    )
    order = jnp.argsort(jnp.where(end.table.valid, end.table.episode, episodes), stable=True)
    data = jax.tree.map(lambda column: column[order], end.table)
    return Collection(
        data=dataclasses.replace(data, notes=domain.notes), overflow=jnp.maximum(end.rows - capacity, 0)
    )
