"""The kinds of map from centred states to points. Each knows how it is applied, saved and exported."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, as_float
from npalp_jax.data.angles import on_circles, source_columns
from npalp_jax.data.transitions import Angles, checked_angles
from npalp_jax.errors import InputError

# Adds an ONNX node of a kind, on results' names or arrays of constants, and returns its result's name.
AddNode = Callable[..., str]
FileParts = tuple[dict[str, Any], dict[str, Array]]  # entries of a policy file's header, and its arrays


@dataclasses.dataclass(frozen=True, kw_only=True)
class LinearEmbedding:
    """f(s) times `weight`, where f puts each angle on a circle: see `on_circles`."""

    weight: Array | None  # a scale per coordinate [d + a], or a matrix [d + a, e]
    angles: Angles

    def apply(self, centered: Array) -> jax.Array:
        """Return the points [n, e] of states [n, ...]."""
        flat = jnp.reshape(centered, (len(centered), math.prod(centered.shape[1:])))
        flat = on_circles(flat, self.angles)
        if self.weight is None:
            return flat
        weight = as_float(self.weight)
        return flat * weight[None] if weight.ndim == 1 else flat @ weight

    def require_width(self, width: int) -> None:
        """Raise unless this takes states of so many numbers."""
        coordinates = len(source_columns(self.angles, width))
        if self.weight is not None and np.shape(self.weight)[:1] != (coordinates,):
            raise InputError(
                f"the metric's shape is {np.shape(self.weight)}, but states have {width} columns"
                + (f" and {len(self.angles)} more for their angles" if self.angles else "")
            )

    def followed_by(self, matrix: Array) -> "LinearEmbedding":
        if self.weight is None:
            return dataclasses.replace(self, weight=matrix)
        weight = as_float(self.weight)
        if weight.shape[-1] != len(matrix):
            raise InputError(f"matrix must have {weight.shape[-1]} rows, not shape {matrix.shape}")
        weight = weight[:, None] * matrix if weight.ndim == 1 else weight @ matrix
        return dataclasses.replace(self, weight=weight)

    def wrapping(self, angles: Angles) -> "LinearEmbedding":
        """Make these columns wrap, if they do not yet. Both coordinates of each keep its weight."""
        if set(angles) <= set(self.angles):
            return self
        if self.angles or (self.weight is not None and np.ndim(self.weight) == 2):
            raise InputError(
                "the log has angles that the metric does not wrap: make it with angles=data.notes.angles"
            )
        weight = None if self.weight is None else self.weight[source_columns(angles, len(self.weight))]
        return LinearEmbedding(weight=weight, angles=angles)

    def rescaled(self, factor: np.ndarray, angles: Angles, *, inverse: bool) -> "LinearEmbedding":
        """Return the map that first multiplies each column by `factor` [d], or divides if `inverse`."""
        factor, weight = factor[source_columns(angles, len(factor))], np.asarray(self.weight, float).T
        weight = weight / np.where(factor > 0, factor, 1) if inverse else weight * factor
        return LinearEmbedding(weight=as_float(weight.T), angles=angles)

    def host_weight(self, width: int) -> np.ndarray | None:
        """Return the weight in float64 if it is the whole map, so that NumPy can apply it."""
        if self.angles:
            return None
        return np.ones(width) if self.weight is None else np.asarray(self.weight, np.float64)

    def to_onnx(self, add: AddNode, point: str, width: int, dtype: np.dtype) -> str:
        """Add the nodes of `apply`, from the result `point` [batch, width]."""
        if self.angles:
            columns = source_columns(self.angles, width)[width:]
            radius = np.array([period / math.tau for _, period in self.angles], dtype)
            angle = add("Gather", point, columns, axis=1)
            sine = add("Mul", add("Sin", add("Div", angle, radius)), radius)
            half = add("Sin", add("Div", angle, 2 * radius))
            versine = add("Mul", add("Mul", half, half), 2 * radius)
            order = np.r_[:width, width + len(columns) : width + 2 * len(columns)]
            order[columns] = width + np.arange(len(columns))
            point = add("Gather", add("Concat", point, sine, versine, axis=1), order, axis=1)
        if self.weight is not None:
            point = add("Mul" if self.weight.ndim == 1 else "MatMul", point, np.asarray(self.weight, dtype))
        return point

    def to_file(self) -> FileParts:
        arrays = {} if self.weight is None else {"weight": self.weight}
        return {"metric_is_function": False, "angles": self.angles}, arrays

    @classmethod
    def from_file(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], width: int, embedded: int
    ) -> "LinearEmbedding":
        """Undo `to_file`. Raises `ValueError` unless the map is from `width` numbers to `embedded` ones."""
        angles, weight = checked_angles(header["angles"]), arrays.get("weight")
        inputs = len(source_columns(angles, width))
        shape = (inputs,) if weight is None else weight.shape
        if shape != (inputs, embedded) and not shape == (inputs,) == (embedded,):
            raise ValueError("its arrays do not fit together")
        return cls(weight=None if weight is None else jax.device_put(as_float(weight)), angles=angles)

    def point_shift(self, shift: np.ndarray) -> np.ndarray:
        """Return how far points move [e] when centred states move by a small `shift` [d]."""
        shift = np.pad(shift, (0, len(self.angles)))
        weight = np.ones(len(shift)) if self.weight is None else np.asarray(self.weight)
        return shift @ weight if weight.ndim == 2 else shift * weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionEmbedding:
    """`function(params, s)`, for a JAX function of one state. It is code, which no file can hold."""

    function: Callable[[Any, jax.Array], jax.Array]
    params: Any

    angles: ClassVar[Angles] = ()  # the function does its own wrapping

    def apply(self, centered: Array) -> jax.Array:
        points = jax.vmap(functools.partial(self.function, self.params))(jnp.asarray(centered))
        return as_float(points.reshape(len(centered), -1))

    def require_width(self, width: int) -> None:
        """Only calling the function can tell."""

    def followed_by(self, matrix: Array) -> "FunctionEmbedding":
        raise InputError("a metric that is a function cannot take a matrix: apply it in the function")

    def wrapping(self, angles: Angles) -> "FunctionEmbedding":
        return self

    def rescaled(self, factor: np.ndarray, angles: Angles, *, inverse: bool) -> "FunctionEmbedding":
        raise InputError("a metric that is a function cannot change its units")

    def host_weight(self, width: int) -> None:
        return None

    def to_onnx(self, add: AddNode, point: str, width: int, dtype: np.dtype) -> str:
        raise InputError("a metric that is a function cannot be exported: use a linear one, with any angles")

    def to_file(self) -> FileParts:
        return {"metric_is_function": True, "angles": ()}, {}


Embedding = LinearEmbedding | FunctionEmbedding
