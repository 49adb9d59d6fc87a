"""`npalp inspect`."""

import dataclasses
from typing import Any

import npalp_jax as npalp
from npalp_jax._util.progress import activity
from npalp_jax.cli.arguments import AsJson, Like
from npalp_jax.cli.output import print_report
from npalp_jax.cli.reading import LogFiles, assumed_and_dropped, with_reading_options


@with_reading_options()
def inspect(log: LogFiles, reading: dict[str, Any], like: Like = None, as_json: AsJson = False) -> None:
    """Show how a log is read, and what in it looks wrong."""
    with activity("Reading the log"):
        found = npalp.inspect(log, like=like and npalp.load(like), **reading)
    print_report(dataclasses.asdict(found) if as_json else _for_people(found), as_json)


def _for_people(found: "npalp.Inspection") -> dict[str, Any]:
    def spread(values: dict[str, float] | None) -> str | None:
        return ", ".join(f"{name} {value:.6g}" for name, value in values.items()) if values else None

    return {
        "format": found.format,
        "rows": found.rows,
        **found.columns,
        "ignored": found.ignored_columns or None,
        "angles": [f"{name} (period {period:.6g})" for name, period in found.angles.items()] or None,
        "action labels": found.action_labels or None,
        "transitions": found.transitions,
        "episodes": found.episodes or "unknown: the rows are not in order of time",
        "terminals": found.terminals,
        "episode length": spread(found.episode_length),
        "return": spread(found.returns),
        **assumed_and_dropped(found.assumptions, found.dropped),
        "constant columns": found.constant_columns or "none",
        "steps with no change": found.still_steps,
        "jumps": (found.jumps, *found.jump_examples),
        "conflicts": (
            f"{found.conflicting_pairs} state-action pairs with different outcomes",
            *found.conflict_examples,
        ),
    }
