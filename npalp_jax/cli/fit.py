"""`npalp fit`."""

import contextlib
import dataclasses
import enum
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import npalp_jax as npalp
from npalp_jax._util.progress import activity
from npalp_jax.cli import requirements
from npalp_jax.cli.arguments import ENVIRONMENTS, AsJson, Like, simulator
from npalp_jax.cli.cache import keep_compiled_code
from npalp_jax.cli.destination import Destination, require_output
from npalp_jax.cli.output import print_report, printable
from npalp_jax.cli.reading import LogFiles, assumed_and_dropped, matched, with_reading_options
from npalp_jax.errors import InputError


class SolverName(enum.StrEnum):
    PDHG = "pdhg"
    POLICY_ITERATION = "policy-iteration"


class MetricName(enum.StrEnum):
    STANDARDIZED = "standardized"
    EUCLIDEAN = "euclidean"
    PCA = "pca"


@with_reading_options()
def fit(
    log: LogFiles,
    reading: dict[str, Any],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The policy file. By default policy.npz, or a free name."),
    ] = None,
    discount: Annotated[float | None, typer.Option(help="The discount, in [0, 1); 0.99 by default.")] = None,
    like: Like = None,
    lipschitz: Annotated[
        float | None, typer.Option(help="The most that value may change per unit of distance.")
    ] = None,
    metric: Annotated[
        MetricName | None,
        typer.Option(help="The distance between states; standardized if only --lipschitz is given."),
    ] = None,
    components: Annotated[
        int | None, typer.Option(min=1, help="Components that pca keeps; 1 by default.")
    ] = None,
    neighbors: Annotated[int | None, typer.Option(min=1, help="Samples to average over, for noise.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="The seed of the search.")] = 0,
    judge: Annotated[
        str | None,
        typer.Option(metavar="ENV", help=f"Rank the candidates in a simulator: {ENVIRONMENTS}"),
    ] = None,
    refine: Annotated[bool, typer.Option("--refine", help="Also try a metric refined by gradient.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(help="Draw a plant's controller at work, or else the search and its metric."),
    ] = None,
    solver: Annotated[SolverName | None, typer.Option(help="Both give the same values.")] = None,
    history: requirements.History = None,
    bounds: requirements.Bounds = None,
    max_move: requirements.MaxMove = None,
    move_price: requirements.MovePrice = None,
    avoid: requirements.Avoid = None,
    setpoints: requirements.Setpoints = None,
    disturbances: requirements.Disturbances = None,
    as_json: AsJson = False,
) -> None:
    """Fit a policy to a log and save it. Settings that are left out are chosen from the log."""
    started = time.perf_counter()
    if components is not None and metric is not MetricName.PCA:
        raise InputError("--components goes with --metric pca")
    wanted: dict[str, Any] = {
        "bounds": requirements.per_input(bounds, "--bounds", "0:100"),
        "max_move": requirements.per_input(max_move, "--max-move", "5"),
        "move_price": requirements.per_input(move_price, "--move-price", "0.01"),
        "avoid": avoid or None,
        "setpoints": requirements.split(setpoints),
        "disturbances": requirements.split(disturbances),
    }
    with activity("Reading the log"):
        from npalp_jax.logs import reading_of

        destination = Destination(output, "policy.npz", *matched(log))
        if plot is not None:
            npalp.plot.picture_format(plot)
            require_output(plot, *matched(log))
            if plot.resolve() == destination.path.resolve():
                raise InputError(f"the picture and the policy cannot both be {plot}")
        earlier = None if like is None else npalp.load(like)
        found = reading_of(log, like=earlier, **reading)
        keep_compiled_code()
    data, assumptions = found.data, found.table.assumptions
    metrics = {
        MetricName.STANDARDIZED: lambda: npalp.Metric.standardized(data.state, angles=data.notes.angles),
        MetricName.EUCLIDEAN: npalp.Metric.euclidean,
        MetricName.PCA: lambda: npalp.Metric.pca(data.state, components or 1, angles=data.notes.angles),
    }
    # An environment that prints must not break the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        policy = npalp.fit(
            data,
            discount,
            lipschitz=lipschitz,
            metric=None if metric is None else metrics[metric](),
            neighbors=neighbors,
            seed=seed,
            judge=None if judge is None else simulator(judge),
            refine=refine,
            solver=None
            if solver is None
            else npalp.PDHG()
            if solver is SolverName.PDHG
            else npalp.PolicyIteration(),
            history=history,
            like=earlier,
            **wanted,
        )
    with destination.writing() as path:
        policy.save(path)
    if plot is not None:
        npalp.plot.save(npalp.plot.control(policy, data) if policy.law else npalp.plot.tuning(policy), plot)
    solved = policy.convergence
    assert solved is not None
    is_pdhg = solver is SolverName.PDHG or (solver is None and policy.law is None)
    report = {
        "state": list(data.notes.state_names),
        "action": list(data.notes.action_names),
        "transitions": len(data.reward),
        "terminals": int(data.terminal.sum()),
        **({} if as_json else assumed_and_dropped(assumptions, found.dropped)),
        "basic_samples": len(policy.row),
        "error_bound": solved.error_bound,
        "pdhg_iterations": solved.pdhg_iterations,
        "handover_residual": solved.handover_residual if is_pdhg else None,
        "crossover_iterations": solved.crossover_iterations,
        "seconds": round(time.perf_counter() - started, 2),
        "policy": str(destination.path),
    }
    if as_json:
        report |= {
            "dropped_rows": data.notes.dropped_rows,
            "dropped": found.dropped,
            "assumptions": assumptions,
            "verdict": policy.report and policy.report.estimate.verdict,
        }
    tuning = policy.report
    print_report(report | {"report": tuning and dataclasses.asdict(tuning)} if as_json else report, as_json)
    if tuning and not as_json:
        print("", *map(printable, str(tuning).splitlines()), sep="\n")
