"""Padding, so that arrays of different lengths share compiled code."""

from typing import Any

from npalp_jax._util.arrays import SameArray, namespace


def padded_size(size: int) -> int:
    """Round up to a few sizes per doubling, so that a new size seldom compiles anew.

    Large logs get more sizes, since their padding would cost more than a compilation.
    """
    step = max(64, 1 << max(0, size.bit_length() - (3 if size <= 32_768 else 6)))
    return -(-size // step) * step


def pad_rows(array: SameArray, size: int, fill: Any = 0) -> SameArray:
    widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return namespace(array).pad(array, widths, constant_values=fill)
