"""Code that takes NumPy arrays, JAX arrays and tracers alike.

Axis letters, everywhere: n rows (samples), m successor points, K successors per row,
C candidates per point, d state coordinates, e embedded coordinates.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from npalp_jax.errors import InputError

# On the device or traced, or else on the host, where it keeps float64 and compiles nothing.
Array: TypeAlias = jax.Array | np.ndarray
ArrayInput: TypeAlias = ArrayLike | Sequence[Any]  # entry points also take nested lists
SameArray = TypeVar("SameArray", jax.Array, np.ndarray, Array)  # a result that stays where its argument is


def working_dtype() -> np.dtype:
    """Return float32, or float64 when JAX has it on."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> ModuleType:
    """Return NumPy for concrete values, which keeps float64 and compiles nothing, or else jax.numpy."""
    return jnp if is_traced(trees) else np


def as_array(value: Any, name: str) -> Array:
    """Convert to an array of real numbers without moving it or changing its dtype."""
    if isinstance(value, jax.Array):
        array: Array = value
    else:
        try:
            array = namespace(value).asarray(value)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} is not a rectangular array of numbers") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating)):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


@overload
def as_float(array: jax.Array) -> jax.Array: ...
@overload
def as_float(array: np.ndarray) -> np.ndarray: ...
@overload
def as_float(array: ArrayInput) -> Array: ...
def as_float(array: ArrayInput) -> Array:
    """Cast to the working precision, leaving a host array on the host."""
    with np.errstate(over="ignore", invalid="ignore"):
        return as_array(array, "an argument").astype(working_dtype())


def subtract_then_cast(array: Array, origin: Array) -> Array:
    """Subtract in float64 when the array is on the host, so that a large offset costs no digits."""
    if isinstance(array, np.ndarray) and not is_traced(origin):
        return as_float(array.astype(np.float64) - np.asarray(origin))
    array, origin = as_float(array), as_float(origin)
    return array - jnp.broadcast_to(origin, array.shape)


def trailing(array: SameArray, ndim: int) -> SameArray:
    """Append unit axes up to `ndim`, so that a per-row array broadcasts against its rows."""
    return array.reshape(array.shape + (1,) * (ndim - array.ndim))
