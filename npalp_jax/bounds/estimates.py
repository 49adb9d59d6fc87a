"""What a log can tell of the bounds' inputs. Each figure is a maximum over finitely many states: too low."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, ArrayInput, as_array, is_traced, namespace
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors, neighborhood
from npalp_jax.lp.problem import Problem, action_coordinates, assemble, make_problem
from npalp_jax.lp.program import largest
from npalp_jax.lp.status import unless_failed
from npalp_jax.metric import Metric, distance

MAX_ACTIONS = 256  # each costs a pass over all pairs


@pytree
class Estimates:
    """Estimates, not bounds: too low where the log is sparse, and far too high where it is noisy.

    One number each for the reward's constant L_r and the dynamics' L_p, from `estimate_constants`.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> found = npalp.bounds.estimate_constants(data, neighbors=npalp.Neighbors(count=2, discrete=False))
    >>> float(found.transition_lipschitz_estimate)  # both rows lead to one state
    0.0
    """

    reward_lipschitz_estimate: jax.Array  # of L_r, definition 5.7
    transition_lipschitz_estimate: jax.Array  # of L_p, definition 5.8


def d_max(
    data: Transitions,
    states: ArrayInput,
    *,
    metric: Metric | None = None,
    per_action: bool = True,
    actions: ArrayInput | None = None,
) -> jax.Array:
    """Return the largest distance from any of `states` to its nearest sample, of each action in turn.

    `states` should cover the region of interest finely. `actions` lists the discrete actions, by default
    those logged; one never sampled gives inf. `per_action=False` is the paper's form: any sample counts.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> states = np.linspace(0, 1, 5)  # [m, ...]
    >>> float(npalp.bounds.d_max(data, states)), float(npalp.bounds.d_max(data, states, per_action=False))
    (1.0, 0.5)
    """
    problem = make_problem(checked(data), 0.0, 0.0, metric, 1)
    queries, batch = problem.metric.as_rows(states, problem.data.state.shape[1:])
    if not np.prod(batch):
        raise InputError("states is empty")
    groups = rows_by_action(problem, actions)[1] if per_action else problem.data.valid[None]
    return _d_max(problem, groups, queries)


@jax.jit
def _d_max(problem: Problem, groups: jax.Array, queries: jax.Array) -> jax.Array:
    program, status = assemble(problem)
    apex, points, norm = program.cones.apex, problem.metric.embed_centered(queries), problem.metric.norm

    def farthest(rows: jax.Array) -> jax.Array:
        nearest = envelope.nearest(apex, rows, points, 1, norm)[0]
        return jnp.where(rows.any(), largest(distance(points, apex[nearest], norm)), jnp.inf)

    return unless_failed(status, jax.lax.map(farthest, groups).max())


def estimate_constants(
    data: Transitions, *, metric: Metric | None = None, neighbors: int | Neighbors = 8
) -> Estimates:
    """Estimate L_r and L_p as the steepest changes of reward and of mean successor between neighbours.

    Neighbours are as in `solve`. Pairs at zero distance are left out, and for L_p so are rows that can end.
    An estimate with no pair behind it is NaN.

    >>> state = np.linspace(0, 1, 5)
    >>> data = npalp.Transitions(
    ...     state=state, action=[0] * 5, reward=3 * state, next_state=state / 2, terminal=[False] * 5
    ... )
    >>> found = npalp.bounds.estimate_constants(data, neighbors=2)
    >>> float(found.reward_lipschitz_estimate), float(found.transition_lipschitz_estimate)
    (3.0, 0.5)
    """
    problem = make_problem(checked(data), 0.0, 0.5, metric, neighbors)
    if problem.neighbors.count < 2:
        raise InputError("an estimate needs at least 2 rows and 2 neighbors")
    return _estimate(problem)


@jax.jit
def _estimate(problem: Problem) -> Estimates:
    alone = dataclasses.replace(problem.neighbors, count=1)
    program, status = assemble(dataclasses.replace(problem, neighbors=alone))
    found, _, apart = neighborhood(program, action_coordinates(problem), problem.neighbors)
    probability = program.weight / program.discount
    successor = (probability[..., None] * program.point.reshape(*probability.shape, -1)).sum(axis=0)
    continues = ~(problem.data.terminal & (problem.data.probability > 0)).any(axis=1)

    def steepest(change: jax.Array, rows: jax.Array) -> jax.Array:
        pairs = rows[None] & rows[found] & (apart > 0)
        slope = jnp.where(pairs, change / apart, 0).max()
        return unless_failed(status, jnp.where(pairs.any(), slope, jnp.nan))

    reward = program.cones.height
    moved = distance(successor[found], successor[None], program.cones.norm)
    return Estimates(
        reward_lipschitz_estimate=steepest(abs(reward[found] - reward[None]), program.valid),
        transition_lipschitz_estimate=steepest(moved, program.valid & continues),
    )


def rows_by_action(problem: Problem, actions: ArrayInput | None) -> tuple[Array, Array]:
    """Return the discrete actions [A, ...], by default those logged, and each one's valid rows [A, n]."""
    logged, valid = problem.data.action, problem.data.valid
    if actions is None:
        if is_traced(logged, valid):
            raise InputError("inside a trace the number of actions must be fixed: pass actions=")
        actions = np.unique(logged[valid], axis=0)
    actions = as_array(actions, "actions")
    if actions.ndim == 0 or not 0 < len(actions) <= MAX_ACTIONS:
        raise InputError(
            f"this works per action, on 1 to {MAX_ACTIONS} discrete ones, but they have shape {actions.shape}"
        )
    if actions[0].size != logged[0].size:
        raise InputError(f"actions has shape {actions.shape}, but one logged action has {logged.shape[1:]}")
    actions = actions.reshape(len(actions), *logged.shape[1:])
    if jnp.issubdtype(logged.dtype, jnp.floating):
        actions = actions.astype(logged.dtype)
    equal = namespace(actions, logged).equal(actions[:, None], logged[None])
    rows = equal.reshape(len(actions), len(logged), -1).all(axis=2) & valid[None]
    if not is_traced(rows) and (unlisted := valid & ~rows.any(axis=0)).any():
        raise InputError(
            f"row {unlisted.argmax()} has action {logged[unlisted.argmax()]}, which is not in actions"
        )
    return actions, rows
