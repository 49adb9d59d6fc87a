"""Regression on random Fourier features that learns which directions of its input matter.

Each pass stretches the input by the mean outer product of the last pass's gradients.
Fitting runs on the host in float64: it takes less time than compiling would.
"""

import dataclasses

import numpy as np

from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.trigonometry import sine_and_cosine

PASSES = 3  # the first is isotropic, and each later one costs a whole fit
FREQUENCIES = (1.0, 5.0)  # the range of the features' frequencies, for an input of unit spread
BANDWIDTHS = (0.3, 0.55, 1.0)  # multiply them: the middle one while directions are learned, then the best
RIDGES = 10.0 ** np.arange(-4, 4.1, 0.5)  # one decomposition scores them all, so the grid can be wide
LINEAR_SCALE = 30.0  # makes the linear terms all but free of the ridge
DEGREE_COST = 1.5  # logged rows are not independent, so cross-validation charges a degree of freedom extra
LEAST_FREE_SHARE = 1e-3  # of the rows' degrees of freedom, which keeps a saturated fit's error finite
LEAST_ERROR = 1e-10  # of the outputs' sum of squares; a smaller residual is rounding, and may be negative
TINY = 1e-30  # keeps the logarithm of a constant output's error finite
GRADIENT_ROWS, GRADIENT_OUTPUTS = 2000, 8  # bound the cost of the gradients' outer product

# A fit that leaves a systematic error is tried again with more features.
GROWTH = 4  # one large step, since each size is a fit and a compilation of its own
GROWN_BANDWIDTH = 1.3  # more features can resolve finer detail
ROWS_PER_FEATURE = 4  # with fewer, the features would fit noise
SMALL_ERROR = 1e-3  # of the mean square: not worth the slower rollouts
CLEAR_GAIN = 2  # the factor by which features must cut an error to have found structure


@pytree
class FourierFeatures:
    """Axis letters: p inputs, F features, k outputs."""

    frequency: Array  # [p, F]
    phase: Array  # [F]
    amplitude: Array  # [F]: of norm 1

    def __call__(self, inputs: Array) -> Array:
        angles = self.angles(inputs)
        return self.amplitude[None] * (
            np.cos(angles) if isinstance(angles, np.ndarray) else sine_and_cosine(angles)[1]
        )

    def angles(self, inputs: Array) -> Array:
        return as_float(inputs) @ self.frequency + self.phase[None]


@pytree
class FourierRegression:
    """f(x) = constant + x @ linear + features(x) @ weights."""

    features: FourierFeatures
    constant: Array  # [k]
    linear: Array  # [p, k]
    weights: Array  # [F, k]

    def __call__(self, inputs: Array) -> Array:
        return self.trend(inputs) + self.features(inputs) @ self.weights

    def trend(self, inputs: Array) -> Array:
        return self.constant[None] + inputs @ self.linear

    def sensitivity(
        self, inputs: np.ndarray, output_scale: np.ndarray | float = 1.0, trend: bool = True
    ) -> np.ndarray:
        """Return the mean outer product [p, p] of the gradients, summed over the scaled outputs."""
        inputs = inputs[:: -(-len(inputs) // GRADIENT_ROWS)]
        terms = np.concatenate([trend * self.linear, self.weights]) * output_scale
        directions, sizes, _ = np.linalg.svd(terms, full_matrices=False)
        slopes = -self.features.amplitude * np.sin(self.features.angles(inputs))
        total = np.zeros((inputs.shape[1],) * 2)
        for output in (directions * sizes).T[:GRADIENT_OUTPUTS]:
            linear, weights = np.split(output, [len(total)])
            gradients = linear + slopes @ (self.features.frequency * weights).T
            total += gradients.T @ gradients
        return total / len(inputs)


@dataclasses.dataclass(frozen=True)
class _Fit:
    regression: FourierRegression
    stretch: np.ndarray
    bandwidth: float
    error: np.ndarray  # [k]: by generalised cross-validation
    linear_error: np.ndarray  # the same without the features

    def loss(self) -> float:
        return np.log(self.error / self.linear_error).sum()


def fit_fourier(
    inputs: np.ndarray,
    outputs: np.ndarray,
    count: int,
    random: np.random.Generator,
    *,
    may_grow: bool = False,
) -> FourierRegression:
    """Fit outputs [n, k] on standardised inputs [n, p] with `count` features, and cross-validated ridges.

    may_grow: take `GROWTH` times as many features if a large error remains and they cut it.
    """
    drawn = _random_features(inputs.shape[1], count, random)
    fits = [_ridge(drawn, np.eye(inputs.shape[1]), BANDWIDTHS[1], inputs, outputs)]
    for _ in range(PASSES - 1):
        last = fits[-1]
        # An output counts as far as the features predict it, so pure noise steers nothing.
        gain = np.sqrt(np.maximum(1 - last.error / last.linear_error, 0) / last.linear_error)
        stretch = matrix_power(last.regression.sensitivity(inputs, gain, trend=False), 0.5)
        fits.append(_ridge(drawn, stretch, BANDWIDTHS[1], inputs, outputs))
    stretch = min(fits, key=_Fit.loss).stretch
    fits += [_ridge(drawn, stretch, bandwidth, inputs, outputs) for bandwidth in BANDWIDTHS[::2]]
    best = min(fits, key=_Fit.loss)
    # Where the features already gain much, what is left is more likely misfit than noise.
    misfit = (best.error > SMALL_ERROR * np.square(outputs).mean(axis=0)) & (
        best.error < best.linear_error / CLEAR_GAIN
    )
    if may_grow and misfit.any() and len(inputs) >= ROWS_PER_FEATURE * GROWTH * count:
        drawn = _random_features(inputs.shape[1], GROWTH * count, random)
        grown = _ridge(drawn, best.stretch, GROWN_BANDWIDTH * best.bandwidth, inputs, outputs)
        if (grown.error < best.error / CLEAR_GAIN)[misfit].any():
            return grown.regression
    return best.regression


def _random_features(inputs: int, count: int, random: np.random.Generator) -> FourierFeatures:
    scale = random.permutation(np.geomspace(*FREQUENCIES, count))  # so that the first few are a fair sample
    return FourierFeatures(
        frequency=random.normal(size=(inputs, count)) * scale,
        phase=as_float(random.uniform(0, 2 * np.pi, count)),
        amplitude=as_float(1 / scale / np.linalg.norm(1 / scale)),
    )


def matrix_power(matrix: np.ndarray, power: float) -> np.ndarray:
    """Raise a positive semi-definite matrix to a power, with its largest eigenvalue scaled to 1."""
    values, vectors = np.linalg.eigh(matrix)
    if values[-1] <= 0:
        return np.eye(len(matrix))
    return (vectors * (np.maximum(values, 0) / values[-1]) ** power) @ vectors.T


def _design(features: FourierFeatures, inputs: np.ndarray) -> np.ndarray:
    return np.c_[np.full(len(inputs), LINEAR_SCALE), LINEAR_SCALE * inputs, features(inputs)].astype(float)


def _from_design(features: FourierFeatures, coefficients: np.ndarray) -> FourierRegression:
    constant, linear, weights = np.split(coefficients, [1, 1 + len(features.frequency)])
    return FourierRegression(
        features=features, constant=LINEAR_SCALE * constant[0], linear=LINEAR_SCALE * linear, weights=weights
    )


def _ridge(
    drawn: FourierFeatures, stretch: np.ndarray, bandwidth: float, inputs: np.ndarray, outputs: np.ndarray
) -> _Fit:
    spread = np.sqrt(np.square(inputs @ stretch).sum(axis=1).mean()) or 1.0
    features = dataclasses.replace(drawn, frequency=as_float(bandwidth / spread * stretch @ drawn.frequency))
    design, rows = _design(features, inputs), len(inputs)
    mean = outputs.mean(axis=0)
    gram, moment = design.T @ design, design.T @ (outputs - mean)
    total = np.square(outputs - mean).sum(axis=0)

    def best(columns: int) -> tuple[np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(gram[:columns, :columns])
        values, projected = np.maximum(values, 0), vectors.T @ moment[:columns]
        inverse = 1 / (values + RIDGES[:, None])
        squares = np.maximum(
            total - (inverse * (2 - values * inverse)) @ projected**2, LEAST_ERROR * total + TINY
        )
        free = np.maximum(
            1 - DEGREE_COST * (values * inverse).sum(axis=1, keepdims=True) / rows, LEAST_FREE_SHARE
        )
        error = squares / rows / free**2
        return vectors @ (inverse[error.argmin(axis=0)].T * projected), error.min(axis=0)

    coefficients, error = best(design.shape[1])
    coefficients[0] += mean / LINEAR_SCALE
    return _Fit(_from_design(features, coefficients), stretch, bandwidth, error, best(1 + inputs.shape[1])[1])
