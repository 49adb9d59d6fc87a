"""One state's winning cone in NumPy, which takes a fraction of a call into JAX and compiles nothing."""

import math

import numpy as np

from npalp_jax.envelope import Cones
from npalp_jax.metric import Metric

MAX_ENTRIES = 50_000  # of the apexes; on more, the compiled search is faster
MAX_LENGTH = 1e15  # of an embedded point, whose square then stays finite in float32


class NumpySearch:
    """Answers only where the winner leads by more than the kernel's rounding, so the two never disagree."""

    def __init__(
        self, center: np.ndarray, weight: np.ndarray, cones: Cones, state_shape: tuple[int, ...]
    ) -> None:
        self.state_shape, width = state_shape, math.prod(state_shape)
        present = np.asarray(cones.height) > -np.inf
        self.index = np.flatnonzero(present)
        apex, self.height, self.slope = (
            np.asarray(field, np.float64)[present] for field in (cones.apex, cones.height, cones.slope)
        )
        self.columns = np.ascontiguousarray(apex.T)
        self.center, self.weight = center, weight
        self.norm = cones.norm
        self.stretch = float(abs(self.weight).sum())
        self.max_length = MAX_LENGTH - float(abs(apex).max(initial=0)) if present.any() else 0.0
        self.rounding = 2 * (width + len(self.columns) + 4) * float(np.finfo(cones.height.dtype).eps)
        self.tallest, self.steepest = (
            float(abs(field).max(initial=0)) for field in (self.height, self.slope)
        )
        self.least_distance = math.sqrt(len(self.columns) * float(np.finfo(cones.height.dtype).tiny))

    @classmethod
    def of(cls, metric: Metric, cones: Cones, state_shape: tuple[int, ...]) -> "NumpySearch | None":
        width = math.prod(state_shape)
        if (weight := metric.host_weight(width)) is None or cones.apex.size > MAX_ENTRIES:
            return None
        return cls(metric.host_center(width), weight, cones, state_shape)

    def winner(self, state: object) -> int | None:
        """Return the index of the highest cone, or None to leave the state, sound or not, to the kernel."""
        if type(state) is not np.ndarray or state.shape != self.state_shape or state.dtype.kind not in "fiu":
            return None
        centered = state.ravel() - self.center
        length = math.hypot(*centered.tolist())
        if not max(self.stretch * length, length) < self.max_length:
            return None
        point = centered * self.weight if self.weight.ndim == 1 else centered.dot(self.weight)
        scores = self.height - self.slope * self._distances(point)
        best = scores.argmax()
        top = float(scores[best])
        point_error = self.rounding * self.stretch * length + self.least_distance
        margin = self.rounding * (self.tallest + abs(top)) + self.steepest * point_error
        scores[best] = -np.inf
        return (
            self.index[best] if scores[scores.argmax()] < top - margin and abs(top) < MAX_LENGTH**2 else None
        )

    def _distances(self, point: np.ndarray) -> np.ndarray:
        if len(point) == 1:
            return abs(self.columns[0] - point[0])
        apart = self.columns - point[:, None]
        if self.norm == 2:
            return np.sqrt(np.einsum("ij,ij->j", apart, apart))
        return np.linalg.norm(apart, self.norm, axis=0)
