"""Tell whether an observation lies outside the data."""

import numpy as np

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.angles import on_circles, source_columns
from npalp_jax.data.standardization import standardize
from npalp_jax.data.transitions import Angles

MOST_POINTS, MOST_NUMBERS = 1024, 2**20  # of the logged states that are kept
PROBES = 4096  # rows that set the radius
BLOCKS = 10  # a row's neighbours in time are no fresh data, so each block is measured against the others
INSIDE = 0.995  # the share of fresh rows that lies within the radius
CONSTANT_SPREAD = 0.01  # of its value: the deviation that a constant column is taken to have
LEAST_RADIUS = 0.02  # deviations; above the rounding of float32


@pytree
class Guard:
    """An observation is outside if it is further from the log than nearly any fresh row of the log is."""

    center: Array  # [d]
    scale: Array  # [e]
    points: Array  # [g, e]: standardised
    radius: Array
    angles: Angles = static(())

    @classmethod
    def of(cls, states: np.ndarray, angles: Angles) -> "Guard":
        """Calibrate on logged observations [n, d], in order of time."""
        most = max(BLOCKS, min(MOST_POINTS, MOST_NUMBERS // states.shape[1]))
        states = states[:: -(-len(states) // (most * PROBES // MOST_POINTS))].astype(float)
        center, scale, _ = map(np.asarray, standardize(states, angles=angles))
        size = abs(center)[source_columns(angles, len(center))]
        scale = np.where(scale > 0, scale, 1 / (CONSTANT_SPREAD * np.where(size > 0, size, 1)))
        probes = on_circles(states - center, angles) * scale
        kept = np.arange(0, len(probes), -(-len(probes) // most))
        block = np.arange(len(probes)) * BLOCKS // len(probes)
        apart = np.where(block[:, None] == block[kept], np.inf, _squared_distances(probes, probes[kept]))
        nearest = np.sqrt(np.nan_to_num(apart.min(axis=1), posinf=0))
        radius = np.maximum(np.quantile(nearest, INSIDE), LEAST_RADIUS)
        return cls(center=center, scale=scale, points=probes[kept], radius=np.asarray(radius), angles=angles)

    def remoteness(self, observation: Array) -> Array:
        """Return the distance from [n, d] to the data, in radii: above 1 is outside."""
        xp = namespace(self, observation)
        if xp is np and len(observation) > PROBES:
            parts = np.array_split(observation, -(-len(observation) // PROBES))
            return np.concatenate([self.remoteness(part) for part in parts])
        points = on_circles(observation - self.center[None], self.angles) * self.scale[None]
        return xp.sqrt(_squared_distances(points, xp.asarray(self.points)).min(axis=1)) / self.radius


def _squared_distances(first: Array, second: Array) -> Array:
    """Never 0, at which the root has no derivative."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1)[None] - 2 * first @ second.T
    return namespace(squares).maximum(squares, 1e-12)
