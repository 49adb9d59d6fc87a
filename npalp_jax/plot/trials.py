"""What `fit` tried, and what its metric measures."""

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npalp_jax.policy import Policy, Report

PROBES = 256  # logged states at which the metric's slopes are taken
MOST_COLUMNS = 24
MOST_DIRECTIONS = 4


def tuning(policy: Policy) -> Figure:
    """Draw the scores against L, if `fit` searched, and the directions of the state that matter.

    >>> data = npalp.read({"obs": [[0, 0], [1, 2], [2, 1]], "action": [1, 0, 0], "reward": [0, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> npalp.plot.tuning(policy).axes[0].get_title()
    'Columns'
    """
    policy.require_solved()
    panels = 2 if policy.report is None else 3
    figure = Figure(figsize=(4.6 * panels, 4.2), layout="constrained")
    *scores, columns, directions = figure.subplots(1, panels)
    if policy.report is not None:
        _draw_scores(scores[0], policy.report)
    _draw_metric(columns, directions, policy)
    return figure


def _draw_scores(axes: Axes, report: Report) -> None:
    families: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for trial in report.trials:
        point = float(np.mean(trial.lipschitz)), trial.score
        families.setdefault((trial.metric, trial.neighbors), []).append(point)
    singles = [points[0] for points in families.values() if len(points) == 1]
    for (metric, neighbors), points in families.items():
        if len(points) > 1:
            label = metric + f", {neighbors} neighbours" * (neighbors > 1)
            axes.plot(*np.transpose(sorted(points)), ".-", label=label)
    if singles:
        axes.plot(*np.transpose(singles), ".", color="0.6", label="other trials", zorder=1)
    axes.plot(np.mean(report.chosen.lipschitz), report.chosen.score, "k*", markersize=12, label="chosen")
    axes.set(xlabel="Lipschitz constant L", ylabel=f"score in the {report.judge}", title="Trials")
    if all(lipschitz > 0 for points in families.values() for lipschitz, _ in points):
        axes.set_xscale("log")
    axes.legend(fontsize="small")


def _draw_metric(columns: Axes, directions: Axes, policy: Policy) -> None:
    states = np.asarray(policy.centered_state)[np.asarray(policy.valid)]
    slope = jax.jacrev(lambda state: policy.metric.embed_centered(state[None])[0])
    slopes = np.asarray(jax.vmap(slope)(states[:: -(-len(states) // PROBES)]), float).reshape(
        -1, states[0].size
    )
    # Distance per standard deviation of each column, so that units play no part.
    slopes *= states.reshape(len(states), -1).std(axis=0) * np.sqrt(policy.cones.apex.shape[1] / len(slopes))
    weight = np.linalg.norm(slopes, axis=0)
    shown = np.sort(np.argsort(-weight, kind="stable")[:MOST_COLUMNS])
    given = policy.notes.state_names
    names = [given[column] if len(given) == len(weight) else f"state {column}" for column in shown]

    _, stretch, mixes = np.linalg.svd(slopes, full_matrices=False)
    mixes = mixes[stretch >= 1e-4 * stretch[0]][:MOST_DIRECTIONS]
    columns.barh(np.arange(len(shown)), weight[shown])
    columns.set(xlabel="distance per standard deviation", title="Columns", ylim=(len(shown) - 0.5, -0.5))
    image = directions.imshow(mixes[:, shown].T, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
    directions.set_xticks(range(len(mixes)), [f"{size:.2g}" for size in stretch[: len(mixes)]])
    directions.set(xlabel="distance per standard deviation", title="Directions")
    directions.figure.colorbar(image, label="share of each column")
    for axes in (columns, directions):
        # Names are users' text, in which a dollar sign must not start mathematics.
        axes.set_yticks(range(len(shown)), names, parse_math=False)
