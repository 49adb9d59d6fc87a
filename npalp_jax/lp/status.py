"""How a solve ended, and what it cost."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, is_traced
from npalp_jax._util.pytrees import pytree
from npalp_jax.errors import ConvergenceError, InputError


class Status(enum.IntEnum):
    """How a solve ended. After any status but the first two, every value is NaN.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> npalp.Status(int(jax.jit(npalp.solve)(data, -1.0, 0.5).status)).name
    'INVALID_LIPSCHITZ'
    """

    CONVERGED = 0
    ITERATION_LIMIT = 1
    INVALID_DATA = 2
    INVALID_LIPSCHITZ = 3
    INVALID_DISCOUNT = 4
    INVALID_METRIC = 5
    OVERFLOW = 6


_CAUSES = {
    Status.ITERATION_LIMIT: "the solver reached its cap; raise max_iterations or max_pricings",
    Status.INVALID_DATA: "the data has no valid row, or a valid row has a NaN, an infinity, a bad flag or "
    "bad probabilities; solve it outside jit and vmap to get the row",
    Status.INVALID_LIPSCHITZ: "lipschitz is negative or not finite, or has no entry for one of the actions",
    Status.INVALID_DISCOUNT: "discount is outside [0, 1)",
    Status.INVALID_METRIC: "the metric or the action scale gives NaN or infinity on a valid row",
    Status.OVERFLOW: "the values overflow the working precision; rescale the rewards, states or lipschitz",
}


@pytree
class Work:
    """What a solve cost. A pricing is one pass over all pairs of a point and a sample."""

    pdhg_iterations: jax.Array
    pdhg_pricings: jax.Array
    handover_residual: jax.Array  # PDHG's last residual over the largest value; NaN if PDHG did not run
    crossover_iterations: jax.Array
    crossover_pricings: jax.Array


def final_status(status: jax.Array, converged: jax.Array, finite: jax.Array) -> jax.Array:
    """Keep a failure of the arguments, or else say how the iteration ended."""
    ending = jnp.where(converged, Status.CONVERGED.value, Status.ITERATION_LIMIT.value)
    ending = jnp.where(finite, ending, Status.OVERFLOW.value)
    return jnp.where(status == Status.CONVERGED.value, ending, status).astype(jnp.int32)


def unless_failed(status: jax.Array, array: Array) -> jax.Array:
    return jnp.where(status > Status.ITERATION_LIMIT.value, jnp.nan, array)


def require_converged(status: jax.Array, error_bound: jax.Array) -> None:
    if is_traced(status):
        raise InputError("check() needs concrete values: call it outside jit and vmap, or read `converged`")
    codes = np.asarray(status)
    failed = np.flatnonzero(codes)
    if not failed.size:
        return
    first = Status(codes.flat[failed[0]])
    message = _CAUSES[first]
    if first is Status.ITERATION_LIMIT:
        message += f" (error bound {np.asarray(error_bound).flat[failed[0]]:.3g})"
    if codes.ndim:
        raise ConvergenceError(
            f"{failed.size} of {codes.size} solves failed; in number {failed[0]}, {message}"
        )
    raise ConvergenceError(f"the solve failed: {message}")
