"""A policy as one .npz file. docs/files.md gives the layout."""

import dataclasses
import math
import os
from typing import Any

import jax
import numpy as np

from npalp_jax._util import storage
from npalp_jax.arrays import as_array, as_float, require_finite
from npalp_jax.data.transitions import Notes, checked_angles
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy
from npalp_jax.report import Report

VERSION = 1
NORM_NAMES = {"1": 1, "2": 2, "max": math.inf}
PROBES = 16  # cones that `load` embeds again, to tell whether it was given the right metric function


def save(policy: Policy, path: str | os.PathLike[str]) -> None:
    policy.require_solved()
    metric, cones = policy.metric, policy.cones
    present = np.asarray(cones.height) > -np.inf
    per_cone = {"apex": cones.apex, "height": cones.height, "slope": cones.slope, "row": policy.row}
    arrays = {
        name: np.asarray(array)[present] for name, array in (per_cone | {"action": policy.action}).items()
    }
    arrays |= {
        name: getattr(policy, name) for name in ("offset", "lipschitz", "discount", "centered_state", "valid")
    }
    arrays |= {name: array for name in ("center", "weight") if (array := getattr(metric, name)) is not None}
    header = {
        "norm": next(name for name, norm in NORM_NAMES.items() if norm == metric.norm),
        "metric_is_function": metric.function is not None,
        "angles": metric.angles,
        "notes": dataclasses.asdict(policy.notes),
        "report": policy.report and dataclasses.asdict(policy.report),
    }
    storage.write_archive(path, "policy", VERSION, header, {name: _portable(a) for name, a in arrays.items()})


def load(path: str | os.PathLike[str], *, metric: Metric | None = None) -> Policy:
    """Read a saved policy. A metric that is a function is code, which no file holds: pass it again."""
    header, arrays = storage.read_archive(path, "policy", VERSION)
    try:
        policy, needs_function = _from_arrays(header, arrays), header["metric_is_function"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged policy file: {type(error).__name__}: {error}") from error
    if not needs_function:
        if metric is not None:
            raise InputError(f"{path} holds its own metric, so load it without one")
        return policy
    if not isinstance(metric, Metric) or metric.function is None:
        raise InputError(
            f"{path} has a metric that is a function: pass it again, as npalp.load(path, metric=...)"
        )
    probes = np.linspace(0, len(policy.row) - 1, PROBES).astype(int)
    saved = arrays["apex"][probes]
    again = np.asarray(metric.embed_centered(as_float(arrays["centered_state"][arrays["row"][probes]])))
    tolerance = 1e-4 * abs(saved).max()
    if (
        metric.norm != policy.cones.norm
        or again.shape != saved.shape
        or not abs(again - saved).max() <= tolerance
    ):
        raise InputError(f"the given metric is not the one that {path} was solved with")
    return dataclasses.replace(policy, metric=metric)


def _portable(array: Any) -> np.ndarray:
    """Widen the dtypes that .npz cannot name, such as bfloat16."""
    array = np.asarray(array)
    return array if array.dtype.kind in "biuf" else array.astype(np.float32)


def _from_arrays(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Policy:
    for name, array in arrays.items():
        require_finite(array if name == "action" else as_float(as_array(array, name)), name)
    (cones, embedded), (rows, *state_shape) = arrays["apex"].shape, arrays["centered_state"].shape
    width, angles = math.prod(state_shape), checked_angles(header["angles"])
    features = width + len(angles)
    shapes = {
        "height": (cones,),
        "slope": (cones,),
        "row": (cones,),
        "valid": (rows,),
        "offset": (),
        "discount": (),
    }
    if "center" in arrays:
        shapes["center"] = (width,)
    if "weight" in arrays:
        shapes["weight"] = (features, embedded)[: max(1, arrays["weight"].ndim)]
    maps_to_other_width = header["metric_is_function"] or len(shapes.get("weight", ())) == 2
    if (
        not cones
        or any(arrays[name].shape != shape for name, shape in shapes.items())
        or len(arrays["action"]) != cones
        or (embedded != features and not maps_to_other_width)
        or any(column >= width for column, _ in angles)
        or arrays["row"].dtype.kind != "i"
        or not 0 <= arrays["row"].min() <= arrays["row"].max() < rows
    ):
        raise ValueError("its arrays do not fit together")

    def on_device(name: str) -> Any:
        return jax.device_put(as_float(arrays[name])) if name in arrays else None

    norm = NORM_NAMES[header["norm"]]
    state, center = arrays["centered_state"], on_device("center")
    apex = arrays["apex"]
    if center is not None:
        # A float64 centre is rounded when JAX has float64 off, and the samples must move with it.
        moved = arrays["center"] - np.asarray(center)
        weight = arrays.get("weight", np.ones(features))
        state = state + moved.reshape(state_shape)
        moved = np.pad(moved, (0, len(angles)))
        apex = apex + (moved @ weight if weight.ndim == 2 else moved * weight)
    arrays = arrays | {"apex": apex, "centered_state": state}
    return Policy(
        metric=Metric(center=center, weight=on_device("weight"), norm=norm, angles=angles),
        cones=Cones(apex=on_device("apex"), height=on_device("height"), slope=on_device("slope"), norm=norm),
        row=jax.device_put(arrays["row"].astype(np.int32)),
        action=arrays["action"],
        offset=on_device("offset"),
        lipschitz=on_device("lipschitz"),
        discount=on_device("discount"),
        centered_state=on_device("centered_state"),
        valid=jax.device_put(arrays["valid"].astype(bool)),
        notes=Notes(**header["notes"]),
        report=None if header.get("report") is None else Report.from_dict(header["report"]),
    )
