"""A metric from its part of a policy file. `Metric.to_file` writes that."""

from typing import Any, NamedTuple

import jax
import numpy as np

from npalp_jax._util.arrays import as_float
from npalp_jax.errors import InputError
from npalp_jax.metric.embeddings import LinearEmbedding
from npalp_jax.metric.metric import Metric
from npalp_jax.metric.norms import NORMS

PROBES = 16  # saved points that are embedded again, to tell whether the right function was given
PROBE_TOLERANCE = 1e-4  # of the largest coordinate, since another machine may round differently


class SavedMetric(NamedTuple):
    """A float64 centre is rounded when JAX has float64 off, and what was measured from it must follow."""

    metric: Metric  # only the norm, if its embedding is a function
    is_function: bool
    state_shift: np.ndarray | float = 0.0  # [d]: to add to the saved centred states
    point_shift: np.ndarray | float = 0.0  # [e]: to add to the saved points


def read_metric(
    header: dict[str, Any], arrays: dict[str, np.ndarray], width: int, embedded: int
) -> SavedMetric:
    """Raise `ValueError` or `KeyError` unless the file maps `width` numbers to `embedded` ones."""
    norm, center = NORMS[header["norm"]], arrays.get("center")
    if center is not None and center.shape != (width,):
        raise ValueError("its arrays do not fit together")
    if header["metric_is_function"]:
        return SavedMetric(Metric(norm=norm), is_function=True)
    embedding = LinearEmbedding.from_file(header, arrays, width, embedded)
    if center is None:
        return SavedMetric(Metric(norm=norm, **vars(embedding)), is_function=False)
    rounded = as_float(center)
    metric, shift = Metric(center=jax.device_put(rounded), norm=norm, **vars(embedding)), center - rounded
    return SavedMetric(metric, False, shift, embedding.point_shift(shift))


def completed_metric(
    saved: SavedMetric, given: Metric | None, centered: np.ndarray, points: np.ndarray, path: object
) -> Metric:
    """Return the saved metric, or the given function if it maps the `centered` states to their `points`."""
    if not saved.is_function:
        if given is not None:
            raise InputError(f"{path} holds its own metric, so load it without one")
        return saved.metric
    if not isinstance(given, Metric) or given.function is None:
        raise InputError(
            f"{path} has a metric that is a function: pass it again, as npalp.load(path, metric=...)"
        )
    probes = np.linspace(0, len(points) - 1, PROBES).astype(int)
    points, again = points[probes], np.asarray(given.embed_centered(as_float(centered[probes])))
    if (
        given.norm != saved.metric.norm
        or again.shape != points.shape
        or not abs(again - points).max() <= PROBE_TOLERANCE * abs(points).max()
    ):
        raise InputError(f"the given metric is not the one that {path} was solved with")
    return given
