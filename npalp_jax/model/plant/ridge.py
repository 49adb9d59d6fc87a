"""Ridge regression, with the penalty chosen on held-out blocks of time."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.linalg

from npalp_jax.model.plant.record import FOLDS, standard_scores

PENALTIES = (1e-4, 1e-2, 1.0, 10.0, 100.0, 1000.0)  # on standardised inputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ridge:
    """Each of k targets has its own penalties, for p inputs."""

    weights: np.ndarray  # [p, k]
    error: np.ndarray  # [k]: the held-out mean square
    penalty: np.ndarray  # [k, p]
    gram: np.ndarray

    @classmethod
    def of(
        cls, inputs: np.ndarray, targets: np.ndarray, penalties: Sequence[float | np.ndarray] = PENALTIES
    ) -> "Ridge":
        folds = list(zip(np.array_split(inputs, FOLDS), np.array_split(targets, FOLDS), strict=True))
        grams, moments = [x.T @ x for x, _ in folds], [x.T @ y for x, y in folds]
        gram, moment = np.sum(grams, axis=0), np.sum(moments, axis=0)
        options = np.array([np.broadcast_to(penalty, len(gram)) for penalty in penalties])
        errors = np.zeros((len(options), targets.shape[1]))
        for error, penalty in zip(errors, options, strict=True):
            for (x, y), own_gram, own_moment in zip(folds, grams, moments, strict=True):
                weights = scipy.linalg.cho_solve(_factor(gram - own_gram, penalty), moment - own_moment)
                error += ((x @ weights - y) ** 2).sum(axis=0) / len(inputs)
        best = options[errors.argmin(axis=0)]
        each = [scipy.linalg.cho_solve(_factor(gram, own), m) for own, m in zip(best, moment.T, strict=True)]
        return cls(weights=np.stack(each, axis=1), error=errors.min(axis=0), penalty=best, gram=gram)

    def draws(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw weights [count, p, k] from the posterior. They differ most where the log says least."""
        noise = [
            scipy.linalg.solve_triangular(
                _factor(self.gram, own)[0], random.normal(size=(len(own), count // 2))
            )
            for own in self.penalty
        ]
        change = np.stack(noise).T * np.sqrt(self.error)
        return self.weights + np.concatenate([change, -change])


def _factor(gram: np.ndarray, penalty: np.ndarray) -> tuple[np.ndarray, bool]:
    return scipy.linalg.cho_factor(gram + np.diag(penalty), check_finite=False)


def held_out_error(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Return the share of each target's variance that these blocks of inputs leave unexplained."""
    scores = np.c_[standard_scores(np.concatenate(inputs, axis=1)), np.ones(len(targets))]
    return Ridge.of(scores, standard_scores(targets)).error + 1e-12
