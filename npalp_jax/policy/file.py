"""A policy's fields as one .npz file. docs/files.md gives the layout."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from npalp_jax._util import storage
from npalp_jax._util.arrays import as_array, as_float
from npalp_jax._util.checks import require_finite
from npalp_jax.data.transitions import Notes
from npalp_jax.envelope import Cones
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric
from npalp_jax.metric.file import SavedMetric, completed_metric, read_metric
from npalp_jax.policy import law_file
from npalp_jax.policy.report import Report

VERSION = 2
_WHOLE = "offset", "lipschitz", "discount", "centered_state", "valid"  # arrays that are saved as they are


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    """Save the fields of a solved policy, without its absent cones."""
    cones, report = fields["cones"], fields["report"]
    present = np.asarray(cones.height) > -np.inf
    per_cone = {"apex": cones.apex, "height": cones.height, "slope": cones.slope}
    per_cone |= {name: fields[name] for name in ("row", "action")}
    header, metric_arrays = fields["metric"].to_file()
    header |= {"notes": dataclasses.asdict(fields["notes"]), "report": report and dataclasses.asdict(report)}
    arrays = {name: np.asarray(array)[present] for name, array in per_cone.items()}
    arrays |= {name: fields[name] for name in _WHOLE} | metric_arrays
    more_header, more_arrays = law_file.to_file(fields["window"], fields["law"], fields["guard"])
    header, arrays = header | more_header | {"settings": fields["settings"]}, arrays | more_arrays
    if fields["window"] is not None:
        # The highest cone is not this policy's action, so code that looks it up under that name must fail.
        arrays["cone_action"] = arrays.pop("action")
    storage.write_archive(path, "policy", VERSION, header, {name: _portable(a) for name, a in arrays.items()})


def read(path: str | os.PathLike[str], metric: Metric | None) -> dict[str, Any]:
    """Return the fields of a saved policy. `metric` stands in for one that is a function."""
    header, arrays = storage.read_archive(path, "policy", VERSION)
    try:
        if "cone_action" in arrays:
            arrays["action"] = arrays.pop("cone_action")
        _require_sound(arrays)
        state, apex = arrays["centered_state"], arrays["apex"]
        saved = read_metric(header, arrays, math.prod(state.shape[1:]), apex.shape[1])
        fields = _fields(header, arrays, saved) | law_file.from_file(header, arrays)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is a damaged policy file: {type(error).__name__}: {error}") from error
    return fields | {"metric": completed_metric(saved, metric, state[arrays["row"]], apex, path)}


def _portable(array: Any) -> np.ndarray:
    """Widen the dtypes that .npz cannot name, such as bfloat16."""
    array = np.asarray(array)
    return array if array.dtype.kind in "biuf" else array.astype(np.float32)


def _require_sound(arrays: dict[str, np.ndarray]) -> None:
    for name, array in arrays.items():
        if name not in ("low", "high", "max_move"):  # which are infinite where there is no limit
            require_finite(array if name == "action" else as_float(as_array(array, name)), name)
    (cones, _), (rows, *_) = arrays["apex"].shape, arrays["centered_state"].shape
    shapes = {"valid": (rows,), "offset": (), "discount": ()} | dict.fromkeys(
        ("height", "slope", "row"), (cones,)
    )
    if (
        not cones
        or any(arrays[name].shape != shape for name, shape in shapes.items())
        or len(arrays["action"]) != cones
        or arrays["row"].dtype.kind != "i"
        or not 0 <= arrays["row"].min() <= arrays["row"].max() < rows
    ):
        raise ValueError("its arrays do not fit together")


def _fields(header: dict[str, Any], arrays: dict[str, np.ndarray], saved: SavedMetric) -> dict[str, Any]:
    def on_device(array: np.ndarray) -> jax.Array:
        return jax.device_put(as_float(array))

    state = arrays["centered_state"]
    state = (state.reshape(len(state), -1) + saved.state_shift).reshape(state.shape)
    return {
        "cones": Cones(
            apex=on_device(arrays["apex"] + saved.point_shift),
            height=on_device(arrays["height"]),
            slope=on_device(arrays["slope"]),
            norm=saved.metric.norm,
        ),
        "row": jax.device_put(arrays["row"].astype(np.int32)),
        "action": arrays["action"],
        **{name: on_device(arrays[name]) for name in ("offset", "lipschitz", "discount")},
        "centered_state": on_device(state),
        "valid": jax.device_put(arrays["valid"].astype(bool)),
        "notes": Notes(**header["notes"]),
        "settings": dict(header.get("settings") or {}) or None,
        "report": None if header.get("report") is None else Report.from_dict(header["report"]),
    }
