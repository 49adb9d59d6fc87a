"""The paper's distance, d(s, s') = |k(s) - k(s')| (its equation 1): the maps k, and the norms."""

from npalp_jax.metric.metric import Metric, checked_metric
from npalp_jax.metric.norms import MAX_UNROLLED_WIDTH, Coordinates, coordinates, distance, separation

__all__ = [
    "MAX_UNROLLED_WIDTH",
    "Coordinates",
    "Metric",
    "checked_metric",
    "coordinates",
    "distance",
    "separation",
]
