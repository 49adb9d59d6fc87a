"""The optimistic twin that the paper's section 7 proposes, in the manner of C-PACE:

    U(x) = max_a min(v_max, min over samples j of action a of [r_j + discount U(s'_j) + L d(x, s_j)])

It is no LP. Iterating down from v_max keeps every iterate above the fixed point.
"""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax import envelope
from npalp_jax.arrays import (
    AnyArray,
    as_array,
    as_float,
    is_traced,
    pytree,
    require_finite,
    static,
    varying_like,
)
from npalp_jax.bounds.estimates import rows_by_action
from npalp_jax.data.transitions import Transitions
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.lp.problem import Problem, assemble, pose
from npalp_jax.lp.program import largest
from npalp_jax.lp.solution import final_status, unless_failed
from npalp_jax.lp.solvers import MAX_PRICINGS
from npalp_jax.metric import Metric
from npalp_jax.policy import action_at


@pytree
class UpperBound:
    """At least V*, if L bounds the slope of every Q*(., a), expectations are exact and v_max is true."""

    metric: Metric
    cones: Cones  # [n], upside down, so that the highest is the tightest
    rows: jax.Array  # [A, n]: each action's samples
    actions: AnyArray  # [A, ...]
    offset: jax.Array
    v_max: jax.Array
    status: jax.Array
    state_shape: tuple[int, ...] = static()

    def action_values(self, states: AnyArray) -> jax.Array:
        """Return the bound on Q*(x, a), with a last axis that follows `actions`."""
        return jnp.minimum(self._uncapped(states), self.v_max)

    def value(self, states: AnyArray) -> jax.Array:
        """Return the bound on V*(x)."""
        return self.action_values(states).max(axis=-1)

    def explore(self, states: AnyArray) -> AnyArray:
        """Suggest the action that could be best. Among those at v_max, it is the least constrained."""
        bounds = self._uncapped(states)
        return action_at(
            self.actions, jnp.where(jnp.isnan(bounds).any(axis=-1), len(self.rows), bounds.argmax(axis=-1))
        )

    def _uncapped(self, states: AnyArray) -> jax.Array:
        queries, batch = self.metric.as_rows(states, self.state_shape)
        bounds = _bounds_at(self.metric, self.cones, self.rows, self.offset, queries)
        return bounds.reshape(*batch, len(self.rows))


def upper_bound(
    data: Transitions,
    lipschitz: AnyArray,
    discount: AnyArray,
    *,
    v_max: AnyArray,
    metric: Metric | None = None,
    actions: AnyArray = None,
) -> UpperBound:
    """Solve the optimistic twin, for discrete actions.

    v_max: the most that any state can be worth, which a log cannot tell.
    actions: all the possible ones, by default those logged. One never sampled is worth v_max.
    """
    problem = pose(data, lipschitz, discount, metric, 1)
    actions, rows = rows_by_action(problem, actions)
    v_max = as_float(as_array(v_max, "v_max"))
    if v_max.ndim:
        raise InputError(f"v_max must be one number, not shape {v_max.shape}")
    if not is_traced(v_max):
        require_finite(v_max, "v_max")
    cones, offset, status = _descend(problem, rows, v_max)
    return UpperBound(
        metric=problem.metric,
        cones=cones,
        rows=jnp.asarray(rows),
        actions=actions,
        offset=offset,
        v_max=v_max,
        status=status,
        state_shape=problem.data.state.shape[1:],
    )


def _tightest(cones: Cones, rows: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return, for each action and point [A, m], the tightest sample and L d to it: inf if there is none."""
    sample = lax.map(
        lambda own: envelope.highest(cones.with_height(jnp.where(own, cones.height, -jnp.inf)), points), rows
    )
    return sample, jnp.where(rows.any(axis=1, keepdims=True), cones.drop(points, sample), jnp.inf)


@jax.jit
def _bounds_at(
    metric: Metric, cones: Cones, rows: jax.Array, offset: jax.Array, queries: jax.Array
) -> jax.Array:
    sample, rise = _tightest(cones, rows, metric.embed_centered(queries))
    return (offset + rise - cones.height[sample]).T


@jax.jit
def _descend(problem: Problem, rows: jax.Array, v_max: jax.Array) -> tuple[Cones, jax.Array, jax.Array]:
    problem, v_max = lax.stop_gradient((problem, v_max))
    program, status = assemble(problem)
    offset = problem.base_reward * program.horizon
    ceiling, eps = v_max - offset, jnp.finfo(offset.dtype).eps
    Carry = tuple[jax.Array, jax.Array, jax.Array]  # values, whether they still fall, count

    def backup(value: jax.Array) -> jax.Array:
        return jnp.where(program.valid, program.backup(value), 0)

    def fell(before: jax.Array, after: jax.Array) -> jax.Array:
        return (before - after).max() > 4 * eps * largest(after, program.live)

    def price_and_sweep(carry: Carry) -> Carry:
        # The minimum over one sample an action is no lower than that over all, so cheap sweeps stay safe.
        sample, rise = _tightest(program.cones.with_height(-backup(carry[0])), rows, program.point)

        def sweep(inner: Carry) -> Carry:
            lower = jnp.minimum(inner[0], (backup(inner[0])[sample] + rise).max(axis=0))
            return lower, fell(inner[0], lower), inner[2] + 1

        value, _, sweeps = lax.while_loop(
            lambda inner: inner[1], sweep, (*carry[:2], jnp.zeros_like(carry[2]))
        )
        return value, sweeps > 1, carry[2] + 1

    start = varying_like(
        (jnp.where(program.live, ceiling, 0), jnp.bool_(True), jnp.int32(0)), (program, rows, v_max)
    )
    value, falling, _ = lax.while_loop(
        lambda carry: carry[1] & (carry[2] < MAX_PRICINGS), price_and_sweep, start
    )
    height = backup(value)
    status = final_status(status, ~falling, jnp.isfinite(height).all() & jnp.isfinite(ceiling))
    return program.cones.with_height(-height), unless_failed(status, offset), status
