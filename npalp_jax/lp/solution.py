"""What a solve returns."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax.arrays import is_traced, pytree
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.lp.optimize import Work
from npalp_jax.lp.program import Program, largest
from npalp_jax.policy import Policy


class Status(enum.IntEnum):
    """How a solve ended. After any status but the first two, every value is NaN."""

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
class Solution(Work):
    """The answer to one program, or to a batch under vmap."""

    q: jax.Array  # [n]: each row's backed-up value, in input order; -inf on padding
    dual: jax.Array  # [n]: each row's dual weight, its discounted use from one start at every successor
    policy: Policy
    status: jax.Array
    residual: jax.Array  # the Bellman residual over all pairs, in the sup norm
    error_bound: jax.Array  # no value is further than this from the LP's exact solution

    @property
    def converged(self) -> jax.Array:
        return self.status == Status.CONVERGED.value

    def check(self) -> "Solution":
        """Return the solution if every problem in it converged, and otherwise raise, naming the cause."""
        require_converged(self.status, self.error_bound)
        return self


def certify(
    program: Program,
    status: jax.Array,
    value: jax.Array,
    offset: jax.Array,
    residual: jax.Array,
    converged: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Return the final status, and the error bound of the values [m].

    The LP's solution is the fixed point of a contraction, so that is (residual + rounding) / (1 - discount).
    """
    program, offset = jax.lax.stop_gradient((program, offset))
    cones, valid = program.cones, program.valid
    values = jnp.maximum(largest(program.backup(value), valid), largest(value, program.live))
    reach = sum(
        largest(jnp.linalg.norm(points, cones.norm, axis=1), used)
        for points, used in ((cones.apex, valid), (program.point, program.live))
    )
    roundings = 3 + len(program.weight) ** 0.5  # a backup sums over its successors
    steepest = largest(cones.slope, valid)
    rounding = roundings * values + abs(offset) + steepest * reach
    precision = jnp.finfo(value.dtype)
    unseen = (float(precision.tiny) * program.point.shape[1]) ** 0.5  # a shorter distance squares to 0
    error_bound = (residual + precision.eps * rounding + steepest * unseen) * program.horizon
    status = final_status(status, converged, jnp.isfinite(error_bound))
    return status, unless_failed(status, error_bound)


def final_status(status: jax.Array, converged: jax.Array, finite: jax.Array) -> jax.Array:
    """Keep a failure of the arguments, or else say how the iteration ended."""
    ending = jnp.where(converged, Status.CONVERGED.value, Status.ITERATION_LIMIT.value)
    ending = jnp.where(finite, ending, Status.OVERFLOW.value)
    return jnp.where(status == Status.CONVERGED.value, ending, status).astype(jnp.int32)


def unless_failed(status: jax.Array, array: jax.Array) -> jax.Array:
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
