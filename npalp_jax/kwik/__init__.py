"""Regression that knows what it knows, and the agent that explores with it, after Strehl and Littman.

The agent lives in `rmax`. Its names load on first use, so that the regression imports no solver or domain.
"""

import importlib
from typing import TYPE_CHECKING, Any

from npalp_jax.kwik.regression import Learner, Prediction, fit, predict, start, unknown_bound, update
from npalp_jax.kwik.stream import Trace, regress

if TYPE_CHECKING:
    from npalp_jax.rmax.agent import Agent
    from npalp_jax.rmax.building import for_domain, grid, rmax
    from npalp_jax.rmax.model import Model, ModelLearner, TrueModel
    from npalp_jax.rmax.planner import Planner, lipschitz_planner
    from npalp_jax.rmax.running import Run, run

__all__ = [
    "Agent",
    "Learner",
    "Model",
    "ModelLearner",
    "Planner",
    "Prediction",
    "Run",
    "Trace",
    "TrueModel",
    "fit",
    "for_domain",
    "grid",
    "lipschitz_planner",
    "predict",
    "regress",
    "rmax",
    "run",
    "start",
    "unknown_bound",
    "update",
]

_HOMES = {
    "agent": ("Agent",),
    "building": ("for_domain", "grid", "rmax"),
    "model": ("Model", "ModelLearner", "TrueModel"),
    "planner": ("Planner", "lipschitz_planner"),
    "running": ("Run", "run"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"npalp_jax.rmax.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
