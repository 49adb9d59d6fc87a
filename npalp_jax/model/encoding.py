"""States and actions in the log's own units, as the standardised inputs of a model."""

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.padding import pad_rows, padded_size
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.angles import source_columns
from npalp_jax.data.standardization import standardize
from npalp_jax.data.transitions import Angles, Transitions
from npalp_jax.metric import Metric

MAX_WIDTH = 64  # wider states are seen through this many principal components, which bounds the cost of a fit
MAX_LEVELS = 32  # actions that take more values than this are continuous
LEVEL_TOLERANCE = 1e-4  # of the largest action: a level is still recognised after rounding to float32


@pytree
class Encoding:
    """Axis letters: d state columns, a angles, A distinct actions, p inputs."""

    state: Metric  # standardised. A model keeps its states less this centre, where float32 holds their digits
    action: Metric  # standardised
    action_scale: Array  # the inverse deviation of each action column
    levels: Array | None  # [A, ...]: the distinct actions less their centre, or None if they are continuous
    level_tolerance: Array | None
    state_size: int = static()  # d
    angles: Angles = static()

    @classmethod
    def of(cls, log: Transitions) -> "Encoding":
        """Measure a checked log that has only valid rows."""
        size, angles = log.state[0].size, log.notes.angles
        if size + len(angles) > MAX_WIDTH:
            state = Metric.pca(log.state, MAX_WIDTH, angles=angles)
        else:
            state = Metric.standardized(log.state, angles=angles)
        mean, scale = map(as_float, standardize(log.action)[:2])
        action, levels, tolerance = Metric(center=mean, weight=scale), None, None
        distinct = np.unique(log.action.reshape(len(log.action), -1), axis=0)
        if len(distinct) <= MAX_LEVELS and (log.action.dtype.kind != "f" or len(distinct) < len(log.action)):
            levels = action.centered(distinct)
            tolerance = LEVEL_TOLERANCE * (np.abs(levels) + np.abs(mean)[None]).max()
        return cls(
            state=state,
            action=action,
            action_scale=scale,
            levels=levels,
            level_tolerance=tolerance,
            state_size=size,
            angles=angles,
        )

    @property
    def columns(self) -> np.ndarray:
        """The state column behind each standardised coordinate [d + a]: an angle has two."""
        return source_columns(self.angles, self.state_size)

    @property
    def reduced(self) -> bool:
        """Whether the state's inputs are principal components, and not its columns."""
        return len(self.columns) > MAX_WIDTH

    @property
    def width(self) -> int:
        """How many of the inputs belong to the state."""
        return min(len(self.columns), MAX_WIDTH)

    def inputs(self, centered: Array, action: Array) -> tuple[jax.Array, jax.Array]:
        """Return a model's inputs [n, p], the state's first, and whether each action is one of the log's."""
        return _inputs(self, centered, self.action.centered(action))

    def host_inputs(self, centered: Array, action: Array) -> np.ndarray:
        """Return the inputs in float64. The rows are padded on the way, to share compiled code."""
        size = padded_size(len(action))
        inputs, _ = self.inputs(pad_rows(centered, size), pad_rows(action, size))
        return np.asarray(inputs, float)[: len(action)]


@jax.jit
def _inputs(encoding: Encoding, centered: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    encoded, logged = encoding.action.embed_centered(action), jnp.ones(len(action), bool)
    if (levels := encoding.levels) is not None and (tolerance := encoding.level_tolerance) is not None:
        apart = abs(action.reshape(len(action), 1, -1) - levels[None]).max(axis=2)
        logged = apart.min(axis=1) <= tolerance
        if len(levels) > 2:  # their order may mean nothing
            encoded = jax.nn.one_hot(apart.argmin(axis=1), len(levels))
    return jnp.concatenate([encoding.state.embed_centered(centered), encoded], axis=1), logged
