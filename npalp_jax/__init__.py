"""From logged transitions to a control policy, by non-parametric approximate linear programming.

Names load on first use, so that the command's `--help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npalp_jax import bounds, domains, kwik, model, parametric, plot, sweeps
    from npalp_jax.data.transitions import Notes, Transitions
    from npalp_jax.errors import ConvergenceError, InputError
    from npalp_jax.logs import Inspection, inspect, read, read_states
    from npalp_jax.lp.homotopy import homotopy
    from npalp_jax.lp.neighbors import Neighbors
    from npalp_jax.lp.path import Path, path
    from npalp_jax.lp.solution import Solution
    from npalp_jax.lp.solve import solve
    from npalp_jax.lp.solvers import PDHG, PolicyIteration
    from npalp_jax.lp.status import Status
    from npalp_jax.metric import Metric
    from npalp_jax.model import estimate
    from npalp_jax.policy import Controller, Estimate, Explanation, Policy, Report, load
    from npalp_jax.policy.export import export_onnx
    from npalp_jax.sweeps import sweep
    from npalp_jax.tuning.fit import fit

__all__ = [
    "PDHG",
    "Controller",
    "ConvergenceError",
    "Estimate",
    "Explanation",
    "InputError",
    "Inspection",
    "Metric",
    "Neighbors",
    "Notes",
    "Path",
    "Policy",
    "PolicyIteration",
    "Report",
    "Solution",
    "Status",
    "Transitions",
    "bounds",
    "domains",
    "estimate",
    "export_onnx",
    "fit",
    "homotopy",
    "inspect",
    "kwik",
    "load",
    "model",
    "parametric",
    "path",
    "plot",
    "read",
    "read_states",
    "solve",
    "sweep",
    "sweeps",
]

_SUBMODULES = ("bounds", "domains", "kwik", "model", "parametric", "plot", "sweeps")
_HOMES = {
    "errors": ("ConvergenceError", "InputError"),
    "tuning.fit": ("fit",),
    "policy.export": ("export_onnx",),
    "logs": ("Inspection", "inspect", "read", "read_states"),
    "lp.homotopy": ("homotopy",),
    "lp.neighbors": ("Neighbors",),
    "lp.path": ("Path", "path"),
    "lp.solution": ("Solution",),
    "lp.status": ("Status",),
    "lp.solve": ("solve",),
    "lp.solvers": ("PDHG", "PolicyIteration"),
    "metric": ("Metric",),
    "policy": ("Controller", "Estimate", "Explanation", "Policy", "Report", "load"),
    "sweeps": ("sweep",),
    "data.transitions": ("Notes", "Transitions"),
    "model": ("estimate",),
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
