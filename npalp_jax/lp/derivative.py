"""The one derivative rule: freeze the optimal choice of samples, and differentiate its linear evaluation.

No solver iteration is unrolled, so a derivative costs one linear solve on the chosen chain.
"""

from collections.abc import Callable

import jax
from jax import lax

from npalp_jax.lp.chain import Chain, payoff
from npalp_jax.lp.program import Program


def differentiable_value(program: Program, choice: jax.Array, value: jax.Array) -> jax.Array:
    """Return the solver's `value` [m], with the derivatives of v = r - L d + P v in all of the program."""
    chain = Chain.of(program, choice)
    earned = payoff(program, choice, program.cones.penalty(program.point, choice))
    frozen = lax.stop_gradient(chain)

    def solve_tangent(linear: Callable[[jax.Array], jax.Array], term: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(
            linear, term, lambda _, b: frozen.value(b), lambda _, b: frozen.occupancy(b)
        )

    return lax.custom_root(lambda v: v - chain.pull(v) - earned, value, lambda _, v: v, solve_tangent)
