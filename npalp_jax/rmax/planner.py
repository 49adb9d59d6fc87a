"""NP-ALP as KWIK-RMAX's planner."""

import dataclasses
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.arrays import Array, ArrayInput
from npalp_jax._util.checks import AT_LEAST_ZERO, checked_number
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.lp.solve import solve
from npalp_jax.lp.solvers import PolicyIteration, Solver, checked_solver
from npalp_jax.metric import Metric
from npalp_jax.policy.greedy import highest_cone
from npalp_jax.policy.lookahead import backed_up
from npalp_jax.rmax.model import Model

MAX_ROUNDS = 1000
LEAST_GAIN = 32  # in roundings of the largest value; switching actions for less could cycle


class Planner(Protocol):
    """What the agent asks of a planner, a pytree whose shapes do not change after its first plan.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> agent.planner.value(np.zeros((1, 2), np.float32)).shape
    (1,)
    """

    def plan(self, model: Model) -> Self:
        """Return the planner with this model solved."""

    def value(self, states: jax.Array) -> jax.Array:
        """Return the values of states [rows, d] under the last plan, or NaN if that failed."""


class _Round(NamedTuple):
    choice: jax.Array  # [S]: each state's action
    height: jax.Array  # [S]: NaN until no action gains
    improving: jax.Array
    rounds: jax.Array


@pytree
class LipschitzPlanner:
    """Solves the NP-ALP program over every pair of the model's states and actions.

    At a state only the best action's cone matters. So each round solves the program of one action per state,
    then prices all actions, until none gains. The first choice of actions comes from the last plan.
    """

    settings: tuple[Array, Metric, Solver]
    apex: jax.Array | None = None  # [S, e]: the embedded states
    height: jax.Array | None = None  # [S]: each state's best backed-up value

    def blank(self, model: Model) -> "LipschitzPlanner":
        """Return a plan of zero values. It has the shapes of every later one, so all share a compilation."""
        _, metric, _ = self.settings
        apex = metric.embed(model.settings.states)
        return dataclasses.replace(self, apex=apex, height=jnp.zeros(len(apex)))

    def plan(self, model: Model) -> "LipschitzPlanner":
        (lipschitz, metric, solver), task = self.settings, model.settings
        states, apex = len(task.states), metric.embed(task.states)
        pairs, first_pair = model.transitions(*task.pairs()), len(task.actions) * jnp.arange(states)

        def priced(height: jax.Array) -> jax.Array:
            planner = dataclasses.replace(self, apex=apex, height=height)
            return backed_up(pairs, planner.value, task.discount).reshape(states, -1)

        def improve(now: _Round) -> _Round:
            choice = now.choice
            data = jax.tree.map(lambda column: column[first_pair + choice], pairs)
            solution = solve(data, lipschitz, task.discount, metric=metric, solver=solver)
            q = priced(solution.q)
            noise = LEAST_GAIN * jnp.finfo(q.dtype).eps * abs(solution.q).max() + 2 * solution.residual
            switch = q.max(axis=1) > q[jnp.arange(states), choice] + noise
            good = solution.converged & jnp.isfinite(q).all()
            height = jnp.where(good & ~switch.any(), solution.q, jnp.nan)
            return _Round(
                jnp.where(switch, q.argmax(axis=1), choice), height, good & switch.any(), now.rounds + 1
            )

        last = (self.blank(model) if self.height is None else self).height
        assert last is not None
        last = jnp.nan_to_num(last)
        first = _Round(priced(last).argmax(axis=1), last, jnp.bool_(True), jnp.int32(0))
        start = varying_like(first, (self, model))
        height = lax.while_loop(lambda now: now.improving & (now.rounds < MAX_ROUNDS), improve, start).height
        return dataclasses.replace(self, apex=apex, height=height)

    def value(self, states: jax.Array) -> jax.Array:
        lipschitz, metric, _ = self.settings
        if self.apex is None or self.height is None:
            raise InputError("the planner has no values until it has planned")
        slope = jnp.broadcast_to(lipschitz, self.height.shape)
        cones = Cones(apex=self.apex, height=self.height, slope=slope, norm=metric.norm)
        return highest_cone(cones, metric.embed(states)).height


def lipschitz_planner(
    lipschitz: ArrayInput, *, metric: Metric | None = None, solver: Solver | None = None
) -> LipschitzPlanner:
    """Make the NP-ALP planner. The metric is Euclidean by default, and the solver `PolicyIteration()`.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> planner = npalp.kwik.lipschitz_planner(10.0).plan(agent.model)
    >>> round(float(planner.value(np.ones((1, 2), np.float32))[0]))  # unknown, so worth 1 / (1 - 0.95)
    20
    """
    if not isinstance(metric, Metric | None):
        raise InputError(f"metric must be an npalp.Metric, not {type(metric).__name__}")
    lipschitz = checked_number(lipschitz, "lipschitz", AT_LEAST_ZERO)
    return LipschitzPlanner(
        settings=(lipschitz, metric or Metric(), checked_solver(solver or PolicyIteration()))
    )
