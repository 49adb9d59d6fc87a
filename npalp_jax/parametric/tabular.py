"""The exact LP of a finite MDP (the paper's section 2)."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from npalp_jax._util.arrays import ArrayInput, as_array, is_traced
from npalp_jax._util.checks import require_finite
from npalp_jax.data.transitions import PROBABILITY_TOLERANCE
from npalp_jax.errors import ConvergenceError, InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExactSolution:
    """NumPy arrays in float64, for S states and A actions.

    value, policy: [S]. q: [S, A]. occupancy: [S, A], the dual: each pair's discounted visits.

    >>> solution = npalp.parametric.exact([[[1.0], [0.0]]], reward=[[1.0, 1.5]], discount=0.5)
    >>> solution.q.tolist(), solution.occupancy.tolist()
    ([[2.0, 1.5]], [[2.0, 0.0]])
    """

    value: np.ndarray  # [S]
    q: np.ndarray  # [S, A]
    occupancy: np.ndarray  # [S, A]: the dual, each pair's discounted visits from starts weighted by relevance
    policy: np.ndarray  # [S]: the action whose dual is not 0


def exact(
    transition: ArrayInput, reward: ArrayInput, discount: float, *, relevance: ArrayInput | None = None
) -> ExactSolution:
    """Minimise sum_s relevance(s) V(s) subject to V(s) >= R(s, a) + discount sum_s' P(s' | s, a) V(s').

    transition: [S, A, S], or a SciPy sparse matrix [S A, S]. A row of zeros ends the episode.
    reward: [S, A]. relevance: [S], positive; it changes the dual alone.

    >>> solution = npalp.parametric.exact([[[1.0], [0.0]]], reward=[[1.0, 1.5]], discount=0.5)
    >>> solution.value.tolist(), solution.policy.tolist()
    ([2.0], [0])
    """
    if is_traced(transition, reward, discount, relevance):
        raise InputError("exact runs on the host: call it outside jit and vmap")
    reward = np.asarray(as_array(reward, "reward"), np.float64)
    if reward.ndim != 2 or not reward.size:
        raise InputError(f"reward must have shape (states, actions), not {reward.shape}")
    require_finite(reward, "reward")
    states, actions = reward.shape
    if as_array(discount, "discount").ndim or not 0 <= discount < 1:
        raise InputError(f"discount must be one number in [0, 1), not {discount}")
    relevance = np.asarray(as_array(np.ones(states) if relevance is None else relevance, "relevance"), float)
    if relevance.shape != (states,) or not ((relevance > 0) & (relevance < np.inf)).all():
        raise InputError(f"relevance must be {states} positive, finite numbers")

    onward = float(discount) * _checked_transition(transition, states, actions)
    own = sparse.kron(sparse.eye_array(states), np.ones((actions, 1)), "csr")
    unit = abs(reward).max() or 1.0  # HiGHS's tolerances are absolute
    # Any positive weights give the same values and binding rows, and equal ones keep every dual large.
    result = linprog(np.ones(states), onward - own, -reward.reshape(-1) / unit, bounds=(None, None))
    if result.status:
        raise ConvergenceError(f"HiGHS did not solve the exact LP: {result.message}")
    value, dual = unit * result.x, -result.ineqlin.marginals.reshape(states, actions)
    policy = dual.argmax(axis=1)
    chosen = np.arange(states) * actions + policy
    occupancy = np.zeros_like(reward)
    occupancy.flat[chosen] = (
        dual.flat[chosen]
        if (relevance == 1).all()
        else sparse.linalg.spsolve((own - onward)[chosen].T.tocsc(), relevance)
    )
    q = reward + (onward @ value).reshape(states, actions)
    return ExactSolution(value=value, q=q, occupancy=occupancy, policy=policy)


def _checked_transition(transition: Any, states: int, actions: int) -> sparse.csr_array:
    is_sparse = sparse.issparse(transition)
    transition = transition if is_sparse else np.asarray(as_array(transition, "transition"))
    expected = (states * actions, states) if is_sparse else (states, actions, states)
    if transition.shape != expected:
        raise InputError(f"transition has shape {transition.shape}, but must have {expected}")
    matrix = sparse.csr_array(transition.reshape(-1, states), dtype=np.float64)
    total = matrix.sum(axis=1)
    bad = ~((abs(total - 1) <= PROBABILITY_TOLERANCE) | (total == 0)) | ((matrix < 0).sum(axis=1) > 0)
    if bad.any():
        state, action = divmod(bad.argmax(), actions)
        raise InputError(
            f"the probabilities of state {state}, action {action} must be at least 0, and sum to 1 or, "
            f"to end the episode, to 0; their sum is {total[bad.argmax()]:g}"
        )
    return sparse.diags_array(1 / np.where(total > 0, total, 1), format="csr") @ matrix
