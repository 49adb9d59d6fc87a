"""Regressions of a log's state changes, rewards and termination, and what they tell about the log."""

import dataclasses
from typing import Generic, TypeVar

import numpy as np
from scipy.sparse.csgraph import connected_components

from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.padding import padded_size
from npalp_jax.data.angles import wrap
from npalp_jax.data.transitions import Transitions
from npalp_jax.model.encoding import Encoding
from npalp_jax.model.fourier import ROWS_PER_FEATURE, FourierRegression, fit_fourier
from npalp_jax.model.termination import TerminationClassifier, fit_termination

DYNAMICS_FEATURES = 256  # every step of every rollout pays for their square
REWARD_FEATURES = 96  # a reward is one output, and is often a simple one
NOISY = 0.03  # a median residual above this share of the output's spread may be noise
NOISY_CLASSIFIER = 1.2  # its absolute error, in rows of the rarer class; one that knows nothing has about 2

# An input matters if shuffling it raises the error by more than both allowances together.
OVERFIT = 0.25  # of the training error, which shuffling even a useless input may raise
OVERFIT_ROWS = 50  # overfitting falls with the rows, so a weak action is allowed only this over their count
LEAST_HARM, LEAST_CLASSIFIER_HARM = 5e-3, 0.2  # of the output's variance; few terminal rows make it noisy
TINY = 1e-12  # for a constant output
SHUFFLED_ROWS = 2000  # bound the cost; a classifier needs all its rare rows

Fitted = TypeVar("Fitted", FourierRegression, TerminationClassifier)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Generic[Fitted]):
    model: Fitted
    inputs: np.ndarray  # [n, p]
    outputs: np.ndarray  # [n, k]

    @property
    def is_classifier(self) -> bool:
        return isinstance(self.model, TerminationClassifier)

    def residual(self, inputs: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.outputs[rows] - self.model(inputs)

    def noisy(self) -> np.ndarray:
        """Tell for each output whether the inputs seem to leave it to chance."""
        residual = abs(self.residual(self.inputs))
        if self.is_classifier:
            return np.array(
                [residual.sum() > NOISY_CLASSIFIER * min(self.outputs.sum(), (1 - self.outputs).sum())]
            )
        return np.median(residual, axis=0) > NOISY * np.sqrt(np.square(self.outputs).mean(axis=0))

    def dependence(self, random: np.random.Generator, overfit: float = OVERFIT) -> np.ndarray:
        """Tell [p, k] whether shuffling an input harms an output's fit more than overfitting explains."""
        rows = random.permutation(len(self.inputs))[: None if self.is_classifier else SHUFFLED_ROWS]
        inputs = self.inputs[rows]
        error, harm = np.square(self.residual(inputs, rows)).mean(axis=0), []
        for column in range(inputs.shape[1]):
            shuffled = inputs.copy()
            shuffled[:, column] = np.roll(inputs[:, column], 1)
            harm.append(np.square(self.residual(shuffled, rows)).mean(axis=0) - error)
        least = (LEAST_CLASSIFIER_HARM if self.is_classifier else LEAST_HARM) * self.outputs.var(
            axis=0
        ) + TINY
        return np.array(harm) > overfit * error + least


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regressions:
    encoding: Encoding
    state: Array  # [n, ...], less its centre
    inputs: np.ndarray  # [n, p]
    nonterminal: np.ndarray  # [n]: the rows that `dynamics` was fitted on
    dynamics: Regression[FourierRegression]  # the change of each state column, over `change_scale`
    change_scale: np.ndarray  # [d]
    reward: "RewardFit"  # of a step that goes on
    terminal_reward: "RewardFit"
    termination: Regression[TerminationClassifier] | None  # from the predicted next state and the action

    @classmethod
    def of(cls, log: Transitions, encoding: Encoding, random: np.random.Generator) -> "Regressions":
        """Fit a checked log that has only valid rows, each with one successor."""
        state, ends = encoding.state.centered(log.state), log.terminal[:, 0]
        inputs = encoding.host_inputs(state, log.action)
        # A terminal row's next state may hold anything.
        nonterminal = ends if ends.all() else ~ends
        reached = log.state if ends.all() else log.next_state[nonterminal, 0]
        change = (reached.astype(float) - log.state[nonterminal]).reshape(len(reached), -1)
        for column, period in encoding.angles:
            change[:, column] = wrap(change[:, column], period)
        scale = np.sqrt(np.square(change).mean(axis=0))
        dynamics = _regression(
            inputs[nonterminal], change / np.where(scale > 0, scale, 1), DYNAMICS_FEATURES, random
        )
        termination = None
        if ends.any():
            expected = as_float(state + (dynamics.model(inputs) * scale).reshape(state.shape))
            after = encoding.host_inputs(expected, log.action)
            classifier = fit_termination(after, ends, encoding.width, random)
            termination = Regression(model=classifier, inputs=after, outputs=ends[:, None].astype(float))
        reward, terminal_reward = (
            RewardFit.of(inputs[rows], log.reward[rows], random) for rows in (~ends, ends)
        )
        return cls(
            encoding=encoding,
            state=state,
            inputs=inputs,
            nonterminal=nonterminal,
            dynamics=dynamics,
            change_scale=scale,
            reward=reward,
            terminal_reward=terminal_reward,
            termination=termination,
        )

    @property
    def _task_fits(self) -> list[Regression]:
        return [
            fit for fit in (self.reward.fit, self.terminal_reward.fit, self.termination) if fit is not None
        ]

    def related_columns(self, random: np.random.Generator) -> np.ndarray:
        """Mark the state columns [d] that a chain of influences joins to action, reward or termination."""
        task = len(self.change_scale)  # the last node, after one for each column
        if self.encoding.reduced:
            return np.ones(task, bool)
        node = np.full(self.inputs.shape[1], task)
        node[: len(self.encoding.columns)] = self.encoding.columns
        edges = np.zeros((task + 1, task + 1), bool)
        np.logical_or.at(edges[:, :task], node, self.dynamics.dependence(random))
        for fit in self._task_fits:
            np.logical_or.at(edges[:, task], node, fit.dependence(random)[:, 0])
        component = connected_components(edges, directed=False)[1]
        return component[:task] == component[task]

    def actions_matter(self, random: np.random.Generator) -> bool:
        """Tell whether the action has any effect that the fits can see."""
        first, overfit = self.encoding.width, min(OVERFIT, OVERFIT_ROWS / len(self.inputs))
        return any(fit.dependence(random, overfit)[first:].any() for fit in (self.dynamics, *self._task_fits))

    def noisy(self, columns: np.ndarray | slice) -> bool:
        """Tell whether these state columns, the rewards or termination seem to be partly chance."""
        return any([*self.dynamics.noisy()[columns], *(fit.noisy()[0] for fit in self._task_fits)])


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardFit:
    least: float
    most: float
    fit: Regression[FourierRegression] | None  # of the reward's standard score; None if it is constant
    mean: float = 0.0
    deviation: float = 0.0

    @classmethod
    def of(cls, inputs: np.ndarray, reward: np.ndarray, random: np.random.Generator) -> "RewardFit":
        reward = reward.astype(float) if len(reward) else np.zeros(1)
        mean, deviation, fit = reward.mean(), reward.std(), None
        if np.ptp(reward) > 0:
            fit = _regression(inputs, (reward[:, None] - mean) / deviation, REWARD_FEATURES, random)
        return cls(least=reward.min(), most=reward.max(), fit=fit, mean=mean, deviation=deviation)


def _regression(
    inputs: np.ndarray, outputs: np.ndarray, features: int, random: np.random.Generator
) -> Regression[FourierRegression]:
    features = min(features, padded_size(len(inputs)) // ROWS_PER_FEATURE)
    return Regression(
        model=fit_fourier(inputs, outputs, features, random, may_grow=True), inputs=inputs, outputs=outputs
    )
