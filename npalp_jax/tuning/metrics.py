"""The metrics that the search tries."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from scipy.linalg import expm

from npalp_jax.metric import Metric
from npalp_jax.model.dataset import Dataset
from npalp_jax.model.fourier import fit_fourier, matrix_power

VALUE_FEATURES = 128  # only the gradients' main directions are needed
POWERS = (0.5, 0.35, 0.75)  # of the gradients' outer product; its root makes the value equally steep all ways
PERTURBATION_SIZES = (0.35, 0.25)  # of the matrix's logarithm: a coarse cycle, then a finer one
MOST_SCALED = 8  # columns in a row, so that a wide state is also mixed


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class NamedMetric:
    name: str
    metric: Metric
    searched: Metric  # the same distance, in the one shape that all candidates share and so compile once
    spread: float  # the root mean square distance of the states from their mean
    matrix: np.ndarray  # its map of the kept standardised columns; empty for a given metric
    ignored_columns: tuple[int, ...] = ()


class MetricProposals:
    """Makes the candidates: the given metric alone, or else linear maps of the standardised state."""

    def __init__(self, dataset: Dataset, given: Metric | None, given_name: str) -> None:
        self._given_name = given_name
        self._dataset, self._given, self._random = dataset, given, dataset.random("metrics")
        self._rounds, self._perturbations = itertools.count(1), itertools.count(1)
        self.learns = False
        if given is None:
            encoding = dataset.encoding
            inputs = encoding.host_inputs(
                encoding.state.centered(dataset.single.state), dataset.single.action
            )
            self._states, self._actions = np.split(inputs, [encoding.width], axis=1)
            self._varies = np.asarray(self._states.any(axis=0))
            related = True if encoding.reduced else dataset.related_columns[encoding.columns]
            self.kept: np.ndarray = self._varies & related if (self._varies & related).any() else self._varies
            self.learns = bool(self.kept.sum() > 1)

    def plain(self) -> list[NamedMetric]:
        """Return the given metric, or the standardised one with and without the unrelated columns."""
        if self._given is not None:
            spread = _spread(np.asarray(self._given.embed(self._dataset.sample.state), float))
            return [
                NamedMetric(
                    name=self._given_name,
                    metric=self._given,
                    searched=self._given,
                    spread=spread,
                    matrix=np.eye(0),
                )
            ]
        encoding, identity = self._dataset.encoding, np.eye(self.kept.sum())
        standardized = NamedMetric(
            name=f"PCA ({len(self.kept)} components)" if encoding.reduced else "standardised",
            metric=encoding.state,
            searched=encoding.state.followed_by(np.eye(len(self.kept))),
            spread=_spread(self._states),
            matrix=identity,
        )
        if (self.kept == self._varies).all():
            return [standardized]
        return [standardized, self.mapping("related-column", identity)]

    def principal(self) -> NamedMetric:
        """Return the paper's choice, the first principal component."""
        states = self._states[:, self.kept]
        return self.mapping("PCA", np.linalg.eigh(states.T @ states)[1][:, -1:])

    def learned(self, q: jax.Array) -> list[NamedMetric]:
        """Stretch the directions in which a smooth fit to the values changes most."""
        inputs, width = np.c_[self._states[:, self.kept], self._actions], self.kept.sum()
        values = np.asarray(q, float)[: len(inputs)]
        inputs, values = inputs[values > -np.inf], values[values > -np.inf]
        regression = fit_fourier(inputs, values[:, None], VALUE_FEATURES, self._random)
        sensitivity, number = regression.sensitivity(inputs)[:width, :width], next(self._rounds)
        return [
            self.mapping(f"learned-{number}{letter}", matrix_power(sensitivity, power))
            for letter, power in zip("abc", POWERS, strict=True)
        ]

    def perturbations(self) -> Iterator[np.ndarray]:
        """Yield small changes, of each column's scale and then of how each two mix, over and over."""
        width = self.kept.sum()
        mixed = self._random.permutation(np.transpose(np.triu_indices(width, 1)))
        scaled = np.repeat(self._random.permutation(width)[:MOST_SCALED, None], 2, axis=1)
        for size in itertools.cycle(PERTURBATION_SIZES):
            for first, second in np.r_[scaled, mixed]:
                change = np.zeros((width, width))
                change[first, second] = change[second, first] = size
                yield change

    def perturbed(self, start: NamedMetric, change: np.ndarray) -> NamedMetric:
        return self.mapping(f"perturbed-{next(self._perturbations)}", expm(change) @ start.matrix)

    def mapping(self, name: str, matrix: np.ndarray) -> NamedMetric:
        """Map the kept columns by a matrix, scaled to keep their spread so that L keeps its meaning."""
        encoding, states = self._dataset.encoding, self._states[:, self.kept]
        spread, whole = _spread(states), np.zeros((len(self.kept),) * 2)
        matrix = matrix * spread / _spread(states @ matrix)
        whole[self.kept, : matrix.shape[1]] = matrix
        ignored = [] if encoding.reduced else np.unique(encoding.columns[self._varies & ~self.kept]).tolist()
        return NamedMetric(
            name=name,
            metric=encoding.state.followed_by(whole[:, : matrix.shape[1]]),
            searched=encoding.state.followed_by(whole),
            spread=spread,
            matrix=matrix,
            ignored_columns=tuple(ignored),
        )


def _spread(points: np.ndarray) -> float:
    return float(np.sqrt(points.var(axis=0).sum())) or 1.0
