"""`npalp demo`."""

from pathlib import Path
from typing import Annotated

import typer

import npalp_jax as npalp
from npalp_jax._util.progress import activity
from npalp_jax.cli.arguments import AsJson
from npalp_jax.cli.cache import keep_compiled_code
from npalp_jax.cli.destination import Destination
from npalp_jax.cli.evaluate import summary
from npalp_jax.cli.output import print_report


def demo(
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="Random episodes to learn from.")] = 400,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="Seed of collection and evaluation.")] = 0,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The picture. By default npalp-demo.png, or a free name."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Collect, solve and evaluate the paper's inverted pendulum, and draw its value and policy."""
    with activity("Collecting random episodes"):
        import jax

        destination = Destination(output, "npalp-demo.png")
        npalp.plot.picture_format(destination.path)
        keep_compiled_code()
        domain, keys = npalp.domains.InvertedPendulum(), jax.random.split(jax.random.key(seed))
        data = jax.device_get(npalp.domains.collect(domain, keys[0], episodes).data)
    policy = npalp.fit(
        data, domain.discount, lipschitz=domain.lipschitz, metric=domain.metric(data), neighbors=1
    )
    with activity("Evaluating and drawing"):
        evaluation = npalp.domains.evaluate(domain, policy, keys[1], episodes=20)
        with destination.writing() as path:
            npalp.plot.save(npalp.plot.value_and_action(policy), path)
    report = {
        "domain": "inverted pendulum",
        "transitions": int(data.valid.sum()),
        "logged_return": float(data.reward[data.valid].sum() / episodes),
        **summary(evaluation),
        "best_possible": domain.evaluation_steps,
        "picture": str(destination.path),
    }
    print_report(report, as_json)
