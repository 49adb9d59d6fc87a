"""What every domain provides."""

import abc
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import ArrayInput, as_array, as_float
from npalp_jax.data.transitions import Notes, Transitions
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric

Step = tuple[jax.Array, jax.Array, jax.Array]  # next state, reward, terminal


class Domain(abc.ABC):
    """Pure dynamics for one state at a time; `vmap` adds the batch.

    A subclass is a dataclass registered with `jax.tree_util.register_dataclass`. It must define `step`,
    `start` and `random_action`, and these class attributes for the calls that read them:

        training_steps: the cap on an episode of `collect`.
        random_episode_length: the mean and deviation of a random episode's steps, which size a collection.
        evaluation_steps: the cap on an episode of `evaluate`.
        lipschitz: the constant that `sweeps.npalp_trial` uses with `metric`.

    It may replace `discount`, `notes`, `evaluation_start`, `observe` and `metric`.

    >>> import dataclasses
    >>> @jax.tree_util.register_dataclass
    ... @dataclasses.dataclass(frozen=True)
    ... class Cart(npalp.domains.Domain):
    ...     gain: float = 0.5
    ...     training_steps = evaluation_steps = 3
    ...     random_episode_length = (3.0, 0.0)
    ...
    ...     def step(self, key, state, action):
    ...         return state + self.gain * action, -abs(state[0]), abs(state[0]) > 5
    ...
    ...     def start(self, key):
    ...         return jax.numpy.ones(1)
    ...
    ...     def random_action(self, key):
    ...         return jax.random.uniform(key, (1,), minval=-1)
    >>> npalp.domains.evaluate(Cart(), lambda state: -state, jax.random.key(0)).returns.tolist()
    [-1.75]
    >>> int(npalp.domains.collect(Cart(), jax.random.key(0), episodes=2).data.valid.sum())
    6
    """

    notes: ClassVar[Notes] = Notes()
    discount: ClassVar[float] = 0.98
    lipschitz: ClassVar[float]  # goes with `metric`
    training_steps: ClassVar[int]
    evaluation_steps: ClassVar[int]
    random_episode_length: ClassVar[tuple[float, float]]  # mean and deviation, which size a collection

    @abc.abstractmethod
    def step(self, key: jax.Array, state: ArrayInput, action: ArrayInput) -> Step:
        """Return the true next state, the reward, and whether the episode ends. Never resets."""

    @abc.abstractmethod
    def start(self, key: jax.Array) -> jax.Array:
        """Draw the first state of a training episode."""

    @abc.abstractmethod
    def random_action(self, key: jax.Array) -> jax.Array:
        """Draw an action of the uniformly random training policy."""

    def evaluation_start(self, key: jax.Array) -> jax.Array:
        """Draw the first state of an evaluation episode."""
        return self.start(key)

    def observe(self, state: Any) -> jax.Array:
        """Return what a log holds, and a policy sees, of a state. The state itself may then be any pytree."""
        return state

    def metric(self, data: Transitions) -> Metric:
        """Return the distance that the paper uses on this domain."""
        return Metric.pca(data.state, components=1, valid=data.valid)


class TimeLimited(Domain):
    """A domain of whose episodes only the time limit is known."""

    steps: int

    @property
    def training_steps(self) -> int:  # type: ignore[override]
        return self.steps

    @property
    def evaluation_steps(self) -> int:  # type: ignore[override]
        return self.steps

    @property
    def random_episode_length(self) -> tuple[float, float]:  # type: ignore[override]
        return self.steps, 0.0  # unknown, so a collection gets room for whole episodes


def components(vector: ArrayInput, size: int, name: str) -> list[jax.Array]:
    """Split one state or action into its numbers."""
    vector = as_float(as_array(vector, name))
    if math.prod(vector.shape) != size:
        raise InputError(f"one {name} has {size} numbers, not shape {vector.shape}; use jax.vmap for a batch")
    return list(jnp.reshape(vector, size))


def uniform_within(key: jax.Array, limit: ArrayInput) -> jax.Array:
    """Draw each entry from U[-limit, limit]."""
    limit = jnp.asarray(limit, float)
    return limit * jax.random.uniform(key, limit.shape, minval=-1, maxval=1)


def noise(key: jax.Array, limit: ArrayLike) -> float | jax.Array:
    """Draw from U[-limit, limit], at no cost when the limit is a plain zero."""
    return 0.0 if isinstance(limit, int | float | np.number) and limit == 0 else uniform_within(key, limit)
