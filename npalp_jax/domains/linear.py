"""Linearly parameterised domains: next state = M features(state, action) + Gaussian noise."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_float
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.transitions import Transitions
from npalp_jax.domains.domain import Domain, Step, components
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric

Box = tuple[ArrayInput, ArrayInput]  # the least and the greatest value of each coordinate


class LinearlyParameterized(Domain):
    """The KWIK paper's equation 8, with features of norm at most 1 and rewards in [0, 1]. Nothing terminates.

    A subclass defines `features` and `reward`. It also has `matrix` [d, n], `noise` (the deviation, one or
    [d]), and the boxes `state_range` (what a planner should cover), `start_range` and `action_range`.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> isinstance(domain, npalp.domains.LinearlyParameterized), domain.matrix.shape
    (True, (2, 3))
    """

    discount: ClassVar[float] = 0.95
    lipschitz: ClassVar[float] = 10.0
    planning_points: ClassVar[int] = 13  # a coordinate, in the grid that goes with `lipschitz`
    training_steps: ClassVar[int] = 50
    evaluation_steps: ClassVar[int] = 50
    random_episode_length: ClassVar[tuple[float, float]] = (1e9, 0.0)  # only the step cap ends one

    @abc.abstractmethod
    def features(self, state: jax.Array, action: jax.Array) -> jax.Array:
        """Return the features [n] of one state [d] and action [a]."""

    @abc.abstractmethod
    def reward(self, state: jax.Array, action: jax.Array) -> jax.Array:
        """Return the reward of one state and action."""

    def step(self: Any, key: jax.Array, state: ArrayInput, action: ArrayInput) -> Step:
        matrix, (low, high) = as_float(self.matrix), map(as_float, self.action_range)
        state = jnp.stack(components(state, len(matrix), "state"))
        action = jnp.clip(jnp.stack(components(action, len(low), "action")), low, high)
        features = self.features(state, action)
        if matrix.shape[1:] != features.shape:
            raise InputError(f"matrix has shape {matrix.shape}, but the features have {features.shape}")
        mean = jnp.matmul(matrix, features, precision="highest")
        next_state = mean + as_float(self.noise) * jax.random.normal(key, state.shape)
        return next_state, self.reward(state, action), jnp.bool_(False)

    def start(self: Any, key: jax.Array) -> jax.Array:
        return _uniform_in(key, self.start_range)

    def random_action(self: Any, key: jax.Array) -> jax.Array:
        return _uniform_in(key, self.action_range)

    def metric(self, data: Transitions) -> Metric:
        return Metric()


@pytree
class Linear(LinearlyParameterized):
    """The domain of a given matrix, two JAX functions of one state and action, and noise.

    matrix: [d, n]. feature_function gives [n], and reward_function one number. noise: its deviation.
    state_range, start_range: (low [d], high [d]). action_range: (low [a], high [a]).

    >>> box = [-1.0], [1.0]
    >>> domain = npalp.domains.Linear(
    ...     matrix=np.array([[1.0, 0.5]]),
    ...     feature_function=lambda state, action: jax.numpy.concatenate([state, action]) / 2,
    ...     reward_function=lambda state, action: 1 - abs(state[0]),
    ...     noise=0.0,
    ...     state_range=box,
    ...     start_range=box,
    ...     action_range=box,
    ... )
    >>> domain.step(jax.random.key(0), [0.5], [1.0])[0].tolist()
    [0.5]
    """

    matrix: Array
    feature_function: Callable[[jax.Array, jax.Array], jax.Array] = static()
    reward_function: Callable[[jax.Array, jax.Array], jax.Array] = static()
    noise: Array
    state_range: Box
    start_range: Box
    action_range: Box

    def features(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return self.feature_function(state, action)

    def reward(self, state: jax.Array, action: jax.Array) -> jax.Array:
        return self.reward_function(state, action)


def centered_box(size: int, limit: ArrayLike = 1.0) -> Box:
    high = as_float(limit) * as_float(np.ones(size))
    return -high, high


def _uniform_in(key: jax.Array, box: Box) -> jax.Array:
    low, high = map(as_float, box)
    return jax.random.uniform(key, low.shape, minval=low, maxval=high)
