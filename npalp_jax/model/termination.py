"""The probability that an episode ends, from a few terminal rows, whose boundary least squares would blur."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree
from npalp_jax.model.fourier import FourierFeatures, fit_fourier

FEATURES = 64  # few, since terminal rows are few
MAX_QUADRATIC_WIDTH = 16  # of the state, for the products of all its pairs to be tried
RIDGES = (1e-2, 1e-4)  # for a soft boundary and a sharp one
INTERCEPT, INPUT_SHRINKAGE = 10, 5  # with the terms so scaled, one ridge suits them all
LEAST_WITNESSES = 2  # terminal rows beyond an edge for it to count as a limit; one may be chance
NEWTON_STEPS = 40  # separable data would never converge
LEAST_CURVATURE = 1e-7  # rows with less are classified for sure, and are left out of the Hessian
LEAST_DECREMENT = 1e-6  # Newton's method has converged


@pytree
class TerminationClassifier:
    """Logistic regression on linear, quadratic or Fourier features, chosen by marginal likelihood."""

    fourier: FourierFeatures | None
    pairs: Array | None  # [2, products]: the inputs that are multiplied
    weights: Array
    limits: Array  # [2, p]: outside this box an episode is sure to end

    def __call__(self, inputs: Array) -> Array:
        """Return the probability [n, 1]."""
        xp = namespace(inputs)
        outside = ((inputs < self.limits[:1]) | (inputs > self.limits[1:])).any(axis=1)
        return xp.where(outside, 1, (1 + xp.tanh(self.terms(inputs) @ self.weights / 2)) / 2)[:, None]

    def terms(self, inputs: Array) -> Array:
        xp = namespace(inputs)
        terms = [xp.full_like(inputs[:, :1], INTERCEPT), inputs / INPUT_SHRINKAGE]
        if self.pairs is not None:
            terms.append(inputs[:, self.pairs[0]] * inputs[:, self.pairs[1]] / INPUT_SHRINKAGE)
        if self.fourier is not None:
            terms.append(self.fourier(inputs))
        return xp.concatenate(terms, axis=1)


def fit_termination(
    inputs: np.ndarray, ended: np.ndarray, states: int, random: np.random.Generator
) -> TerminationClassifier:
    """Fit inputs [n, p], whose first `states` columns are the state's."""
    linear = TerminationClassifier(
        fourier=None, pairs=None, weights=np.zeros(0), limits=_limits(inputs, ended)
    )
    fourier = fit_fourier(inputs, ended[:, None].astype(float), FEATURES, random).features
    models = [linear, dataclasses.replace(linear, fourier=fourier)]
    if states <= MAX_QUADRATIC_WIDTH:
        models.append(dataclasses.replace(linear, pairs=np.array(np.triu_indices(states), np.int32)))
    fits = [_logistic(model, inputs, ended, ridge) for model in models for ridge in RIDGES]
    return min(fits, key=lambda fit: fit.loss).model


def _limits(inputs: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Return the box that no episode left without ending, on the sides where some did end."""
    sides = []
    for signed in (-inputs, inputs):
        edge = signed[~ended].max(axis=0, initial=-np.inf)
        sides.append(np.where((signed[ended] > edge).sum(axis=0) >= LEAST_WITNESSES, edge, np.inf))
    return np.stack([-sides[0], sides[1]])


class _Fit(NamedTuple):
    loss: float  # minus the log marginal likelihood, by Laplace's approximation
    model: TerminationClassifier


def _logistic(model: TerminationClassifier, inputs: np.ndarray, ended: np.ndarray, ridge: float) -> _Fit:
    """Find the model's weights by Newton's method."""
    terms = np.asarray(model.terms(inputs))

    def loss(trial: np.ndarray) -> float:
        odds = terms @ trial
        return (np.logaddexp(0, odds) - ended * odds).sum() + ridge * trial @ trial / 2

    weights = np.zeros(terms.shape[1])
    for _ in range(NEWTON_STEPS):
        probability = expit(terms @ weights)
        curvature = probability * (1 - probability)
        unsure = curvature > LEAST_CURVATURE
        weighted = terms[unsure] * np.sqrt(curvature[unsure, None])
        hessian = weighted.T @ weighted + ridge * np.eye(len(weights))
        gradient = terms.T @ (probability - ended) + ridge * weights
        step, before = np.linalg.solve(hessian, gradient), loss(weights)
        if gradient @ step < LEAST_DECREMENT:
            break
        while loss(weights - step) > before:
            step /= 2
        weights = weights - step
    return _Fit(
        loss(weights) + np.linalg.slogdet(hessian / ridge)[1] / 2, dataclasses.replace(model, weights=weights)
    )
