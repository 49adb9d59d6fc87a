"""Take the units out of a log in float64, so that the search sees the same bits whatever they were.

Rollouts can be chaotic: a change in the last digit of their input may change which trial wins.
"""

import dataclasses
import math

import numpy as np

from npalp_jax.arrays import AnyArray, as_float
from npalp_jax.data.transitions import Transitions
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy


@dataclasses.dataclass(frozen=True)
class _Scale:
    origin: np.ndarray  # [d]
    factor: np.ndarray  # [d]: 0 for a constant column

    @classmethod
    def of(cls, rows: np.ndarray) -> "_Scale":
        varies, rows = Metric.standardized(rows).weight > 0, rows.reshape(len(rows), -1).astype(float)
        return cls(rows.mean(axis=0), varies / np.where(varies, rows.std(axis=0), 1))

    def removed(self, rows: AnyArray) -> np.ndarray:
        with np.errstate(all="ignore"):  # padding may hold anything
            scaled = (np.asarray(rows, float).reshape(-1, len(self.origin)) - self.origin) * self.factor
            return as_float(scaled.astype(np.float32).reshape(np.shape(rows)))


class NoChange:
    """For a search that must keep the log's own units, because a given metric or simulator needs them."""

    reward = 1.0

    def removed_from_log(self, log: Transitions) -> Transitions:
        return log

    def removed_from_policy(self, policy: Policy) -> Policy:
        return policy

    def restored(self, metric: Metric, neighbors: Neighbors) -> tuple[Metric, Neighbors]:
        return metric, neighbors


class Units(NoChange):
    """Those of a checked log's states and rewards, and of its real-valued actions if `of_actions`."""

    def __init__(self, log: Transitions, of_actions: bool) -> None:
        self._angles, self._state = log.notes.angles, _Scale.of(log.state[log.valid])
        for column, period in self._angles:
            self._state.origin[column], self._state.factor[column] = 0, math.tau / period
        self._radians = tuple((column, math.tau) for column, _ in self._angles)
        self._action = (
            _Scale.of(log.action[log.valid]) if of_actions and log.action.dtype.kind == "f" else None
        )
        self.reward = float(abs(log.reward[log.valid].astype(float)).max()) or 1.0

    def removed_from_log(self, log: Transitions) -> Transitions:
        return dataclasses.replace(
            log,
            state=self._state.removed(log.state),
            next_state=self._state.removed(log.next_state),
            action=self._action.removed(log.action) if self._action else log.action,
            reward=_Scale(np.zeros(1), np.array([1 / self.reward])).removed(log.reward),
            notes=dataclasses.replace(log.notes, angles=self._radians),
        )

    def removed_from_policy(self, policy: Policy) -> Policy:
        """Return a policy that acts alike on states without units. Its values keep theirs."""
        factor, metric = self._factor_by_coordinate(), policy.metric
        weight = as_float((np.asarray(metric.weight, float).T / np.where(factor > 0, factor, 1)).T)
        metric = dataclasses.replace(
            metric, center=self._state.removed(metric.center), weight=weight, angles=self._radians
        )
        action = self._action.removed(policy.action) if self._action else policy.action
        return dataclasses.replace(policy, metric=metric, action=action)

    def restored(self, metric: Metric, neighbors: Neighbors) -> tuple[Metric, Neighbors]:
        factor = self._state.factor
        center = as_float(self._state.origin + metric.center / np.where(factor > 0, factor, 1))
        weight = as_float((np.asarray(metric.weight, float).T * self._factor_by_coordinate()).T)
        if self._action and neighbors.action_scale is not None:
            neighbors = dataclasses.replace(
                neighbors, action_scale=neighbors.action_scale * self._action.factor
            )
        return dataclasses.replace(metric, center=center, weight=weight, angles=self._angles), neighbors

    def _factor_by_coordinate(self) -> np.ndarray:
        return np.r_[self._state.factor, [self._state.factor[column] for column, _ in self._angles]]
