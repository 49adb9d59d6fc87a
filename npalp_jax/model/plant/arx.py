"""The response of the steered columns to a window and an action: ARX, blended over operating points."""

import dataclasses

import numpy as np

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.model.plant.record import Record, spread
from npalp_jax.model.plant.ridge import Ridge

LENGTHS = (1, 2, 4, 6, 9, 14, 20, 28, 40)  # of the windows that are tried
ABOUT_AS_GOOD = 1.01  # a shorter window wins within this factor of the least error
OPERATING_POINTS = 8
OVERLAP = 1.5  # their reach, in usual distances from a row to the nearest
LOCAL_INPUTS = (12, 40)  # how many of the latest inputs have weights that vary with the operating point
LOCAL_PENALTIES = (0.01, 0.3, 10.0, 100.0, 1e9)
NONLINEAR_GAIN = 1.04  # the factor by which each further block of local weights must cut a column's error


@pytree
class Features:
    """Axis letters: p standardised inputs, c operating points."""

    center: Array  # [w + m]
    basis: Array  # [w + m, p]
    points: Array | None = None  # [c, levels]: of the first inputs, which are levels and not changes
    width: Array | None = None
    levels: int = static()
    local: int = static(0)  # inputs whose weights vary

    def __call__(self, window: Array, action: Array) -> Array:
        xp = namespace(self, window, action)
        inputs = (xp.concatenate([window, action], 1) - self.center[None]) @ self.basis
        inputs = xp.concatenate([xp.ones_like(inputs[:, :1]), inputs], 1)
        if self.points is None:
            return inputs
        score = -(((inputs[:, None, 1 : 1 + self.levels] - self.points[None]) / self.width) ** 2).sum(axis=2)
        share = xp.exp(score - score.max(axis=1, keepdims=True))
        local = (share / share.sum(axis=1, keepdims=True))[:, :, None] * inputs[:, None, : self.local]
        return xp.concatenate([inputs, local.reshape(len(inputs), -1)], 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arx:
    """A fit on some rows of a record. It predicts the change of the steered columns."""

    steps: int
    rows: np.ndarray
    features: Features
    ridge: Ridge
    residual: np.ndarray  # [len(rows), k]

    @classmethod
    def of(
        cls,
        record: Record,
        rows: np.ndarray,
        steps: int,
        observed: np.ndarray,
        steered: np.ndarray,
    ) -> "Arx":
        """Fit a linear model from the `observed` columns."""
        windows, action, (_, m) = record.windows(rows, steps), record.action[rows], record.widths
        past, levels = record.differences(steps, observed)
        # The action enters as its move from the last one, where the window has that.
        move = np.r_[-past[:, levels - m : levels] if steps else np.zeros((len(past), m)), np.eye(m)]
        basis = np.insert(np.r_[past, np.zeros((m, past.shape[1]))], [levels] * m, move, axis=1)
        inputs, change = np.c_[windows, action], (record.next_state - record.state)[np.ix_(rows, steered)]
        center = inputs.mean(axis=0)
        features = Features(
            center=center, basis=basis / spread(inputs @ basis), levels=levels + m * (not steps)
        )
        design = np.asarray(features(windows, action))
        ridge = Ridge.of(design, change)
        residual = change - design @ ridge.weights
        return cls(steps=steps, rows=rows, features=features, ridge=ridge, residual=residual)

    def blended(self, record: Record, steered: np.ndarray) -> "Arx":
        """Let the weights of this linear model vary over operating points, if that predicts better."""
        windows, action = record.windows(self.rows, self.steps), record.action[self.rows]
        change = (record.next_state - record.state)[np.ix_(self.rows, steered)]
        design, best = np.asarray(self.features(windows, action)), self
        operating, shared = design[:, 1 : 1 + self.features.levels], design.shape[1]
        points, distance = representatives(operating, OPERATING_POINTS)
        for local in sorted({min(count, shared) for count in LOCAL_INPUTS}):
            features = dataclasses.replace(
                self.features, points=operating[points], width=OVERLAP * distance, local=local
            )
            wider = np.asarray(features(windows, action))
            is_shared = np.arange(wider.shape[1]) < shared
            penalties = [np.where(is_shared, self.ridge.penalty.min(), own) for own in LOCAL_PENALTIES]
            ridge = Ridge.of(wider, change, penalties)
            if (NONLINEAR_GAIN * ridge.error < best.ridge.error).any():
                residual = change - wider @ ridge.weights
                best = dataclasses.replace(self, features=features, ridge=ridge, residual=residual)
        return best

    def on(self, record: Record, rows: np.ndarray, steered: np.ndarray) -> "Arx":
        """Return the same model with its residuals on other rows."""
        design = self.features(record.windows(rows, self.steps), record.action[rows])
        change = (record.next_state - record.state)[np.ix_(rows, steered)]
        return dataclasses.replace(self, rows=rows, residual=change - design @ self.ridge.weights)


def best_length(record: Record, longest: int, observed: np.ndarray, steered: np.ndarray) -> int:
    """Return the shortest window that predicts about as well as any."""
    rows, lengths = record.rows(longest, held_out=False), sorted({min(steps, longest) for steps in LENGTHS})
    errors = np.array([Arx.of(record, rows, steps, observed, steered).ridge.error for steps in lengths])
    rounding = 1e-6 * (record.next_state - record.state)[:, steered].var(axis=0)
    return lengths[int((errors <= ABOUT_AS_GOOD * errors.min(axis=0) + rounding).argmax(axis=0).max())]


def representatives(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the points nearest to k-means centres, and the usual distance to a centre."""
    axis = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][0]
    centers = points[np.argsort(points @ axis)[(2 * np.arange(count) + 1) * len(points) // (2 * count)]]
    for _ in range(15):
        apart = (points**2).sum(axis=1)[:, None] - 2 * points @ centers.T + (centers**2).sum(axis=1)
        member = apart.argmin(axis=1)[:, None] == np.arange(count)
        centers = np.where(
            member.any(axis=0)[:, None], member.T @ points / member.sum(axis=0).clip(1)[:, None], centers
        )
    return apart.argmin(axis=0), np.sqrt(apart.min(axis=1).mean().clip(1e-6))
