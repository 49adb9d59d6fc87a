"""A linear value function, and the policy that looks one step ahead with it."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.domains.domain import Domain
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.metric import Metric
from npalp_jax.parametric.highs import Status
from npalp_jax.policy.lookahead import action_if_usable

Features = Callable[[jax.Array], jax.Array]  # from one state to its features
_CAUSES = {
    Status.UNBOUNDED: "the program is unbounded: the sampled constraints leave a direction in which the "
    "objective falls for ever; use ralp, fewer features or more samples",
    Status.INFEASIBLE: "the program is infeasible: no weights meet every constraint; add the constant",
    Status.INVALID_INPUT: "the data, features, relevance, discount or psi hold an unusable value; "
    "solve it outside jit and vmap to get which",
    Status.SOLVER_FAILED: "HiGHS gave up, as it may on nearly dependent features; use ralp, or a smaller psi",
}


@pytree
class LinearSolution:
    """V(s) = offset + features(s) . weights [f], from `alp` or `ralp`. `lookahead` makes a policy of it.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.parametric.alp(data, lambda state: state[None], 0.5).check()
    >>> solution.value([0.0, 1.0]).tolist()
    [1.0, 2.0]
    """

    weights: jax.Array  # [f]
    offset: jax.Array  # the constant feature's weight
    status: jax.Array
    features: Features
    discount: Array
    state_shape: tuple[int, ...] = static()

    @property
    def converged(self) -> jax.Array:
        return self.status == Status.CONVERGED.value

    def check(self) -> "LinearSolution":
        """Return the solution if every program in it was solved, and otherwise raise, naming the cause."""
        if is_traced(self.status):
            raise InputError("check() needs concrete values: inside jit and vmap, read `converged`")
        for code in np.ravel(self.status):
            if code:
                raise ConvergenceError(_CAUSES[Status(code)])
        return self

    def value(self, states: ArrayInput) -> jax.Array:
        """Return the value of one state, or of states with any leading batch axes."""
        self._require_usable()
        rows, batch = Metric().as_rows(states, self.state_shape)
        return _values(self, rows).reshape(batch)

    def lookahead(self, domain: Domain, actions: ArrayInput, outcomes: int = 1) -> jax.tree_util.Partial:
        """Return the function from one state to the best of `actions` [a, ...] by one step of the model.

        In a noisy domain, each action is judged by its mean over the same `outcomes` draws.
        Inside a trace, a failed solve gives NaN, or the dtype's extreme value for integers.
        """
        self._require_usable()
        actions = as_array(actions, "actions")
        if not actions.ndim or not actions.size:
            raise InputError(f"actions must list at least one action, not have shape {actions.shape}")
        keys = jax.random.split(jax.random.key(0), positive_count(outcomes, "outcomes"))
        return jax.tree_util.Partial(_best_action, self, domain, actions, keys)

    def _require_usable(self) -> None:
        if self.status.ndim:
            raise InputError("this is a batch of solutions: use jax.vmap, or pick one with jax.tree.map")
        if not is_traced(self.status):
            self.check()


def features_of(features: Features, states: Array) -> jax.Array:
    """Return [n, f] for states [n, ...]."""
    table = jax.vmap(lambda state: jnp.asarray(features(state)))(jnp.asarray(states))
    return as_float(table).reshape(len(states), math.prod(table.shape[1:]))


@jax.jit
def _values(solution: LinearSolution, states: jax.Array) -> jax.Array:
    # Not a matrix product: that would hold every feature at once, and round them on a GPU or TPU.
    return solution.offset + (features_of(solution.features, states) * solution.weights[None]).sum(axis=1)


@jax.jit
def _best_action(
    solution: LinearSolution, domain: Domain, actions: jax.Array, keys: jax.Array, state: jax.Array
) -> jax.Array:
    # `backed_up` averages in another order, which a stored sweep would take for another experiment.
    def sampled_backup(key: jax.Array) -> jax.Array:
        successor, reward, terminal = jax.vmap(domain.step, (None, None, 0))(key, state, actions)
        return reward + jnp.where(terminal, 0, solution.discount * _values(solution, successor))

    q = jax.vmap(sampled_backup)(keys).mean(axis=0)
    usable = solution.converged & ~jnp.isnan(q).any()
    return action_if_usable(actions, q.argmax(), usable)
