"""`npalp sweep`."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import npalp_jax as npalp
from npalp_jax._util.progress import activity
from npalp_jax.cli.arguments import DOMAINS, AsJson
from npalp_jax.cli.cache import keep_compiled_code
from npalp_jax.cli.fit import SolverName
from npalp_jax.cli.output import print_report
from npalp_jax.errors import ConvergenceError, InputError

if TYPE_CHECKING:
    from npalp_jax.sweeps import Runs

MAX_EPISODES = 100_000
Values = list[str] | None


def sweep(
    domain: Annotated[str, typer.Argument(metavar="DOMAIN", help="pendulum, car or bicycle.")],
    seeds: Annotated[int, typer.Option(min=1, help="Runs at each point, with seeds 0, 1, ...")] = 100,
    episodes: Annotated[
        Values, typer.Option(help="Training episodes, such as 10,100. By default 100.")
    ] = None,
    lipschitz: Annotated[
        Values, typer.Option(help="Constants, such as 1,10. By default the domain's.")
    ] = None,
    solver: Annotated[SolverName, typer.Option(help="Both give the same values.")] = SolverName.PDHG,
    steps: Annotated[int | None, typer.Option(min=1, max=10**9, help="Cap on the test episode.")] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A folder that keeps finished runs, to resume from.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row per run to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the means to this .png, .svg or .pdf.")] = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="To span machines: where process 0 listens.")
    ] = None,
    processes: Annotated[int | None, typer.Option(min=1, help="How many processes join.")] = None,
    process: Annotated[int | None, typer.Option(min=0, help="This one's number, from 0.")] = None,
    as_json: AsJson = False,
) -> None:
    """Collect, solve and evaluate in a built-in domain, over many seeds and settings."""
    started, name = time.perf_counter(), domain.lower()
    if name not in DOMAINS:
        raise typer.BadParameter(f"DOMAIN must be one of {', '.join(DOMAINS)}, not {domain!r}")
    sizes = _numbers(episodes, "--episodes", int, 1, MAX_EPISODES) or [100]
    constants = _numbers(lipschitz, "--lipschitz", float, 0, 1e30)
    with activity("Starting"):
        from npalp_jax._util import storage

        _require_outputs(out, *((None, None) if process else (csv, plot)))
        _join(coordinator, processes, process)
        keep_compiled_code()
        task = getattr(npalp.domains, DOMAINS[name])()
        method = npalp.PDHG() if solver is SolverName.PDHG else npalp.PolicyIteration()

    def experiment(key: Any, **settings: Any) -> dict[str, Any]:
        return npalp.sweeps.npalp_trial(key, task, solver=method, steps=steps, **settings)

    with warnings.catch_warnings(), _stdout_to_stderr() if coordinator else contextlib.nullcontext():
        warnings.filterwarnings("ignore", ".* runs failed")  # the report counts them
        grid = {"episodes": sizes, "lipschitz": constants or [task.lipschitz]}
        runs = npalp.sweep(experiment, seeds, grid, out=out)
    if process:
        return
    score = "discounted_return" if name == "car" else "return"  # as in the paper
    if csv:
        with storage.atomic_write(csv) as file:
            runs.table.to_csv(file, index=False)
    if plot:
        npalp.plot.save(npalp.plot.sweep(runs, score), plot)
    report = {
        "domain": name,
        "score": score,
        "runs": len(runs.table),
        "failed": len(runs.failures),
        "seconds": round(time.perf_counter() - started, 2),
    }
    print_report(report | ({"summary": runs.summary(score).to_dict("records")} if as_json else {}), as_json)
    if not as_json:
        _print_summary(runs, score)
    if report["failed"] == report["runs"]:
        raise ConvergenceError("every run failed")


def _numbers(texts: Values, option: str, kind: type, least: float, most: float) -> list[Any]:
    words = " ".join(texts or []).replace(",", " ").split()
    try:
        numbers = [kind(word) for word in words]
    except ValueError:
        numbers = []
    if texts and not (numbers and all(least <= number <= most for number in numbers)):
        what = "whole numbers" if kind is int else "numbers"
        raise typer.BadParameter(f"{option} takes {what} from {least:g} to {most:g}, not {' '.join(texts)!r}")
    return numbers


def _require_outputs(out: Path | None, csv: Path | None, plot: Path | None) -> None:
    """Fail now, and not after the sweep. The files may lie in the folder that it has yet to make."""
    from npalp_jax._util import storage

    if plot:
        npalp.plot.picture_format(plot)
    if csv and plot and csv.resolve() == plot.resolve():
        raise InputError("--csv and --plot name the same file")
    for path in filter(None, (csv, plot)):
        if not (out and not out.exists() and path.resolve().parent == out.resolve()):
            storage.require_writable(path)


def _join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    import jax

    if coordinator is None and processes is None and process is None:
        return
    if coordinator is None or processes is None or process is None or process >= processes:
        raise typer.BadParameter("give --coordinator, --processes, and a --process below that, all together")
    if not coordinator.rpartition(":")[0] or not coordinator.rpartition(":")[2].isdigit():
        raise typer.BadParameter(f"--coordinator takes HOST:PORT, not {coordinator!r}")
    # JAX's coordinator would otherwise listen on every interface.
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The library that joins CPU processes prints from C++ as it connects, which would break the JSON."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def _print_summary(runs: "Runs", score: str) -> None:
    headings = "episodes", "L", "failed", "mean (95 %)", "interquartile mean (95 %)"
    table = Table(*headings, box=None, pad_edge=False)
    for row in runs.summary(score).to_dict("records"):
        estimates = [
            _interval(row[name], row[f"{name}_low"], row[f"{name}_high"]) for name in ("mean", "iqm")
        ]
        table.add_row(f"{row['episodes']}", f"{row['lipschitz']:g}", f"{row['failed']}", *estimates)
    Console().print("", table)


def _interval(center: float, low: float, high: float) -> str:
    if math.isnan(center):
        return "none"
    return f"{center:.5g}" + ("" if math.isnan(low) else f" ({low:.5g} to {high:.5g})")
