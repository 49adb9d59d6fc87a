"""Arguments that several commands share."""

import itertools
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import npalp_jax as npalp
from npalp_jax.errors import InputError

# Gymnasium's own names have a version, so they cannot clash with these.
DOMAINS = {"pendulum": "InvertedPendulum", "car": "CarOnHill", "bicycle": "Bicycle"}
ENVIRONMENTS = "pendulum, car, bicycle, or a Gymnasium environment such as Pendulum-v1."

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
PolicyFile = Annotated[Path, typer.Argument(metavar="POLICY", help="A policy file from npalp fit.")]
LogFile = Annotated[
    Path,
    typer.Argument(metavar="LOG", help="CSV, TSV, Parquet, JSON Lines, .npz, HDF5, or a Minari folder."),
]


def simulator(name: str) -> Any:
    """Return the built-in domain of this name, or else the name, for Gymnasium."""
    return getattr(npalp.domains, DOMAINS[name.lower()])() if name.lower() in DOMAINS else name


def checked_output(output: Path | None, default: str, *inputs: Path) -> Path:
    """Return where to write, before any long work. The default takes a name that no file has."""
    from npalp_jax._util.storage import require_writable

    if output is None:
        stem, ending = os.path.splitext(default)
        names = itertools.chain([default], (f"{stem}-{number}{ending}" for number in itertools.count(2)))
        output = Path(next(name for name in names if not os.path.lexists(name)))
    require_writable(output)
    for path in inputs:
        is_inside = output.resolve().is_relative_to(path.resolve())
        if output.exists() and path.exists() and (is_inside or output.samefile(path)):
            raise InputError(f"the output {output} would replace the input {path}")
    return output
