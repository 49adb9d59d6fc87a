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
from npalp_jax.cli.arguments import ENVIRONMENTS, AsJson, simulator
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
    discount: Annotated[float, typer.Option(help="The discount, in [0, 1).")] = 0.99,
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
        Path | None, typer.Option(help="Draw the scores against L, and the directions that matter.")
    ] = None,
    solver: Annotated[SolverName, typer.Option(help="Both give the same values.")] = SolverName.PDHG,
    as_json: AsJson = False,
) -> None:
    """Solve a log and save its policy. The metric, L and the neighbours are chosen unless given."""
    started = time.perf_counter()
    if components is not None and metric is not MetricName.PCA:
        raise InputError("--components goes with --metric pca")
    with activity("Reading the log"):
        from npalp_jax.logs import reading_of

        destination = Destination(output, "policy.npz", *matched(log))
        if plot is not None:
            npalp.plot.picture_format(plot)
            require_output(plot, *matched(log))
            if plot.resolve() == destination.path.resolve():
                raise InputError(f"the picture and the policy cannot both be {plot}")
        found = reading_of(log, **reading)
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
            solver=npalp.PDHG() if solver is SolverName.PDHG else npalp.PolicyIteration(),
        )
    with destination.writing() as path:
        policy.save(path)
    if plot is not None:
        npalp.plot.save(npalp.plot.tuning(policy), plot)
    solved = policy.convergence
    assert solved is not None
    report = {
        "state": list(data.notes.state_names),
        "action": list(data.notes.action_names),
        "transitions": len(data.reward),
        "terminals": int(data.terminal.sum()),
        **({} if as_json else assumed_and_dropped(assumptions, found.dropped)),
        "basic_samples": len(policy.row),
        "error_bound": solved.error_bound,
        "pdhg_iterations": solved.pdhg_iterations,
        "handover_residual": solved.handover_residual if solver is SolverName.PDHG else None,
        "crossover_iterations": solved.crossover_iterations,
        "seconds": round(time.perf_counter() - started, 2),
        "policy": str(destination.path),
    }
    if as_json:
        report |= {
            "dropped_rows": data.notes.dropped_rows,
            "dropped": found.dropped,
            "assumptions": assumptions,
        }
    tuning = policy.report
    print_report(report | {"report": tuning and dataclasses.asdict(tuning)} if as_json else report, as_json)
    if tuning and not as_json:
        print("", *map(printable, str(tuning).splitlines()), sep="\n")
