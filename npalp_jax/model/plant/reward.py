"""A plant's reward as a sum of curves, each of one error, level or move, and the targets that it implies."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree
from npalp_jax.model.plant.record import Record

FIT_ROWS = 3000
KNOTS = (0.0, 0.3, 0.6, 0.85)  # quantiles of the distance from a curve's centre
MOST_CURVES = 16
LEAST_GAIN, LEAST_SHARE = 0.03, 2e-4  # of the remaining and of the whole variance, that a curve must explain
CENTERS = 33  # tried at each of three magnifications
PLAIN = 0.97  # the share of the variance that errors explain in a reward that only tracks


class Target(NamedTuple):
    """The reward is highest where a column equals a setpoint's column, or else a constant."""

    column: int
    setpoint: int | None
    value: float


@pytree
class Reward:
    """Takes the observation, the action, its move and the next observation, side by side."""

    direction: Array  # [2 d + 2 m, c]
    center: Array  # [c]
    knots: Array  # [c, K]
    weights: Array  # [c (2 K + 2)]
    constant: Array
    most: Array  # the best logged reward, which no curve may promise to beat

    def __call__(self, inputs: Array) -> Array:
        features = _features(inputs @ self.direction - self.center[None], self.knots)
        return namespace(features).minimum(features @ self.weights + self.constant, self.most)


def _features(offset: Array, knots: Array) -> Array:
    """Return hinges and a square on either side of each centre."""
    xp = namespace(offset)
    sides = xp.stack([offset, -offset], axis=2)[..., None]
    hinges = xp.maximum(sides - knots[None, :, None], 0)
    return xp.concatenate([hinges, hinges[..., :1] ** 2], axis=3).reshape(len(offset), -1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Curve:
    direction: np.ndarray
    column: int | None = None  # of the observation, if the curve may have a target for it
    setpoint: int | None = None
    center: float | None = 0.0  # None until it has been searched for


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardFit:
    model: Reward
    targets: tuple[Target, ...]
    unexplained: float  # a share of the variance
    only_tracks: bool

    @classmethod
    def of(cls, record: Record, rows: np.ndarray, pairs: list[tuple[int, int]]) -> "RewardFit":
        """Add the curve that explains most, until none helps. `pairs` may be a column and its setpoint."""
        rows = rows[:: -(-len(rows) // FIT_ROWS)]
        last = record.action[rows - (record.age[rows] > 0)]
        inputs = np.c_[
            record.state[rows], record.action[rows], record.action[rows] - last, record.next_state[rows]
        ]
        reward, candidates = record.reward[rows], _candidates(record, pairs)
        chosen: list[_Curve] = []
        left, whole = reward - reward.mean(), reward.var() + 1e-300
        while candidates and len(chosen) < MOST_CURVES:
            tried = [_centered(curve, inputs, left, 1) for curve in candidates]
            # Errors from a setpoint come first, and win a near tie.
            errors = np.array([_fit([curve], inputs, left)[1].var() for curve in tried])
            best = int(np.argmax(errors <= errors.min() + 1e-3 * left.var()))
            extended = [*chosen, tried[best]]
            for place in 2 * [k for k, curve in enumerate(extended) if curve.setpoint is None]:
                others = _fit(extended, inputs, reward)[1] + _part(extended, place, inputs, reward)
                extended[place] = _centered(
                    dataclasses.replace(extended[place], center=None), inputs, others, 3
                )
            rest = _fit(extended, inputs, reward)[1]
            if left.var() - rest.var() < max(LEAST_GAIN * left.var(), LEAST_SHARE * whole):
                break
            chosen, left = extended, rest
            del candidates[best]
        for curve in list(chosen):  # one that only stood in for a later one
            fewer = [other for other in chosen if other is not curve]
            if _fit(fewer, inputs, reward)[1].var() < left.var() + LEAST_SHARE * whole:
                chosen = fewer
        peaks = [(curve, _target(chosen, place, inputs, reward)) for place, curve in enumerate(chosen)]
        tracking = [curve for curve, target in peaks if target]
        return cls(
            model=_fit(chosen, inputs, reward)[0],
            targets=tuple({target.column: target for _, target in reversed(peaks) if target}.values())[::-1],
            unexplained=float(left.var() / whole),
            only_tracks=bool(_fit(tracking, inputs, reward)[1].var() < (1 - PLAIN) * whole),
        )


def _candidates(record: Record, pairs: list[tuple[int, int]]) -> list[_Curve]:
    d, m = record.widths
    now, acted, after = np.split(np.eye(2 * d + 2 * m), [d, d + 2 * m])
    curves = [
        _Curve(direction=measured[column] - wanted[setpoint], column=column, setpoint=setpoint)
        for column, setpoint in pairs
        for measured, wanted in ((after, now), (now, now), (after, after))
    ]
    levels = itertools.product((after, now), range(d))
    curves += [_Curve(direction=when[column], column=column, center=None) for when, column in levels]
    return curves + [_Curve(direction=direction, center=None) for direction in acted]


def _centered(curve: _Curve, inputs: np.ndarray, reward: np.ndarray, magnifications: int) -> _Curve:
    """Put the curve's centre at the kink that explains most, if it has none yet."""
    if curve.center is not None:
        return curve
    values = inputs @ curve.direction
    smooth = np.linalg.qr(np.vander(values - values.mean(), 3))[0]
    (low, high), center = np.quantile(values, [0.01, 0.99]), 0.0
    for _ in range(magnifications):
        centers = np.linspace(low, high, CENTERS)
        kinks = abs(values[:, None] - centers)
        kinks -= smooth @ (smooth.T @ kinks)
        center = centers[((reward @ kinks) ** 2 / ((kinks**2).sum(axis=0) + 1e-300)).argmax()]
        low, high = center - (centers[1] - low), center + (centers[1] - low)
    return dataclasses.replace(curve, center=float(center))


def _fit(curves: list[_Curve], inputs: np.ndarray, reward: np.ndarray) -> tuple[Reward, np.ndarray]:
    """Return the least-squares model, and what it leaves."""
    curves = curves or [_Curve(direction=np.zeros(inputs.shape[1]))]
    direction, center = np.stack([c.direction for c in curves], 1), np.array([c.center for c in curves])
    offset = inputs @ direction - center
    size = abs(offset).mean(axis=0) + (abs(offset).max(axis=0) == 0)
    knots = np.quantile(abs(offset) / size, KNOTS, axis=0).T * (np.array(KNOTS) > 0)
    features = _features(offset / size, knots)
    centered = features - features.mean(axis=0)
    weights = np.linalg.solve(centered.T @ centered + 1e-6 * np.eye(centered.shape[1]), centered.T @ reward)
    model = Reward(
        direction=direction / size,
        center=center / size,
        knots=knots,
        weights=weights,
        constant=np.asarray(reward.mean() - features.mean(axis=0) @ weights),
        most=np.asarray(reward.max()),
    )
    return model, reward - reward.mean() - centered @ weights


def _part(curves: list[_Curve], place: int, inputs: np.ndarray, reward: np.ndarray) -> np.ndarray:
    """Return what one curve adds to each row's reward."""
    model = _fit(curves, inputs, reward)[0]
    features = _features(inputs @ model.direction - model.center, model.knots) * model.weights
    return np.asarray(features).reshape(len(inputs), len(curves), -1)[:, place].sum(axis=1)


def _target(curves: list[_Curve], place: int, inputs: np.ndarray, reward: np.ndarray) -> Target | None:
    """Return the top of a curve that falls on both sides."""
    curve, part = curves[place], _part(curves, place, inputs, reward)
    values = inputs @ curve.direction
    sides = part[values <= np.quantile(values, 0.02)].mean(), part[values >= np.quantile(values, 0.98)].mean()
    if curve.column is None or part.max() - max(sides) <= 0.02 * np.ptp(part):
        return None
    top = float(np.median(values[part >= part.max() - 1e-3 * np.ptp(part)]))
    if curve.setpoint is None:
        return Target(curve.column, None, top)
    # A reward that is flat within a band peaks anywhere in it.
    return Target(curve.column, curve.setpoint, 0.0) if abs(top) < values.std() else None
