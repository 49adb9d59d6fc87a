"""`npalp act`."""

import csv
import io
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import npalp_jax as npalp
from npalp_jax.cli.arguments import AsJson, PolicyFile
from npalp_jax.cli.cache import keep_compiled_code
from npalp_jax.cli.destination import require_output
from npalp_jax.cli.output import as_cell, print_report
from npalp_jax.cli.reading import with_reading_options
from npalp_jax.errors import InputError


@with_reading_options("state", "sheet", "separator", "decimal", "encoding")
def act(
    policy: PolicyFile,
    states: Annotated[
        list[str],
        typer.Argument(
            metavar="STATES...",
            help="A table of states; or one state, as numbers or as name=number, split by spaces or commas.",
        ),
    ],
    reading: dict[str, Any],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write a table's actions to this CSV file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print the action for each state. For a policy with history, a table's rows are steps in order."""
    keep_compiled_code()
    loaded = npalp.load(policy)
    if len(states) == 1 and _names_a_file(states[0]):
        if output and as_json:
            raise InputError("-o writes CSV, and --json prints: choose one")
        if output:
            require_output(output, policy, Path(states[0]))
        from npalp_jax.logs import read_actions

        rows = npalp.read_states(states[0], loaded, **reading)
        report = _report(loaded, rows, read_actions(states[0], loaded, **reading) if loaded.history else None)
        if as_json:
            print_report({name: column.tolist() for name, column in report.items()}, as_json)
        else:
            _write_table(report, loaded.notes.action_names, output)
    elif output or reading:
        raise InputError("-o and the reading options go with a table of states")
    elif loaded.history:
        raise InputError(
            f"this policy uses the last {loaded.history} steps: give a table of them, oldest first, "
            "or fit with --history 0"
        )
    else:
        report = _report(loaded, _one_state(loaded, states)[None], None)
        print_report({name: column[:1].tolist()[0] for name, column in report.items()}, as_json)


def _names_a_file(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return Path(word).exists() or (Path(word).suffix[1:2].isalpha() and not set(word) & set("=,"))
    return False


def _one_state(policy: "npalp.Policy", words: list[str]) -> Any:
    import numpy as np

    by_name = any("=" in word for word in words)
    try:
        if by_name:
            pairs = [part.rpartition("=") for word in words for part in word.split(",") if part.strip()]
            columns = {name: [float(number)] for name, _, number in pairs}
        else:
            numbers = [float(word) for word in " ".join(words).translate(str.maketrans(",[]", "   ")).split()]
    except ValueError as error:
        raise InputError(f"a state holds only numbers: {error}") from error
    if by_name:
        if "" in columns or len(columns) < len(pairs):
            raise InputError("give each of a state's columns once, as name=number")
        return npalp.read_states(columns, policy)[0]
    width = math.prod(policy.state_shape)
    if len(numbers) != width:
        raise InputError(f"this policy's states have {width} numbers, not {len(numbers)}")
    return np.reshape(numbers, policy.state_shape)


def _in_turn(policy: "npalp.Policy", states: Any, applied: Any) -> Any:
    """Return the action at each row, after the inputs that were really `applied` where the table has them."""
    import numpy as np

    control, actions = policy.controller(), []
    for row, state in enumerate(states):
        last = None if applied is None else applied[max(row - 1, 0)].reshape(policy.action.shape[1:])
        actions.append(control(state, applied=last if last is not None and np.isfinite(last).all() else None))
    return np.array(actions)


def _report(policy: "npalp.Policy", states: Any, applied: Any) -> dict[str, Any]:
    """Return the explanation's fields, the guard and the actions' labels, as arrays with a row per state."""
    import numpy as np

    if policy.history:
        report = {"action": _in_turn(policy, states, applied), "value": np.asarray(policy.value(states))}
    else:
        report = {name: np.asarray(field) for name, field in vars(policy.explain(states)).items()}
        if (report["row"] < 0).any():
            raise InputError("a state is too far from the data for its distance to be finite")
    report["outside"] = policy.outside(states)
    labels = dict(enumerate(policy.notes.action_labels))
    if labels and report["action"].size == len(states):
        report["label"] = np.array([labels.get(id) for id in report["action"].reshape(-1).tolist()], object)
    return report


def _write_table(report: dict[str, Any], names: tuple[str, ...], output: Path | None) -> None:
    from npalp_jax._util.storage import atomic_write
    from npalp_jax.data.transitions import component_names

    action = report["action"]
    if "label" in report:
        columns = [[as_cell(label or "") for label in report["label"]]]
    else:
        columns = list(action.reshape(len(action), -1).T)
    header = list(names) if len(names) == len(columns) else component_names("action", action.shape[1:])
    rest = [name for name in ("value", "row", "distance_to_data", "outside") if name in report]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*map(as_cell, header), *rest])
    writer.writerows(zip(*columns, *(report[name] for name in rest), strict=True))
    if output is None:
        sys.stdout.write(text.getvalue())
        return
    with atomic_write(output) as file:
        file.write(text.getvalue().encode())
