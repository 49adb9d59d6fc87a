"""`npalp export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

import npalp_jax as npalp
from npalp_jax.cli.arguments import AsJson, PolicyFile
from npalp_jax.cli.destination import Destination
from npalp_jax.cli.output import print_report


class Precision(enum.StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"


def export(
    policy: PolicyFile,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The model. By default policy.onnx, or a free name.")
    ] = None,
    dtype: Annotated[
        Precision | None, typer.Option(help="The input's type. By default float32, unless that loses digits.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a policy as an ONNX model."""
    destination, loaded = Destination(output, "policy.onnx", policy), npalp.load(policy)
    with destination.writing() as path:
        written = npalp.export_onnx(loaded, path, dtype=dtype and dtype.value)
    report = {
        "model": str(destination.path),
        "input_type": written.name,
        "state": list(loaded.notes.state_names) or None,
        "action": list(loaded.notes.action_names) or None,
    }
    print_report(report, as_json)
