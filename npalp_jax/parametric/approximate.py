"""ALP and RALP on sampled constraints: one for each row of a log."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced, trailing, working_dtype
from npalp_jax._util.batching import sequential_vmap
from npalp_jax._util.checks import require_finite
from npalp_jax.data.transitions import Transitions, checked, is_distribution
from npalp_jax.errors import InputError
from npalp_jax.lp.problem import checked_discount
from npalp_jax.parametric import highs
from npalp_jax.parametric.highs import Status
from npalp_jax.parametric.solution import Features, LinearSolution, features_of

MAX_ENTRIES = 1 << 30  # successors times features


def alp(
    data: Transitions,
    features: Features,
    discount: ArrayLike,
    *,
    relevance: ArrayInput | None = None,
    states: ArrayInput | None = None,
    constant: bool = True,
) -> LinearSolution:
    """Minimise the relevance-weighted value of `states`, subject to each row's Bellman inequality.

    features: a JAX function from one state to a vector. constant: add the feature that is 1 everywhere.
    states: by default the logged ones. relevance: a weight for each of them; by default all alike.
    Composes with jit, vmap and `sweep` through a host callback. `status` tells of an unbounded program.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.parametric.alp(data, lambda state: state[None], discount=0.5)
    >>> float(solution.offset), solution.weights.tolist()
    (1.0, [1.0])
    """
    return _solve(data, features, discount, None, relevance, states, constant)


def ralp(
    data: Transitions,
    features: Features,
    discount: ArrayLike,
    psi: ArrayLike,
    *,
    relevance: ArrayInput | None = None,
    states: ArrayInput | None = None,
) -> LinearSolution:
    """Solve `alp` with the 1-norm of the weights at most `psi` (Petrik, Taylor, Parr and Zilberstein, 2010).

    The constant feature is added and is exempt from the bound, so the program always has a solution.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> npalp.parametric.ralp(data, lambda state: state[None], discount=0.5, psi=0.25).weights.tolist()
    [0.25]
    """
    psi = as_float(as_array(psi, "psi"))
    if psi.ndim or not (is_traced(psi) or 0 <= psi < np.inf):
        raise InputError(f"psi must be one finite number of at least 0, not {psi}")
    return _solve(data, features, discount, psi, relevance, states, True)


def _solve(
    data: Transitions,
    features: Features,
    discount: ArrayLike,
    psi: Array | None,
    relevance: ArrayInput | None,
    states: ArrayInput | None,
    constant: bool,
) -> LinearSolution:
    data, discount = checked(data), checked_discount(discount)
    if not callable(features):
        raise InputError(f"features must be a function of one state, not {type(features).__name__}")
    if jax.tree_util.all_leaves([features]):
        features = jax.tree_util.Partial(features)
    states, relevance = _checked_objective(data, states, relevance)
    width = jax.eval_shape(features_of, features, as_float(data.state[:1])).shape[1]
    if not 0 < width * max(data.probability.size, len(states)) <= MAX_ENTRIES:
        raise InputError(f"{width:,} features at every state must make from 1 to {MAX_ENTRIES:,} numbers")

    arguments = data, features, discount, psi, states, relevance
    if is_traced(arguments):
        status, weights = _solve_traced(*arguments, constant)
    else:
        cost, matrix, reward, valid, _ = jax.device_get(_tables(data, features, discount, states, relevance))
        require_finite(matrix[:, 1:], "a feature of the state or its successor", valid)
        require_finite(cost[1:].sum(), "the sum of the features over `states`")
        status, weights = jax.device_put(_minimize(constant, cost, matrix, reward, valid, psi))
    return LinearSolution(
        weights=weights[1:],
        offset=weights[0],
        status=status,
        features=features,
        discount=discount,
        state_shape=data.state.shape[1:],
    )


def _checked_objective(
    data: Transitions, states: ArrayInput | None, relevance: ArrayInput | None
) -> tuple[Array, Array]:
    present = data.valid if states is None else None
    states = data.state if states is None else as_array(states, "states")
    if not states.ndim or not states.size or states.shape[1:] != data.state.shape[1:]:
        raise InputError(f"states have shape {states.shape}, but one state has shape {data.state.shape[1:]}")
    relevance = as_float(np.ones(len(states)) if relevance is None else as_array(relevance, "relevance"))
    if relevance.shape != (len(states),):
        raise InputError(f"relevance has shape {relevance.shape}, but there are {len(states)} states")
    if present is not None:
        relevance = (jnp if is_traced(present, relevance) else np).where(present, relevance, 0)
    if not is_traced(relevance) and not _is_relevance(relevance):
        raise InputError("relevance must be finite and at least 0, and not all 0")
    return as_float(states), relevance


def _is_relevance(relevance: Array) -> jax.Array | np.bool_:
    return ((relevance >= 0) & (relevance < np.inf)).all() & (relevance > 0).any()


@jax.jit
def _tables(
    data: Transitions, features: Features, discount: jax.Array, states: jax.Array, relevance: jax.Array
) -> tuple[jax.Array, ...]:
    """Return the LP's cost [1 + f], matrix [n, 1 + f] and floor, the valid rows, and whether to trust it."""

    def expected(states: jax.Array, weight: jax.Array, axis: int) -> jax.Array:
        table = features_of(features, as_float(states).reshape(-1, *data.state.shape[1:]))
        table = jnp.pad(table, ((0, 0), (1, 0)), constant_values=1).reshape(*weight.shape, -1)
        weight = trailing(weight, table.ndim)
        return jnp.where(weight != 0, weight * table, 0).sum(axis)

    onward = jnp.where(data.terminal, 0, discount * as_float(data.probability))
    matrix = expected(data.state, jnp.ones_like(onward[:, :1]), 1) - expected(data.next_state, onward, 1)
    usable = (is_distribution(data.probability) | ~data.valid).all() & _is_relevance(relevance)
    usable &= (discount >= 0) & (discount < 1)
    return expected(states, relevance / relevance.sum(), 0), matrix, as_float(data.reward), data.valid, usable


def _minimize(
    constant: bool, cost: Array, matrix: Array, reward: Array, valid: Array, psi: Array | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the status and the weights [1 + f], in the precision of the arguments."""
    used = slice(0 if constant else 1, None)
    weights = np.full_like(cost, np.nan)
    cost, matrix, reward = (
        np.asarray(x, np.float64) for x in (cost[used], matrix[valid, used], reward[valid])
    )
    finite = all(np.isfinite(x).all() for x in (cost, matrix, reward))
    if not (valid.any() and finite and (psi is None or 0 <= psi < np.inf)):
        return np.asarray(Status.INVALID_INPUT, np.int32), weights
    answer = highs.minimize(cost, matrix, reward, None if psi is None else float(psi))
    if answer.status is Status.CONVERGED:
        weights[0], weights[used] = 0, answer.weights
    return np.asarray(answer.status, np.int32), weights


@functools.partial(jax.jit, static_argnames="constant")
def _solve_traced(
    data: Transitions,
    features: Features,
    discount: jax.Array,
    psi: jax.Array | None,
    states: jax.Array,
    relevance: jax.Array,
    constant: bool,
) -> tuple[jax.Array, jax.Array]:
    dtype = working_dtype()

    # Floats travel as words, since the callback's thread may not know that float64 is on.
    def on_host(valid: ArrayInput, *words: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        cost, matrix, reward, budget = (np.asarray(x).view(dtype)[..., 0] for x in words)
        status, weights = _minimize(
            constant, cost, matrix, reward, np.asarray(valid), budget[0] if len(budget) else None
        )
        return status, weights[:, None].view(np.uint32)

    def as_words(array: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(array, jnp.uint32).reshape(*array.shape, dtype.itemsize // 4)

    @functools.partial(sequential_vmap, cpu_only=False)  # so that a batch holds one matrix at a time
    def solve(problem: tuple, budget: jax.Array) -> tuple[jax.Array, jax.Array]:
        cost, matrix, reward, valid, usable = _tables(*problem)
        like = jax.ShapeDtypeStruct((), np.int32), jax.eval_shape(as_words, cost)
        words = map(as_words, (cost, matrix, reward, budget))
        status, weights = jax.pure_callback(on_host, like, valid & usable, *words)
        return status, lax.bitcast_convert_type(weights, dtype).reshape(-1)

    return solve((data, features, discount, states, relevance), jnp.zeros(0) if psi is None else psi[None])
