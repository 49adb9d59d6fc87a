"""`npalp eval`."""

import contextlib
import dataclasses
import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import npalp_jax as npalp
from npalp_jax._util.progress import activity
from npalp_jax.cli.arguments import ENVIRONMENTS, AsJson, PolicyFile, simulator
from npalp_jax.cli.cache import keep_compiled_code
from npalp_jax.cli.output import print_report
from npalp_jax.cli.reading import with_reading_options

if TYPE_CHECKING:
    from npalp_jax.domains import Evaluation


@with_reading_options()
def evaluate(
    policy: PolicyFile,
    reading: dict[str, Any],
    env: Annotated[str | None, typer.Option(help=f"Where to run it: {ENVIRONMENTS}")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="LOG", help="Estimate its return from this log, with no simulator.")
    ] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Episodes to run; 100 by default.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**31 - 1, help="The seed. Gymnasium's episode i resets with seed + i.")
    ] = 0,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Cap on an episode. By default its time limit, or else 10,000.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a policy in a domain or a Gymnasium environment, or estimate its return from a log."""
    if (env is None) == (data is None):
        raise typer.BadParameter("give either --env, to run the policy, or --data, to estimate its return")
    if env is not None and reading:
        raise typer.BadParameter(f"--{next(iter(reading)).replace('_', '-')} goes with --data")
    if data is not None and (episodes or steps):
        raise typer.BadParameter("--episodes and --steps go with --env")
    keep_compiled_code()
    loaded = npalp.load(policy)
    if env is not None:
        target = simulator(env)
        run = _in_gymnasium if isinstance(target, str) else _in_domain
        print_report({"env": env, **summary(run(loaded, target, episodes or 100, seed, steps))}, as_json)
    elif data is not None:
        with activity("Learning a model of the log"):
            estimate = npalp.estimate(loaded, npalp.read(data, like=loaded, **reading), seed=seed)
        if as_json:
            print_report(
                {
                    **dataclasses.asdict(estimate),
                    "verdict": estimate.verdict,
                    "beats_log": estimate.beats_log,
                },
                as_json,
            )
        else:
            print(estimate)


def _in_domain(
    policy: "npalp.Policy", domain: Any, episodes: int, seed: int, steps: int | None
) -> "Evaluation":
    import jax

    with activity(f"Running {episodes} episodes"):
        key = jax.random.key(seed)
        return jax.device_get(npalp.domains.evaluate(domain, policy, key, episodes, steps=steps))


def _in_gymnasium(
    policy: "npalp.Policy", env: str, episodes: int, seed: int, steps: int | None
) -> "Evaluation":
    # An environment that prints must not break the JSON.
    with activity("Starting the environments") as show, contextlib.redirect_stdout(sys.stderr):
        finished = itertools.count(1)
        return npalp.domains.evaluate_gymnasium(
            policy,
            env,
            episodes,
            seed=seed,
            steps=steps,
            on_episode=lambda: show(f"Finished {next(finished)} of {episodes} episodes"),
        )


def summary(evaluation: "Evaluation") -> dict[str, Any]:
    import numpy as np

    returns = np.asarray(evaluation.returns, np.float64)
    return {
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "std_return": float(returns.std()),
        "mean_length": float(np.asarray(evaluation.lengths).mean()),
        "episodes_stopped_at_cap": int(np.asarray(evaluation.capped).sum()),
    }
