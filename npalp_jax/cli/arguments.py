"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

import npalp_jax as npalp

# Gymnasium's own names have a version, so they cannot clash with these.
DOMAINS = {"pendulum": "InvertedPendulum", "car": "CarOnHill", "bicycle": "Bicycle"}
ENVIRONMENTS = "pendulum, car, bicycle, or a Gymnasium environment such as Pendulum-v1."

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Like = Annotated[
    Path | None, typer.Option(metavar="POLICY", help="Take the options that are left out from this policy.")
]
PolicyFile = Annotated[Path, typer.Argument(metavar="POLICY", help="A policy file from npalp fit.")]


def simulator(name: str) -> Any:
    """Return the built-in domain of this name, or else the name, for Gymnasium."""
    return getattr(npalp.domains, DOMAINS[name.lower()])() if name.lower() in DOMAINS else name
