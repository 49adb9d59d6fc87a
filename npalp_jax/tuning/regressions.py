"""Smooth fits to a log's state changes, rewards and endings, and what they tell about the log."""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
from scipy.sparse.csgraph import connected_components

from npalp_jax.arrays import as_float, padded_size
from npalp_jax.data.transitions import Transitions
from npalp_jax.tuning.coordinates import Coordinates
from npalp_jax.tuning.endings import Endings, fit_endings
from npalp_jax.tuning.smooth import Smooth, fit_smooth

DYNAMICS_WAVES = 256
REWARD_WAVES = 96
NOISY = 0.03  # a median residual above this share of the output's spread may be noise
SHUFFLED_ROWS = 2000
OVERFIT = 0.25  # shuffling a useless input may raise the training error by this share

Fitted = TypeVar("Fitted", Smooth, Endings)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Generic[Fitted]):
    model: Fitted
    inputs: np.ndarray  # [n, p]
    outputs: np.ndarray  # [n, k]

    @property
    def is_event(self) -> bool:
        return isinstance(self.model, Endings)

    def residual(self, inputs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.outputs[rows] - self.model(inputs)

    def noisy(self) -> np.ndarray:
        """Tell for each output whether the inputs seem to leave it to chance."""
        residual = abs(self.residual(self.inputs))
        if self.is_event:
            return np.array([residual.sum() > 1.2 * min(self.outputs.sum(), (1 - self.outputs).sum())])
        return np.median(residual, axis=0) > NOISY * np.sqrt(np.square(self.outputs).mean(axis=0))

    def dependence(self, random: np.random.Generator, overfit: float = OVERFIT) -> np.ndarray:
        """Tell [p, k] whether shuffling an input harms an output's fit more than overfitting explains."""
        rows = random.permutation(len(self.inputs))[: None if self.is_event else SHUFFLED_ROWS]
        inputs = self.inputs[rows]
        error, harm = np.square(self.residual(inputs, rows)).mean(axis=0), []
        for column in range(inputs.shape[1]):
            shuffled = inputs.copy()
            shuffled[:, column] = np.roll(inputs[:, column], 1)
            harm.append(np.square(self.residual(shuffled, rows)).mean(axis=0) - error)
        least = (0.2 if self.is_event else 5e-3) * self.outputs.var(axis=0) + 1e-12
        return np.array(harm) > overfit * error + least


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regressions:
    coordinates: Coordinates
    state: np.ndarray  # [n, ...], less its centre
    inputs: np.ndarray  # [n, p]
    moves: np.ndarray  # [n]: the rows that `dynamics` was fitted on
    dynamics: Regression[Smooth]  # the change of each state column, over `change_scale`
    change_scale: np.ndarray  # [d]
    rewards: tuple["Rewards", "Rewards"]  # of a step that goes on, and of one that ends its episode
    ending: Regression[Endings] | None  # from the predicted next state and the action

    @classmethod
    def of(cls, log: Transitions, coordinates: Coordinates, random: np.random.Generator) -> "Regressions":
        """Fit a checked log that has only valid rows, each with one successor."""
        state, ends = coordinates.state.centered(log.state), log.terminal[:, 0]
        inputs = coordinates.logged_inputs(state, log.action)
        # A terminal row's next state may hold anything.
        moves = ends if ends.all() else ~ends
        reached = log.state if ends.all() else log.next_state[moves, 0]
        change = (reached.astype(float) - log.state[moves]).reshape(len(reached), -1)
        for column, period in coordinates.state.angles:
            change[:, column] -= period * np.round(change[:, column] / period)
        scale = np.sqrt(np.square(change).mean(axis=0))
        dynamics = _regression(inputs[moves], change / np.where(scale > 0, scale, 1), DYNAMICS_WAVES, random)
        ending = None
        if ends.any():
            expected = as_float(state + (dynamics.model(inputs) * scale).reshape(state.shape))
            after = coordinates.logged_inputs(expected, log.action)
            endings = fit_endings(after, ends, coordinates.width, random)
            ending = Regression(model=endings, inputs=after, outputs=ends[:, None].astype(float))
        going_on, last = (Rewards.of(inputs[rows], log.reward[rows], random) for rows in (~ends, ends))
        return cls(
            coordinates=coordinates,
            state=state,
            inputs=inputs,
            moves=moves,
            dynamics=dynamics,
            change_scale=scale,
            rewards=(going_on, last),
            ending=ending,
        )

    @property
    def _of_the_task(self) -> list[Regression]:
        return [fit for fit in (*(rewards.fit for rewards in self.rewards), self.ending) if fit is not None]

    def related_columns(self, random: np.random.Generator) -> np.ndarray:
        """Mark the state columns [d] that a chain of influences joins to the actions, rewards or endings."""
        task = len(self.change_scale)  # the last node, after one for each column
        if self.coordinates.reduced:
            return np.ones(task, bool)
        node = np.full(self.inputs.shape[1], task)
        node[: len(self.coordinates.columns)] = self.coordinates.columns
        edges = np.zeros((task + 1, task + 1), bool)
        np.logical_or.at(edges[:, :task], node, self.dynamics.dependence(random))
        for fit in self._of_the_task:
            np.logical_or.at(edges[:, task], node, fit.dependence(random)[:, 0])
        component = connected_components(edges, directed=False)[1]
        return component[:task] == component[task]

    def actions_matter(self, random: np.random.Generator) -> bool:
        """Tell whether the action has any effect that the fits can see."""
        first, overfit = self.coordinates.width, min(OVERFIT, 50 / len(self.inputs))
        return any(
            fit.dependence(random, overfit)[first:].any() for fit in (self.dynamics, *self._of_the_task)
        )

    def noisy(self, columns: np.ndarray | slice) -> bool:
        """Tell whether these state columns, the rewards or the endings seem to be partly chance."""
        return any([*self.dynamics.noisy()[columns], *(fit.noisy()[0] for fit in self._of_the_task)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rewards:
    least: float
    most: float
    fit: Regression[Smooth] | None  # of the reward's standard score; None if it is constant
    mean: float = 0.0
    deviation: float = 0.0

    @classmethod
    def of(cls, inputs: np.ndarray, reward: np.ndarray, random: np.random.Generator) -> "Rewards":
        reward = reward.astype(float) if len(reward) else np.zeros(1)
        mean, deviation, fit = reward.mean(), reward.std(), None
        if np.ptp(reward) > 0:
            fit = _regression(inputs, (reward[:, None] - mean) / deviation, REWARD_WAVES, random)
        return cls(least=reward.min(), most=reward.max(), fit=fit, mean=mean, deviation=deviation)


def _regression(
    inputs: np.ndarray, outputs: np.ndarray, waves: int, random: np.random.Generator
) -> Regression[Smooth]:
    waves = min(waves, padded_size(len(inputs)) // 4)
    return Regression(
        model=fit_smooth(inputs, outputs, waves, random, may_grow=True), inputs=inputs, outputs=outputs
    )
