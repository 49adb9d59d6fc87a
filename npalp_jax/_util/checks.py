"""Checks of a caller's arguments, which raise `InputError` and name the cause."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced, namespace, trailing
from npalp_jax.errors import InputError

Rule = tuple[str, Callable[[Array], Array]]  # what a number must be, in words and as a test
POSITIVE: Rule = "finite and above 0", lambda value: (value > 0) & (value < np.inf)
AT_LEAST_ZERO: Rule = "finite and at least 0", lambda value: (value >= 0) & (value < np.inf)
PROBABILITY: Rule = "between 0 and 1", lambda value: (value > 0) & (value < 1)


def require_finite(array: Array, name: str, rows: ArrayLike | None = None) -> None:
    """Raise on the first entry of a concrete array that is NaN or infinite, looking only at `rows`."""
    array = np.asarray(array)
    bad = ~np.isfinite(array)
    if rows is not None:
        bad &= trailing(np.asarray(rows), array.ndim)
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(f"{name} is {array[index]}{_describe_position(index)}")


def _describe_position(index: tuple[Any, ...]) -> str:
    if not index:
        return ""
    column = ", ".join(str(axis) for axis in index[1:])
    return f" in row {index[0]}" + (f", column {column}" if column else "")


def positive_count(value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def checked_number(value: ArrayInput, name: str, rule: Rule, size: int | None = None) -> Array:
    """Return one number, or `size` of them, in the working precision. Concrete ones must keep the rule."""
    value = as_float(as_array(value, name))
    shape = () if size is None else (size,)
    if value.shape not in ((), shape):
        wanted = "one number" + ("" if size in (None, 1) else f" or {size} of them")
        raise InputError(f"{name} must be {wanted}, not shape {value.shape}; use jax.vmap to try several")
    if not is_traced(value) and not rule[1](np.asarray(value)).all():
        raise InputError(f"{name} must be {rule[0]}, not {value}")
    return namespace(value).broadcast_to(value, shape)


def batch_shape(array: Array, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """Return the axes that lead an array of things of one `shape`. A scalar may stand for a vector of one."""
    own = (1,) if shape == (1,) and array.ndim == 0 else array.shape
    batch = own[: max(0, len(own) - len(shape))]
    if own != batch + shape:
        raise InputError(f"{name}s have shape {own}, but one {name} has shape {shape}")
    return batch
