"""What a solve returns."""

import jax
import jax.numpy as jnp

from npalp_jax._util.arrays import Array
from npalp_jax._util.pytrees import pytree
from npalp_jax.lp.program import Program, largest
from npalp_jax.lp.status import Status, Work, final_status, require_converged, unless_failed
from npalp_jax.policy import Policy


@pytree
class Solution(Work):
    """The answer to one program, or to a batch under vmap.

    q: [n], each row's backed-up value. dual: [n], its discounted use. policy: acts on those values.
    status: a `Status` code. residual: the largest Bellman residual.
    error_bound: no value is further than this from the LP's exact solution.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.solve(data, 2.0, 0.5).check()
    >>> solution.q.tolist(), bool(solution.converged)
    ([1.0, 2.0], True)
    """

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
    offset: Array,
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
