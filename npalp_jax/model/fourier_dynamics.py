"""Dynamics on Fourier features, which know where they do not know, by KWIK regression."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, as_float, namespace
from npalp_jax._util.padding import pad_rows, padded_size
from npalp_jax._util.pytrees import pytree
from npalp_jax.kwik import regression as kwik
from npalp_jax.model.dynamics import ModelStep
from npalp_jax.model.encoding import Encoding
from npalp_jax.model.fourier import FourierRegression
from npalp_jax.model.invariants import Invariants
from npalp_jax.model.regressions import DYNAMICS_FEATURES, Regressions, RewardFit
from npalp_jax.model.termination import TerminationClassifier

INPUT_BOUND = 1.8  # Fourier features have norm 1 at most, so an input may lie 1.5 times as far out as logged
KNOWN_MARGIN = 1.1  # over the least certain logged row
USUAL_QUANTILE, OUTLIER = 0.99, 4.0  # a row this many times less certain than that quantile sets no threshold
MISFIT = 2  # medians: a larger residual that is not noise belongs to its own state, and is cut to this
LEAST_BOUND = 1e-9  # the learner needs a positive bound even on the weights of a constant column


@pytree
class _Reward:
    regression: FourierRegression | None  # of the standard score; None if the reward is constant
    mean: ArrayLike
    deviation: ArrayLike
    least: ArrayLike
    most: ArrayLike

    @classmethod
    def of(cls, reward: RewardFit) -> "_Reward":
        return cls(
            regression=reward.fit.model if reward.fit else None,
            mean=reward.mean,
            deviation=reward.deviation,
            least=reward.least,
            most=reward.most,
        )

    def __call__(self, inputs: jax.Array) -> jax.Array:
        if self.regression is None:
            return jnp.asarray(self.mean)
        return jnp.clip(self.mean + self.deviation * self.regression(inputs)[:, 0], self.least, self.most)


@pytree
class FourierDynamics:
    """A step is unknown with probability 0 within the KWIK thresholds, rising to 1 at twice them."""

    encoding: Encoding
    change: FourierRegression  # of the state. `learner` replaces its first weights
    learner: kwik.Learner
    input_scale: Array  # for the inputs, which join the Fourier features as the learner's own
    change_scale: Array  # [d]
    residual: Array  # [n, d]: the changes that the model left unexplained, in order of time
    residual_count: Array  # how many of those rows are not padding
    reward: _Reward
    terminal_reward: _Reward
    termination: TerminationClassifier | None
    invariants: Invariants | None

    @classmethod
    def of(cls, fits: Regressions) -> "FourierDynamics":
        change, inputs, size = fits.dynamics.model, fits.inputs, padded_size(len(fits.inputs))
        input_scale = 1 / (np.linalg.norm(inputs, axis=1).max() or 1.0)
        features, rest = _split(change, inputs, input_scale)
        features = pad_rows(features, size)
        # Impute the targets of terminal rows, so that KWIK counts them as covered.
        target = np.asarray(change(inputs))
        target[fits.nonterminal] = fits.dynamics.outputs
        # Bounding the weights by the ridge's own has the ridge's effect.
        bound = np.linalg.norm(change.weights[:DYNAMICS_FEATURES], axis=0) * _feature_norm(change)
        learner = kwik.fit(
            features,
            pad_rows(target - rest, size),
            alpha1=1.0,
            alpha2=1.0,
            input_bound=INPUT_BOUND,
            parameter_bound=bound + LEAST_BOUND,
        )
        logged = jax.tree.map(lambda field: np.asarray(field)[: len(inputs)], kwik.predict(learner, features))
        alpha1, alpha2 = (
            as_float(KNOWN_MARGIN * min(norm.max(), OUTLIER * np.quantile(norm, USUAL_QUANTILE)))
            for norm in (logged.q_norm, logged.v_norm)
        )
        residual = (target - rest - logged.prediction)[fits.nonterminal]
        most = np.where(fits.dynamics.noisy(), np.inf, MISFIT * np.median(abs(residual), axis=0))
        residual = np.clip(residual, -most, most)
        in_float64 = {
            "change": change,
            "input_scale": input_scale,
            "invariants": Invariants.of(fits.state),
            "change_scale": fits.change_scale,
            "residual": pad_rows(residual - residual.mean(axis=0), size),
            "reward": _Reward.of(fits.reward),
            "terminal_reward": _Reward.of(fits.terminal_reward),
            "termination": fits.termination.model if fits.termination else None,
        }
        settings = dataclasses.replace(learner.settings, alpha1=alpha1, alpha2=alpha2)
        return cls(
            encoding=fits.encoding,
            learner=dataclasses.replace(learner, settings=settings),
            residual_count=jax.device_put(np.int32(len(residual))),
            **jax.tree.map(
                lambda leaf: leaf if np.asarray(leaf).dtype == np.int32 else as_float(leaf), in_float64
            ),
        )

    def step(self, state: jax.Array, action: jax.Array, time: jax.Array, noise_seed: jax.Array) -> ModelStep:
        inputs, logged = self.encoding.inputs(state, action)
        features, rest = _split(self.change, inputs, self.input_scale)
        predicted = kwik.predict(self.learner, features)

        def moved(start: jax.Array, change: Array) -> jax.Array:
            return start + (change * self.change_scale[None]).reshape(start.shape)

        expected = moved(state, rest + predicted.prediction)
        ends: Array = jnp.zeros(len(state))
        if self.termination is not None:
            ends = self.termination(self.encoding.inputs(expected, action)[0])[:, 0]
        alpha1, alpha2 = self.learner.thresholds
        excess = jnp.minimum(jnp.maximum(predicted.q_norm / alpha1, predicted.v_norm / alpha2) - 1, 1)
        # Consecutive residuals, so that sensor noise cancels from step to step as it did in the log.
        reached = moved(expected, self.residual[(noise_seed + time) % self.residual_count])
        return ModelStep(
            state=reached if self.invariants is None else self.invariants.project(reached),
            reward=(1 - ends) * self.reward(inputs) + ends * self.terminal_reward(inputs),
            termination=ends,
            unknown=jnp.where(
                predicted.rejected | ~logged, 1, jnp.where(predicted.known, 0, jnp.nan_to_num(excess, nan=1))
            ),
        )


def _split(change: FourierRegression, inputs: Array, input_scale: Array | float) -> tuple[Array, Array]:
    """Return the learner's features, and the part of the change that is left to the trend and the others.

    The learner takes only the first Fourier features, because its cost grows with the square of their number.
    """
    fourier = change.features(inputs)
    rest = change.trend(inputs) + fourier[:, DYNAMICS_FEATURES:] @ change.weights[DYNAMICS_FEATURES:]
    features = [fourier[:, :DYNAMICS_FEATURES] / _feature_norm(change), input_scale * inputs]
    return namespace(inputs).concatenate(features, axis=1), rest


def _feature_norm(change: FourierRegression) -> Array:
    amplitude = change.features.amplitude[:DYNAMICS_FEATURES]
    return namespace(amplitude).linalg.norm(amplitude)
