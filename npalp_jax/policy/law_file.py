"""The arrays of a policy file that hold the window, the linear law and the guard."""

import math
from typing import Any

import numpy as np

from npalp_jax.data.transitions import checked_angles
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.law import Corrections, Law, Limits
from npalp_jax.policy.window import Window


def to_file(window: Window | None, law: Law | None, guard: Guard) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return entries for the header, and arrays."""
    header: dict[str, Any] = {"guard_angles": guard.angles, "history": 0}
    arrays = {f"guard_{name}": array for name, array in vars(guard).items() if name != "angles"}
    if window is not None:
        header |= {"history": window.steps, "observation_shape": window.observation_shape}
        arrays["usual_action"] = window.usual_action
    if law is not None:
        arrays |= {"law_center": law.center, "law_gain": law.gain, **vars(law.limits)}
        if law.corrections is not None:
            arrays |= {f"correction_{name}": array for name, array in vars(law.corrections).items()}
    return header, arrays


def from_file(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    """Return a policy's fields. The guard of the paper's policy is left out, since its states give it."""
    if "observation_shape" not in header:
        return {}
    shape, steps, angles = (
        tuple(header["observation_shape"]),
        int(header["history"]),
        checked_angles(header["guard_angles"]),
    )
    d, m = math.prod(shape), arrays["action"][0].size
    width = d + steps * (d + m)

    def take(prefix: str, **shapes: tuple[int, ...]) -> dict[str, Any]:
        found = {name: arrays[prefix + name].astype(float) for name in shapes}
        if any(array.shape != shapes[name] or np.isnan(array).any() for name, array in found.items()):
            raise ValueError("its arrays do not fit together")
        return found

    points = len(arrays["guard_points"]), d + len(angles)
    fields = {
        "window": Window(**take("", usual_action=(d + 1, m)), steps=steps, observation_shape=shape),
        "guard": Guard(
            **take("guard_", center=(d,), scale=points[1:], points=points, radius=()), angles=angles
        ),
    }
    if arrays["centered_state"][0].size != (d if "law_gain" in arrays else width):
        raise ValueError("its states do not fit its window")
    if "law_gain" not in arrays:
        return fields
    corrections = None
    if count := len(arrays.get("correction_height", ())):
        corrections = Corrections(
            **take("correction_", scale=(d,), apex=(count, d), height=(count,), gain=(count, width + 1, m))
        )
    limits = Limits(**take("", low=(m,), high=(m,), max_move=(m,)))
    return fields | {
        "law": Law(
            **take("law_", center=(width,), gain=(width + 1, m)), limits=limits, corrections=corrections
        )
    }
