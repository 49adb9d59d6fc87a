"""The bounds of the paper's section 5. Each holds only if the constants given to it are true ones.

Arguments broadcast. One that is negative or NaN raises, or inside a trace gives NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import as_array, as_float, is_traced
from npalp_jax.errors import InputError


def constraint_violation(*, d_max: ArrayLike, lipschitz: ArrayLike, true_lipschitz: ArrayLike) -> jax.Array:
    """Definition 5.3: the most that a Bellman constraint missing from the LP can be violated.

    For a log, take `d_max` per action, and as `true_lipschitz` the largest constant of any Q*(., a).

    >>> float(npalp.bounds.constraint_violation(d_max=0.25, lipschitz=2.0, true_lipschitz=2.0))
    1.0
    """
    d_max, lipschitz, true_lipschitz = _checked(
        d_max=d_max, lipschitz=lipschitz, true_lipschitz=true_lipschitz
    )
    return d_max * (true_lipschitz + lipschitz)


def approximation_error(
    *, reward_range: ArrayLike, discount: ArrayLike, lipschitz: ArrayLike, true_lipschitz: ArrayLike
) -> jax.Array:
    """Theorem 5.5: the error that comes of an L below the true constant. As printed it would go negative.

    `reward_range` is the largest reward less the least. Count 0 as a reward if episodes can end.

    >>> settings = {"reward_range": 1.0, "discount": 0.5, "true_lipschitz": 2.0}
    >>> [float(npalp.bounds.approximation_error(lipschitz=value, **settings)) for value in (1.0, 3.0)]
    [2.0, 0.0]
    """
    reward_range, discount, lipschitz, true_lipschitz = _checked(
        reward_range=reward_range, discount=discount, lipschitz=lipschitz, true_lipschitz=true_lipschitz
    )
    shortfall = jnp.maximum(1 - lipschitz / jnp.where(true_lipschitz == 0, 1, true_lipschitz), 0)
    return reward_range / (1 - discount) ** 2 * jnp.where(true_lipschitz == 0, 0, shortfall)


def value_error(
    *,
    d_max: ArrayLike,
    reward_range: ArrayLike,
    discount: ArrayLike,
    lipschitz: ArrayLike,
    true_lipschitz: ArrayLike,
    sampling_error: ArrayLike = 0.0,
) -> jax.Array:
    """Theorem 5.4, in the sup norm: a bound on |V - V*| over the states that `d_max` covers.

    `sampling_error` bounds how far a row's backup is from its expectation: 0 for exact expectations.

    The other arguments are as for `constraint_violation` and `approximation_error`.

    >>> settings = {"reward_range": 1.0, "discount": 0.5, "lipschitz": 2.0, "true_lipschitz": 2.0}
    >>> float(npalp.bounds.value_error(d_max=0.25, **settings))
    4.0
    """
    constants = {"lipschitz": lipschitz, "true_lipschitz": true_lipschitz}
    approximation, violation, sampling, discount = jnp.broadcast_arrays(
        approximation_error(reward_range=reward_range, discount=discount, **constants),
        constraint_violation(d_max=d_max, **constants),
        *_checked(sampling_error=sampling_error, discount=discount),
    )
    return approximation + (2 * violation + 3 * sampling) / (1 - discount)


def value_lipschitz(
    *, reward_lipschitz: ArrayLike, transition_lipschitz: ArrayLike, discount: ArrayLike
) -> jax.Array:
    """Theorem 5.9: a constant for V* and every Q*(., a). It is inf unless discount times L_p is below 1.

    `reward_lipschitz` is L_r, the reward's constant in the state, and `transition_lipschitz` L_p, the
    successor's.

    >>> float(npalp.bounds.value_lipschitz(reward_lipschitz=3.0, transition_lipschitz=0.5, discount=0.5))
    4.0
    """
    reward, transition, discount = _checked(
        reward_lipschitz=reward_lipschitz, transition_lipschitz=transition_lipschitz, discount=discount
    )
    expands = discount * transition >= 1
    return jnp.where(expands, jnp.inf, reward / jnp.where(expands, 1, 1 - discount * transition))


def _checked(**arguments: ArrayLike) -> list[jax.Array]:
    arrays = []
    for name, argument in arguments.items():
        array = as_float(as_array(argument, name))
        values = array if is_traced(array) else np.asarray(array)
        usable = (values >= 0) & (values < 1 if name == "discount" else True)
        if not is_traced(array) and not usable.all():
            raise InputError(
                f"{name} must be {'in [0, 1)' if name == 'discount' else 'at least 0'}, not {array}"
            )
        arrays.append(jnp.where(usable, array, jnp.nan))
    return jnp.broadcast_arrays(*arrays)
