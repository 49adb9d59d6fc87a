"""From logged transitions to a control policy, by non-parametric approximate linear programming.

Names load on first use, so that the command's `--help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npalp_jax import bounds, domains, kwik, parametric, plot, sweeps
    from npalp_jax.data.transitions import Notes, Transitions
    from npalp_jax.errors import ConvergenceError, InputError
    from npalp_jax.export import export_onnx
    from npalp_jax.fitting import fit
    from npalp_jax.logs import Inspection, inspect, read, read_states
    from npalp_jax.lp.homotopy import homotopy
    from npalp_jax.lp.neighbors import Neighbors
    from npalp_jax.lp.path import Path, path
    from npalp_jax.lp.solution import Solution, Status
    from npalp_jax.lp.solve import solve
    from npalp_jax.lp.solvers import PDHG, PolicyIteration
    from npalp_jax.metric import Metric
    from npalp_jax.policy import Explanation, Policy
    from npalp_jax.policy_file import load
    from npalp_jax.report import Estimate, Report
    from npalp_jax.sweeps import sweep
    from npalp_jax.tuning import estimate

__all__ = [
    "PDHG",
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
    "parametric",
    "path",
    "plot",
    "read",
    "read_states",
    "solve",
    "sweep",
    "sweeps",
]

_SUBMODULES = ("bounds", "domains", "kwik", "parametric", "plot", "sweeps")
_HOMES = {
    "errors": ("ConvergenceError", "InputError"),
    "fitting": ("fit",),
    "export": ("export_onnx",),
    "logs": ("Inspection", "inspect", "read", "read_states"),
    "lp.homotopy": ("homotopy",),
    "lp.neighbors": ("Neighbors",),
    "lp.path": ("Path", "path"),
    "lp.solution": ("Solution", "Status"),
    "lp.solve": ("solve",),
    "lp.solvers": ("PDHG", "PolicyIteration"),
    "metric": ("Metric",),
    "policy": ("Explanation", "Policy"),
    "policy_file": ("load",),
    "report": ("Estimate", "Report"),
    "sweeps": ("sweep",),
    "data.transitions": ("Notes", "Transitions"),
    "tuning": ("estimate",),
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
