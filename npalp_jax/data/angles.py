"""State columns that wrap around."""

import math

import numpy as np


def wrap(angle: np.ndarray, period: float | np.ndarray = math.tau) -> np.ndarray:
    """Bring an angle to within half a period of 0."""
    return angle - period * (angle / period).round()
