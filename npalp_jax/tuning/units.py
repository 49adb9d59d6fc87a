"""Take the units out of a log in float64, so that the search sees the same bits whatever they were.

Rollouts can be chaotic: a change in the last digit of their input may change which trial wins.
"""

import dataclasses
import math

import numpy as np

from npalp_jax.data.standardization import Scaling
from npalp_jax.data.transitions import Angles, Transitions
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class Units:
    """The map from a log's units to the search's. `Units()` keeps the log's."""

    state: Scaling | None = None
    action: Scaling | None = None
    reward: float = 1.0  # one of the search's units, in the log's
    angles: Angles = ()  # the log's

    @classmethod
    def of(cls, log: Transitions, *, scale_actions: bool) -> "Units":
        """Measure a checked log. Only real-valued actions are ever scaled."""
        scale_actions &= log.action.dtype.kind == "f"
        return cls(
            state=Scaling.of(log.state[log.valid], log.notes.angles),
            action=Scaling.of(log.action[log.valid]) if scale_actions else None,
            reward=float(abs(log.reward[log.valid].astype(float)).max()) or 1.0,
            angles=log.notes.angles,
        )

    def scaled_log(self, log: Transitions) -> Transitions:
        if self.state is None:
            return log
        return dataclasses.replace(
            log,
            state=self.state.apply(log.state),
            next_state=self.state.apply(log.next_state),
            action=self.action.apply(log.action) if self.action else log.action,
            reward=Scaling(np.zeros(1), np.array([1 / self.reward])).apply(log.reward),
            notes=dataclasses.replace(log.notes, angles=self._radians),
        )

    def scaled_policy(self, policy: Policy) -> Policy:
        """Return a policy that acts alike in the search's units. Its values keep the log's."""
        if self.state is None:
            return policy
        action = self.action.apply(policy.action) if self.action else policy.action
        metric = policy.metric.after_scaling(self.state, self._radians)
        return dataclasses.replace(policy, metric=metric, action=action)

    def unscaled_metric(self, metric: Metric) -> Metric:
        return metric if self.state is None else metric.before_scaling(self.state, self.angles)

    def unscaled_neighbors(self, neighbors: Neighbors) -> Neighbors:
        if self.action is None or neighbors.action_scale is None:
            return neighbors
        return dataclasses.replace(neighbors, action_scale=neighbors.action_scale * self.action.factor)

    @property
    def _radians(self) -> Angles:
        return tuple((column, math.tau) for column, _ in self.angles)
