"""Acting by one step of a model and a value function, as KWIK-RMAX and the parametric programs do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from npalp_jax._util.arrays import Array
from npalp_jax.data.transitions import Transitions


def backed_up(data: Transitions, value: Callable[[jax.Array], jax.Array], discount: Array) -> jax.Array:
    """Return each row's reward plus its discounted expected `value`, a function of states [rows, ...]."""
    reached = value(jax.lax.collapse(data.next_state, 0, 2)).reshape(data.terminal.shape)
    # The NaN of a failed solve must show in terminal rows too.
    reached = jnp.where(data.terminal & ~jnp.isnan(reached), 0, reached)
    return data.reward + discount * (data.probability * reached).sum(axis=1)


def action_if_usable(actions: jax.Array, best: jax.Array, usable: jax.Array) -> jax.Array:
    """Return `actions[best]`, or else NaN, or the dtype's extreme value for integers."""
    return jnp.take(actions, jnp.where(usable, best, len(actions)), axis=0, mode="fill")
