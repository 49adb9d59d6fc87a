"""States and actions free of their units, as the judge's models see them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax.arrays import AnyArray, as_float, pad_rows, padded_size, pytree
from npalp_jax.data.transitions import Transitions
from npalp_jax.metric import Metric

MAX_WIDTH = 64  # wider states are seen through this many principal components
MAX_LEVELS = 32  # actions that take more values than this are continuous


@pytree
class Coordinates:
    state: Metric  # standardised
    action: Metric  # standardised
    levels: AnyArray  # [A, a]: the distinct actions less their centre, or None if actions are continuous

    @classmethod
    def of(cls, log: Transitions) -> "Coordinates":
        """Measure a checked log that has only valid rows."""
        state = Metric.standardized(log.state, angles=log.notes.angles)
        if len(state.weight) > MAX_WIDTH:
            state = Metric.pca(log.state, MAX_WIDTH, angles=log.notes.angles)
        action = Metric.standardized(log.action)
        levels = np.unique(log.action.reshape(len(log.action), -1), axis=0)
        discrete = len(levels) <= MAX_LEVELS and (
            log.action.dtype.kind != "f" or len(levels) < len(log.action)
        )
        return cls(state=state, action=action, levels=action.centered(levels) if discrete else None)

    @property
    def width(self) -> int:
        """How many of the inputs belong to the state."""
        return self.state.weight.shape[-1]

    @property
    def reduced(self) -> bool:
        return self.state.weight.ndim == 2

    @property
    def columns(self) -> np.ndarray:
        """The state column behind each standardised coordinate: an angle has two."""
        return np.array([*range(len(self.state.center)), *(column for column, _ in self.state.angles)])

    def inputs(self, centered: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a model's inputs [n, p], the state's first, and whether each action is one of the log's."""
        return _inputs(self, centered, self.action.centered(action))

    def logged_inputs(self, centered: np.ndarray, action: np.ndarray) -> np.ndarray:
        size = padded_size(len(action))
        return np.asarray(self.inputs(pad_rows(centered, size), pad_rows(action, size))[0], float)[
            : len(action)
        ]

    def moved(self, metric: Metric) -> Metric:
        """Return the same distance, for states less their centre."""
        center = 0 if metric.center is None else np.asarray(metric.center, float)
        return dataclasses.replace(metric, center=as_float(center - np.asarray(self.state.center, float)))


@jax.jit
def _inputs(coordinates: Coordinates, centered: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    encoded, logged = coordinates.action.embed_centered(action), jnp.ones(len(action), bool)
    if (levels := coordinates.levels) is not None:
        apart = abs(action.reshape(len(action), 1, -1) - levels[None]).max(axis=2)
        logged = apart.min(axis=1) <= 1e-4 * (abs(levels) + abs(coordinates.action.center)[None]).max()
        if len(levels) > 2:  # their order may mean nothing
            encoded = jax.nn.one_hot(apart.argmin(axis=1), len(levels))
    return jnp.concatenate([coordinates.state.embed_centered(centered), encoded], axis=1), logged
