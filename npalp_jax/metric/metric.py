"""`Metric`: a centre, an embedding and a norm."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from npalp_jax._util.arrays import (
    Array,
    ArrayInput,
    as_array,
    as_float,
    is_traced,
    namespace,
    subtract_then_cast,
)
from npalp_jax._util.checks import batch_shape, require_finite
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.angles import wrap
from npalp_jax.data.standardization import Scaling, standardize
from npalp_jax.data.transitions import Angles, AnglesLike, checked_angles
from npalp_jax.errors import InputError
from npalp_jax.metric.embeddings import AddNode, Embedding, FileParts, FunctionEmbedding, LinearEmbedding
from npalp_jax.metric.norms import NORMS, checked_norm, distance


@pytree
class Metric:
    """A map k from states to vectors, and the norm that measures their differences.

    k(s) is `function(params, s)`, or else f(s - center) times `weight`, with s flattened. f puts each of
    the a `angles` on a circle: its sine takes its column, and one less its cosine is appended.
    weight is None, a scale per coordinate [d + a], or a matrix [d + a, e]. `Metric()` is Euclidean.

    Make one with `euclidean`, `standardized`, `pca`, `scaled`, `linear` or `from_function`.
    norm is 1, 2 or `math.inf`.

    >>> npalp.Metric.scaled([3.0, 2.0]).distance([[0.0, 0.0]], [[1.0, 2.0]]).tolist()
    [5.0]
    """

    # Only this package reads the fields but `norm`. They stay flat, since checkpoints name them by path.
    center: Array | None = None
    weight: Array | None = None
    params: Any = None
    function: Callable[[Any, jax.Array], jax.Array] | None = static(None)
    norm: float = static(2)
    angles: Angles = static(())

    @classmethod
    def euclidean(cls, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Use the states as they are. `angles` lists columns in radians, or maps columns to their periods."""
        return cls(norm=checked_norm(norm), angles=checked_angles(angles))

    @classmethod
    def scaled(cls, scale: ArrayInput, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Multiply each coordinate by its entry of `scale`."""
        weight = as_float(as_array(scale, "scale")).reshape(-1)
        metric = cls(weight=weight, norm=checked_norm(norm))
        return metric._with(metric._embedding.wrapping(checked_angles(angles)))

    @classmethod
    def linear(cls, matrix: ArrayInput, *, angles: AnglesLike = (), norm: float = 2) -> "Metric":
        """Use k(s) = s @ matrix, for a matrix of shape [d, e], with one more row for each angle."""
        return cls(weight=_checked_matrix(matrix), norm=checked_norm(norm), angles=checked_angles(angles))

    @classmethod
    def from_function(
        cls, function: Callable[[Any, jax.Array], jax.Array], params: Any = None, *, norm: float = 2
    ) -> "Metric":
        """Use k(s) = function(params, s), for a JAX function of one state."""
        return cls(function=function, params=params, norm=checked_norm(norm))

    @classmethod
    def standardized(
        cls, states: ArrayInput, *, valid: ArrayInput | None = None, angles: AnglesLike = (), norm: float = 2
    ) -> "Metric":
        """Give each coordinate unit variance over the valid rows. A constant one gets weight 0."""
        angles = checked_angles(angles)
        mean, scale, _ = standardize(states, valid, angles)
        return cls(center=as_float(mean), weight=as_float(scale), norm=checked_norm(norm), angles=angles)

    @classmethod
    def pca(
        cls,
        states: ArrayInput,
        components: int = 1,
        *,
        valid: ArrayInput | None = None,
        angles: AnglesLike = (),
        norm: float = 2,
    ) -> "Metric":
        """Standardise, as the paper does, then keep the leading principal components."""
        angles = checked_angles(angles)
        mean, scale, scores = standardize(states, valid, angles)
        if not 1 <= components <= len(scale):
            raise InputError(f"components must be from 1 to {len(scale)}, not {components}")
        xp = namespace(scores)
        with jax.default_matmul_precision("highest"):
            axes = xp.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :components]
        weight = as_float(scale[:, None] * axes)
        return cls(center=as_float(mean), weight=weight, norm=checked_norm(norm), angles=angles)

    def followed_by(self, matrix: ArrayInput) -> "Metric":
        """Use k(s) @ matrix, for a matrix [e, any]. The result is still saved and exported whole."""
        with jax.default_matmul_precision("highest"):
            return self._with(self._embedding.followed_by(_checked_matrix(matrix)))

    def embed(self, states: ArrayInput) -> jax.Array:
        """Return k(s) for states [n, ...], as [n, e]."""
        return self.embed_centered(self.centered(as_array(states, "states")))

    def distance(self, states: ArrayInput, others: ArrayInput) -> jax.Array:
        """Return the distance from each of n states to the same row of `others`."""
        return distance(self.embed(states), self.embed(others), self.norm)

    def as_rows(self, states: ArrayInput, shape: tuple[int, ...]) -> tuple[Array, tuple[int, ...]]:
        """Check states of one `shape` with any batch axes. Return them as centred rows, and those axes."""
        states = as_array(states, "states")
        batch = batch_shape(states, shape, "state")
        rows = self.centered(namespace(states).asarray(states).reshape(math.prod(batch), *shape))
        if not is_traced(rows):
            require_finite(rows, "state")
        return rows, batch

    def centered(self, states: Array) -> Array:
        """Subtract the centre from states [n, ...], before they lose digits to the working precision.

        For the same reason, angles on the host are brought to within half a turn of it.
        """
        width, embedding = math.prod(states.shape[1:]), self._embedding
        embedding.require_width(width)
        if self.center is not None and np.shape(self.center)[:1] != (width,):
            raise InputError(
                f"the metric's shape is {np.shape(self.center)}, but states have {width} columns"
            )
        if embedding.angles and isinstance(states, np.ndarray) and not is_traced(self.center):
            flat = states.astype(np.float64).reshape(len(states), width)
            for column, period in embedding.angles:
                center = 0 if self.center is None else float(self.center[column])
                with np.errstate(invalid="ignore"):
                    flat[:, column] = wrap(flat[:, column], period, center=center)
            states = flat.reshape(states.shape)
        if self.center is None:
            return as_float(states)
        return subtract_then_cast(states, self.center.reshape(states.shape[1:]))

    def uncentered(self, centered: Array) -> Array:
        """Undo `centered`, but for whole turns. Host states stay on the host, in their own precision."""
        if self.center is None:
            return centered
        center = self.center.reshape(1, *centered.shape[1:])
        return centered + (np.asarray(center) if isinstance(centered, np.ndarray) else center)

    def embed_centered(self, states: Array) -> jax.Array:
        """Return k(s) [n, e] for what `centered` gives."""
        # Lower precision, the default on GPUs and TPUs, would move points by more than their spacing.
        with jax.default_matmul_precision("highest"):
            return self._embedding.apply(states)

    @property
    def wrapped_angles(self) -> Angles:
        """The columns that this metric is known to wrap, with their periods."""
        return self._embedding.angles

    def relative_to(self, other: "Metric", width: int) -> "Metric":
        """Return the same distance, for states of `width` numbers that `other` has already centred."""
        return dataclasses.replace(self, center=as_float(self.host_center(width) - other.host_center(width)))

    def after_scaling(self, scaling: Scaling, angles: Angles) -> "Metric":
        """Return the same distance, for states that `scaling` has mapped. `angles` are theirs."""
        metric = self._with(self._embedding.rescaled(scaling.factor, angles, inverse=True))
        return dataclasses.replace(metric, center=scaling.apply(self.host_center(len(scaling.origin))))

    def before_scaling(self, scaling: Scaling, angles: Angles) -> "Metric":
        """Undo `after_scaling`."""
        metric = self._with(self._embedding.rescaled(scaling.factor, angles, inverse=False))
        return dataclasses.replace(metric, center=scaling.invert(self.host_center(len(scaling.origin))))

    def host_center(self, width: int) -> np.ndarray:
        """Return the centre [width] in float64."""
        return np.zeros(width) if self.center is None else np.asarray(self.center, np.float64)

    def host_weight(self, width: int) -> np.ndarray | None:
        """Return the scales [d] or matrix [d, e] in float64, if k(s) is s - centre times that."""
        return self._embedding.host_weight(width)

    def to_onnx(self, add: AddNode, state: str, width: int, dtype: np.dtype) -> str:
        """Add the nodes of `embed` to a graph, from the result `state` [batch, width]."""
        if self.center is not None:
            state = add("Sub", state, np.asarray(self.center, dtype))
        return self._embedding.to_onnx(add, state, width, dtype)

    def to_file(self) -> FileParts:
        """Return this metric's part of a policy file."""
        header, arrays = self._embedding.to_file()
        name = next(name for name, norm in NORMS.items() if norm == self.norm)
        return {"norm": name, **header}, ({} if self.center is None else {"center": self.center}) | arrays

    @property
    def _embedding(self) -> Embedding:
        if self.function is not None:
            return FunctionEmbedding(function=self.function, params=self.params)
        return LinearEmbedding(weight=self.weight, angles=self.angles)

    def _with(self, embedding: Embedding) -> "Metric":
        return dataclasses.replace(self, **vars(embedding))


def checked_metric(metric: Metric, states: Array, valid: Array, angles: Angles = ()) -> Metric:
    """Check a metric, and make it wrap the log's `angles`.

    It gets a centre if that changes no distance and saves digits of host data.
    """
    if not isinstance(metric, Metric):
        raise InputError(f"metric must be an npalp.Metric, not {type(metric).__name__}")
    checked_norm(metric.norm)
    for leaf in jax.tree.leaves(metric):
        if not is_traced(leaf):
            require_finite(leaf, "a parameter of the metric")
    metric = metric._with(metric._embedding.wrapping(angles))
    if metric.function is not None or metric.center is not None or is_traced(states, valid):
        return metric
    return dataclasses.replace(metric, center=as_float(np.median(states[valid], axis=0).reshape(-1)))


def _checked_matrix(matrix: ArrayInput) -> Array:
    matrix = as_float(as_array(matrix, "matrix"))
    if matrix.ndim != 2 or matrix.size == 0:
        raise InputError(f"matrix must have shape (state columns, outputs), not {matrix.shape}")
    return matrix
