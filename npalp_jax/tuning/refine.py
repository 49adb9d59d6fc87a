"""Refine a linear metric by the gradient of a held-out Bellman error, taken through `solve`."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import as_float
from npalp_jax.data.transitions import Notes, Transitions
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.problem import make_problem
from npalp_jax.lp.solve import solve_problem
from npalp_jax.lp.solvers import PolicyIteration
from npalp_jax.metric import Metric
from npalp_jax.model.dataset import Dataset
from npalp_jax.tuning.metrics import MetricProposals, NamedMetric

STEPS = 30  # each is a solve and its derivative
LEARNING_RATE = 0.03  # so that over those steps an entry can move by about its own size
HELD_OUT = 5  # one run in this many
RUNS = 25  # the sample is cut into this many, since single held-out rows would lie beside training ones


def refined_matrix(
    dataset: Dataset,
    data: Transitions,
    metrics: MetricProposals,
    start: NamedMetric,
    lipschitz: ArrayLike,
    discount: float,
    neighbors: Neighbors,
) -> np.ndarray:
    """Return the matrix with the least error on the way, for `data`, the dataset's padded sample.

    The matrix's spread is held, or it would shrink L to 0.
    """
    import optax  # slow to import, and only this option needs it

    rows = len(dataset.sample.state)

    def standardized(states: np.ndarray) -> np.ndarray:
        flat = np.nan_to_num(states.reshape(-1, *data.state.shape[1:]), posinf=0, neginf=0)
        points = np.asarray(dataset.encoding.state.embed(flat))[:, metrics.kept]
        return points.reshape(*states.shape[: states.ndim - data.state.ndim + 1], -1)

    held_out = data.valid & (np.arange(len(data.valid)) * RUNS // rows % HELD_OUT == HELD_OUT - 1)
    train = dataclasses.replace(
        data,
        state=standardized(data.state),
        next_state=np.where(data.terminal[..., None], 0, standardized(data.next_state)),
        reward=as_float(data.reward),
        valid=data.valid & ~held_out,
        notes=Notes(),
    )
    if not held_out.any():
        return start.matrix
    test = jax.tree.map(lambda column: column[held_out], train)
    covariance = as_float(np.cov(train.state[:rows].T, bias=True))
    optimizer = optax.adam(LEARNING_RATE)

    def loss(matrix: jax.Array) -> jax.Array:
        metric = Metric.linear(matrix * start.spread / jnp.sqrt(jnp.trace(matrix.T @ covariance @ matrix)))
        return _bellman_error(train, test, metric, lipschitz, discount, neighbors)

    @jax.jit
    def step(matrix: jax.Array, state: optax.OptState) -> tuple[jax.Array, jax.Array, optax.OptState]:
        error, gradient = jax.value_and_grad(loss)(matrix)
        with jax.numpy_dtype_promotion("standard"):  # Optax mixes its step count into floats
            updates, state = optimizer.update(gradient / error, state)
        return error, optax.apply_updates(matrix, updates), state

    matrix = best = as_float(start.matrix)
    least_error = math.inf
    state = optimizer.init(matrix)
    for _ in range(STEPS):
        error, moved, state = step(matrix, state)
        if error < least_error:
            best, least_error = matrix, float(error)
        if not error > 0:
            break
        matrix = moved
    return np.asarray(best, float)


def _bellman_error(
    train: Transitions,
    test: Transitions,
    metric: Metric,
    lipschitz: ArrayLike,
    discount: float,
    neighbors: Neighbors,
) -> jax.Array:
    problem = make_problem(train, lipschitz, discount, metric, neighbors)
    policy = solve_problem(problem, PolicyIteration(), train).policy
    ahead = jnp.where(test.terminal, 0, as_float(test.probability) * policy.value(test.next_state)).sum(
        axis=1
    )
    return jnp.square(test.reward + discount * ahead - policy.value(test.state)).mean()
