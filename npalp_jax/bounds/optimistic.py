"""The optimistic twin that the paper's section 7 proposes, in the manner of C-PACE:

    U(x) = max_a min(v_max, min over samples j of action a of [r_j + discount U(s'_j) + L d(x, s_j)])

It is no LP. Iterating down from v_max keeps every iterate above the fixed point.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced
from npalp_jax._util.checks import require_finite
from npalp_jax._util.pytrees import pytree, static
from npalp_jax._util.xla import varying_like
from npalp_jax.bounds.estimates import rows_by_action
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.lp.problem import Problem, assemble, make_problem
from npalp_jax.lp.program import largest
from npalp_jax.lp.solvers import MAX_PRICINGS
from npalp_jax.lp.status import final_status, unless_failed
from npalp_jax.metric import Metric
from npalp_jax.policy.greedy import action_at


@pytree
class UpperBound:
    """At least V*, if L bounds the slope of every Q*(., a), expectations are exact and v_max is true.

    `upper_bound` makes one. For states with any batch axes, `value` gives [...], `action_values` [..., A],
    and `explore` the action to try.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> bound = npalp.bounds.upper_bound(data, 2.0, 0.5, v_max=2.0)
    >>> bound.action_values(0.0).tolist(), int(bound.explore(0.0))
    ([1.0, 2.0], 1)
    """

    metric: Metric
    cones: Cones  # [n], upside down, so that the highest is the tightest
    rows: jax.Array  # [A, n]: each action's samples
    actions: Array  # [A, ...]
    offset: jax.Array
    v_max: Array
    status: jax.Array
    state_shape: tuple[int, ...] = static()

    def action_values(self, states: ArrayInput) -> jax.Array:
        """Return the bound on Q*(x, a), with a last axis that follows `actions`."""
        return jnp.minimum(self._uncapped(states), self.v_max)

    def value(self, states: ArrayInput) -> jax.Array:
        """Return the bound on V*(x)."""
        return self.action_values(states).max(axis=-1)

    def explore(self, states: ArrayInput) -> Array:
        """Suggest the action that could be best. Among those at v_max, it is the least constrained."""
        bounds = self._uncapped(states)
        return action_at(
            self.actions, jnp.where(jnp.isnan(bounds).any(axis=-1), len(self.rows), bounds.argmax(axis=-1))
        )

    def _uncapped(self, states: ArrayInput) -> jax.Array:
        queries, batch = self.metric.as_rows(states, self.state_shape)
        bounds = _bounds_at(self.metric, self.cones, self.rows, self.offset, queries)
        return bounds.reshape(*batch, len(self.rows))


def upper_bound(
    data: Transitions,
    lipschitz: ArrayInput,
    discount: ArrayLike,
    *,
    v_max: ArrayLike,
    metric: Metric | None = None,
    actions: ArrayInput | None = None,
) -> UpperBound:
    """Solve the optimistic twin, for discrete actions, and return an `UpperBound` on the optimal value.

    Args:
        data, lipschitz, discount, metric: as for `solve`.
        v_max: the most that any state can be worth, which a log cannot tell.
        actions: all the possible ones [A, ...], by default those logged. One never sampled is worth v_max.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> float(npalp.bounds.upper_bound(data, 2.0, 0.5, v_max=2.0).value(1.0))
    2.0
    """
    problem = make_problem(checked(data), lipschitz, discount, metric, 1)
    actions, rows = rows_by_action(problem, actions)
    v_max = as_float(as_array(v_max, "v_max"))
    if v_max.ndim:
        raise InputError(f"v_max must be one number, not shape {v_max.shape}")
    if not is_traced(v_max):
        require_finite(v_max, "v_max")
    cones, offset, status = _value_iteration(problem, rows, v_max)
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
    return sample, jnp.where(rows.any(axis=1, keepdims=True), cones.penalty(points, sample), jnp.inf)


@jax.jit
def _bounds_at(
    metric: Metric, cones: Cones, rows: jax.Array, offset: jax.Array, queries: jax.Array
) -> jax.Array:
    sample, rise = _tightest(cones, rows, metric.embed_centered(queries))
    return (offset + rise - cones.height[sample]).T


class _Iteration(NamedTuple):
    value: jax.Array
    falling: jax.Array
    steps: jax.Array


@jax.jit
def _value_iteration(
    problem: Problem, rows: jax.Array, v_max: jax.Array
) -> tuple[Cones, jax.Array, jax.Array]:
    problem, v_max = lax.stop_gradient((problem, v_max))
    program, status = assemble(problem)
    offset = problem.base_reward * program.horizon
    ceiling, eps = v_max - offset, jnp.finfo(offset.dtype).eps

    def backup(value: jax.Array) -> jax.Array:
        return jnp.where(program.valid, program.backup(value), 0)

    def fell(before: jax.Array, after: jax.Array) -> jax.Array:
        return (before - after).max() > 4 * eps * largest(after, program.live)

    def price_and_sweep(outer: _Iteration) -> _Iteration:
        # The minimum over one sample an action is no lower than that over all, so cheap sweeps stay safe.
        sample, rise = _tightest(program.cones.with_height(-backup(outer.value)), rows, program.point)

        def sweep(now: _Iteration) -> _Iteration:
            lower = jnp.minimum(now.value, (backup(now.value)[sample] + rise).max(axis=0))
            return _Iteration(lower, fell(now.value, lower), now.steps + 1)

        swept = lax.while_loop(
            lambda now: now.falling, sweep, outer._replace(steps=jnp.zeros_like(outer.steps))
        )
        return _Iteration(swept.value, swept.steps > 1, outer.steps + 1)

    start = _Iteration(jnp.where(program.live, ceiling, 0), jnp.bool_(True), jnp.int32(0))
    value, falling, _ = lax.while_loop(
        lambda now: now.falling & (now.steps < MAX_PRICINGS),
        price_and_sweep,
        varying_like(start, (program, rows, v_max)),
    )
    height = backup(value)
    status = final_status(status, ~falling, jnp.isfinite(height).all() & jnp.isfinite(ceiling))
    return program.cones.with_height(-height), unless_failed(status, offset), status
