"""How far the LP's values can be from the optimal ones: the paper's section 5, and an upper bound."""

from npalp_jax.bounds.estimates import Estimates, d_max, estimate_constants
from npalp_jax.bounds.optimistic import UpperBound, upper_bound
from npalp_jax.bounds.theorems import (
    approximation_error,
    constraint_violation,
    value_error,
    value_lipschitz,
)

__all__ = [
    "Estimates",
    "UpperBound",
    "approximation_error",
    "constraint_violation",
    "d_max",
    "estimate_constants",
    "upper_bound",
    "value_error",
    "value_lipschitz",
]
