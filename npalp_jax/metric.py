"""The paper's distance, d(s, s') = |k(s) - k(s')| (its equation 1)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax.arrays import (
    AnyArray,
    as_array,
    as_float,
    is_traced,
    namespace,
    pytree,
    require_finite,
    static,
    subtract_then_cast,
)
from npalp_jax.data.transitions import Angles, AnglesLike, checked_angles
from npalp_jax.errors import InputError

NORMS = (1, 2, math.inf)
# Up to this width each coordinate is its own term, which XLA vectorises far better than a short axis.
MAX_UNROLLED_WIDTH = 64

Coordinates = Sequence[jax.Array] | jax.Array


@pytree
class Metric:
    """A map k from states to vectors, and the norm that measures their differences.

    k(s) is `function(params, s)`, or else f(s - center) times `weight`, with s flattened. f puts each of
    the a `angles` on a circle: its sine takes its column, and one less its cosine is appended.
    weight is None, a scale per coordinate [d + a], or a matrix [d + a, e]. `Metric()` is Euclidean.
    """

    center: AnyArray = None
    weight: AnyArray = None
    params: Any = None
    function: Callable[[Any, jax.Array], jax.Array] | None = static(None)
    norm: float = static(2)
    angles: Angles = static(())

    @classmethod
    def euclidean(cls, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Use the states as they are. `angles` lists columns in radians, or maps columns to their periods."""
        return cls(norm=_checked_norm(norm), angles=checked_angles(angles))

    @classmethod
    def scaled(cls, scale: AnyArray, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Multiply each coordinate by its entry of `scale`."""
        weight = as_float(as_array(scale, "scale")).reshape(-1)
        return cls(weight=weight, norm=_checked_norm(norm))._wrapping(angles)

    @classmethod
    def linear(cls, matrix: AnyArray, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Use k(s) = s @ matrix, for a matrix of shape [d, e], with one more row for each angle."""
        return cls(weight=_checked_matrix(matrix), norm=_checked_norm(norm), angles=checked_angles(angles))

    @classmethod
    def from_function(
        cls, function: Callable[[Any, jax.Array], jax.Array], params: Any = None, *, norm: float = 2
    ) -> "Metric":
        """Use k(s) = function(params, s), for a JAX function of one state."""
        return cls(function=function, params=params, norm=_checked_norm(norm))

    @classmethod
    def standardized(
        cls, states: AnyArray, *, valid: AnyArray = None, angles: AnglesLike = (), norm: float = 2
    ) -> "Metric":
        """Give each coordinate unit variance over the valid rows. A constant one gets weight 0."""
        angles = checked_angles(angles)
        mean, scale, _ = _standardize(states, valid, angles)
        return cls(center=as_float(mean), weight=as_float(scale), norm=_checked_norm(norm), angles=angles)

    @classmethod
    def pca(
        cls,
        states: AnyArray,
        components: int = 1,
        *,
        valid: AnyArray = None,
        angles: AnglesLike = (),
        norm: float = 2,
    ) -> "Metric":
        """Standardise, as the paper does, then keep the leading principal components."""
        angles = checked_angles(angles)
        mean, scale, scores = _standardize(states, valid, angles)
        if not 1 <= components <= len(scale):
            raise InputError(f"components must be from 1 to {len(scale)}, not {components}")
        xp = namespace(scores)
        with jax.default_matmul_precision("highest"):
            axes = xp.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :components]
        weight = as_float(scale[:, None] * axes)
        return cls(center=as_float(mean), weight=weight, norm=_checked_norm(norm), angles=angles)

    def followed_by(self, matrix: AnyArray) -> "Metric":
        """Use k(s) @ matrix, for a matrix [e, any]. The result is still saved and exported whole."""
        if self.function is not None:
            raise InputError("a metric that is a function cannot take a matrix: apply it in the function")
        matrix = _checked_matrix(matrix)
        if self.weight is None:
            return dataclasses.replace(self, weight=matrix)
        weight = as_float(self.weight)
        if weight.shape[-1] != len(matrix):
            raise InputError(f"matrix must have {weight.shape[-1]} rows, not shape {matrix.shape}")
        with jax.default_matmul_precision("highest"):
            weight = weight[:, None] * matrix if weight.ndim == 1 else weight @ matrix
        return dataclasses.replace(self, weight=weight)

    def _wrapping(self, angles: AnglesLike) -> "Metric":
        """Make some columns of a metric with no matrix wrap. Both coordinates of each keep its weight."""
        angles, weight = checked_angles(angles), self.weight
        if angles and weight is not None:
            weight = weight[np.r_[: len(weight), _angle_columns(angles, len(weight))]]
        return dataclasses.replace(self, weight=weight, angles=angles)

    def embed(self, states: AnyArray) -> jax.Array:
        """Return k(s) for states [n, ...], as [n, e]."""
        return self.embed_centered(self.centered(as_array(states, "states")))

    def distance(self, states: AnyArray, others: AnyArray) -> jax.Array:
        """Return the distance from each of n states to the same row of `others`."""
        return distance(self.embed(states), self.embed(others), self.norm)

    def as_rows(self, states: AnyArray, shape: tuple[int, ...]) -> tuple[AnyArray, tuple[int, ...]]:
        """Check states of one `shape` with any batch axes. Return them as centred rows, and those axes."""
        states = as_array(states, "states")
        if shape == (1,) and states.ndim == 0:
            states = states[None]
        batch = states.shape[: max(0, states.ndim - len(shape))]
        if states.shape != batch + shape:
            raise InputError(f"states have shape {states.shape}, but one state has shape {shape}")
        rows = self.centered(namespace(states).asarray(states).reshape(math.prod(batch), *shape))
        if not is_traced(rows):
            require_finite(rows, "state")
        return rows, batch

    def centered(self, states: AnyArray) -> AnyArray:
        """Subtract the centre from states [n, ...], before they lose digits to the working precision.

        For the same reason, angles on the host are brought to within half a turn of it.
        """
        width = math.prod(states.shape[1:])
        columns = _angle_columns(self.angles, width)
        for array, rows in ((self.center, width), (self.weight, width + len(columns))):
            if array is not None and np.shape(array)[:1] != (rows,):
                raise InputError(
                    f"the metric's shape is {np.shape(array)}, but states have {width} columns"
                    + (f" and {len(columns)} more for their angles" if self.angles else "")
                )
        if self.angles and isinstance(states, np.ndarray) and not is_traced(self.center):
            flat = states.astype(np.float64).reshape(len(states), width)
            for column, period in self.angles:
                middle = 0 if self.center is None else float(self.center[column])
                with np.errstate(invalid="ignore"):
                    flat[:, column] -= period * np.round((flat[:, column] - middle) / period)
            states = flat.reshape(states.shape)
        if self.center is None:
            return as_float(states)
        return subtract_then_cast(states, self.center.reshape(states.shape[1:]))

    def embed_centered(self, states: AnyArray) -> jax.Array:
        # Lower precision, the default on GPUs and TPUs, would move points by more than their spacing.
        with jax.default_matmul_precision("highest"):
            if self.function is not None:
                mapped = jax.vmap(functools.partial(self.function, self.params))(states)
                return as_float(mapped.reshape(len(states), -1))
            flat = _on_circles(jnp.reshape(states, (len(states), math.prod(states.shape[1:]))), self.angles)
            if self.weight is None:
                return flat
            weight = as_float(self.weight)
            return flat * weight[None] if weight.ndim == 1 else flat @ weight


def checked_metric(metric: Metric, states: AnyArray, valid: AnyArray, angles: Angles = ()) -> Metric:
    """Check a metric, and make it wrap the log's `angles`.

    It gets a centre if that changes no distance and saves digits of host data.
    """
    if not isinstance(metric, Metric):
        raise InputError(f"metric must be an npalp.Metric, not {type(metric).__name__}")
    _checked_norm(metric.norm)
    for leaf in jax.tree.leaves(metric):
        if not is_traced(leaf):
            require_finite(leaf, "a parameter of the metric")
    if metric.function is None and not set(angles) <= set(metric.angles):
        if metric.angles or np.ndim(metric.weight) == 2:
            raise InputError(
                "the log has angles that the metric does not wrap: make it with angles=data.notes.angles"
            )
        metric = metric._wrapping(angles)
    if metric.function is not None or metric.center is not None or is_traced(states, valid):
        return metric
    return dataclasses.replace(metric, center=as_float(np.median(states[valid], axis=0).reshape(-1)))


def coordinates(points: jax.Array) -> Coordinates:
    """Put points [..., e] in the form that `separation` is fastest on."""
    if points.shape[-1] > MAX_UNROLLED_WIDTH:
        return points
    return [points[..., axis] for axis in range(points.shape[-1])]


def separation(first: Coordinates, second: Coordinates, norm: float) -> jax.Array:
    """Return the norm of the difference, squared for the 2-norm.

    It is taken from coordinate differences: expanding the square would lose three digits or more.
    """
    term = jnp.square if norm == 2 else jnp.abs
    if isinstance(first, jax.Array) and isinstance(second, jax.Array):
        return (jnp.max if norm == math.inf else jnp.sum)(term(first - second), axis=-1)
    terms = [term(a - b) for a, b in zip(first, second, strict=True)]
    return functools.reduce(jnp.maximum if norm == math.inf else jnp.add, terms)


def distance(first: jax.Array, second: jax.Array, norm: float) -> jax.Array:
    """Return the distance between embedded points [..., e]. Its derivative at zero distance is 0."""
    apart = separation(coordinates(first), coordinates(second), norm)
    touching = apart == 0
    apart = jnp.where(touching, 1, apart)
    return jnp.where(touching, 0, jnp.sqrt(apart) if norm == 2 else apart)


def _checked_norm(norm: float) -> float:
    if norm not in NORMS:
        raise InputError(f"norm must be 1, 2 or math.inf, not {norm!r}")
    return norm


def _checked_matrix(matrix: AnyArray) -> AnyArray:
    matrix = as_float(as_array(matrix, "matrix"))
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(f"matrix must have shape (state columns, outputs), not {matrix.shape}")
    return matrix


def _angle_columns(angles: Angles, width: int) -> np.ndarray:
    columns = np.array([column for column, _ in angles], int)
    if (columns >= width).any():
        raise InputError(f"column {columns.max()} cannot be an angle: states have {width} columns")
    return columns


def _on_circles(flat: AnyArray, angles: Angles) -> AnyArray:
    """Map rows [n, d] to [n, d + a]. A circle is one period round, so small differences keep their size."""
    if not angles:
        return flat
    xp = np if isinstance(flat, np.ndarray) else jnp
    columns = list(flat.T)
    for column, period in angles:
        radius = period / math.tau
        turn = columns[column] / radius
        columns[column] = radius * xp.sin(turn)
        columns.append(2 * radius * xp.sin(turn / 2) ** 2)  # 1 - cos, without its cancellation
    return xp.stack(columns, axis=1)


def _standardize(states: AnyArray, valid: AnyArray, angles: Angles) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the mean [d], the inverse deviation [d + a], and scores [n, d + a] that are 0 on padding."""
    states = as_array(states, "states")
    if states.ndim == 0 or states.size == 0:
        raise InputError(f"the data is empty: states have shape {states.shape}")
    valid = np.ones(len(states), bool) if valid is None else as_array(valid, "valid")
    if valid.size != len(states):
        raise InputError(f"valid has shape {valid.shape}, but there are {len(states)} states")
    xp = namespace(states, valid)
    valid = xp.asarray(valid).astype(bool).reshape(-1, 1)
    exact = not jnp.issubdtype(states.dtype, jnp.floating)
    rounding = 0.0 if exact else float(jnp.finfo(states.dtype).eps)
    states = xp.asarray(states).astype(float).reshape(len(states), -1)
    if xp is np:
        if not valid.any():
            raise InputError("the data is empty: no row is valid")
        require_finite(states, "state", valid)

    count, width = valid.sum().astype(float), states.shape[1]

    def average(values: AnyArray) -> AnyArray:
        return xp.where(valid, values, 0).sum(axis=0) / count

    mean = average(states)
    spread = xp.where(valid, states, -np.inf).max(axis=0) - xp.where(valid, states, np.inf).min(axis=0)
    constant = spread <= rounding * abs(mean)
    source = np.r_[:width, _angle_columns(angles, width)]  # the column behind each coordinate
    for column, period in angles:
        turn = xp.where(valid, states[:, column, None], 0) * (math.tau / period)
        middle = xp.arctan2(average(xp.sin(turn)), average(xp.cos(turn))) * (period / math.tau)
        mean = xp.where(np.arange(width) == column, middle, mean)
    deviations = _on_circles(xp.where(valid, states - mean[None], 0), angles)
    if angles:
        deviations = xp.where(valid, deviations - average(deviations)[None], 0)
    variance = average(deviations**2)
    if angles:
        # An angle's two coordinates share one weight, so that its circle stays round.
        variance = xp.where(source[:, None] == source[None], variance[None], 0).sum(axis=1)
        constant = constant[source] | (variance == 0)
    scale = xp.where(constant, 0, 1 / xp.sqrt(xp.where(constant, 1, variance)))
    return mean, scale, deviations * scale[None]
