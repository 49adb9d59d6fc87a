"""Values, actions, and the path in L."""

import numpy as np
from matplotlib.figure import Figure

from npalp_jax.errors import InputError
from npalp_jax.lp.path import Path as LipschitzPath
from npalp_jax.policy import Policy

RESOLUTION = 300


def value_and_action(policy: Policy) -> Figure:
    """Draw the value and the action over the logged range of a two-column state, with the samples on top.

    >>> data = npalp.read({"obs": [[0, 0], [1, 2], [2, 1]], "action": [1, 0, 0], "reward": [0, 1, 1]})
    >>> policy = npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1)
    >>> npalp.plot.save(npalp.plot.value_and_action(policy), "policy.png")
    """
    if policy.state_shape != (2,):
        raise InputError(f"only states of two columns can be drawn, not shape {policy.state_shape}")
    centered = np.asarray(policy.centered_state, np.float64)[np.asarray(policy.valid)]
    logged = np.asarray(policy.metric.uncentered(centered))
    x, y = np.linspace(logged.min(axis=0), logged.max(axis=0), RESOLUTION).T
    grid = np.stack(np.meshgrid(x, y), axis=-1)
    action = np.asarray(policy.act(grid)).reshape(RESOLUTION, RESOLUTION, -1)[..., 0]
    x_name, y_name = policy.notes.state_names or ("state 0", "state 1")
    action_name = (*policy.notes.action_names, "action")[0]

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = (
        ("Value", "value", np.asarray(policy.value(grid)), "viridis"),
        ("Policy", action_name, action, "RdBu_r"),
    )
    for axes, (title, quantity, image, colors) in zip(figure.subplots(1, 2), panels, strict=True):
        mesh = axes.pcolormesh(x, y, image, cmap=colors, rasterized=True)
        axes.plot(
            *logged[:: -(-len(logged) // 2000)].T, "k.", markersize=1.5, alpha=0.5, label="logged states"
        )
        axes.set_title(title)
        # Names are users' text, in which a dollar sign must not start mathematics.
        axes.set_xlabel(x_name, parse_math=False)
        axes.set_ylabel(y_name, parse_math=False)
        figure.colorbar(mesh).set_label(quantity, parse_math=False)
        axes.legend(loc="upper left", markerscale=5)
    return figure


def path(path: LipschitzPath, rows: int = 12) -> Figure:
    """Draw values, their slopes and the number of basic samples against L, for evenly spread rows.

    Args:
        path: from `npalp.path`.
        rows: how many rows of the log to draw.

    >>> data = npalp.read({"obs": [0.0, 1.0, 2.0], "action": [1, 0, 0], "reward": [0, 1, 1]})
    >>> npalp.plot.save(npalp.plot.path(npalp.path(data, [0.5, 2.0, 4.0], 0.5)), "path.png")
    """
    solved = np.flatnonzero(~np.isnan(path.error_bound))
    if np.ndim(path.lipschitz) != 1 or not solved.size:
        raise InputError("this needs one path with at least one solved point")
    solved = solved[np.argsort(np.asarray(path.lipschitz)[solved])]
    lipschitz, q, slope, basic = (
        np.asarray(field)[solved] for field in (path.lipschitz, path.q, path.slope, path.basic_samples)
    )
    valid = np.isfinite(q[0])
    shown = np.flatnonzero(valid)[:: -(-valid.sum() // rows)]

    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True)
    for axes, curves, style in ((panels[0], q, "default"), (panels[1], slope, "steps-post")):
        lines = axes.plot(lipschitz, curves[:, shown], color="0.7", linewidth=0.8, drawstyle=style)
        mean = axes.plot(lipschitz, curves[:, valid].mean(axis=1), ".-", drawstyle=style)
        axes.legend([lines[0], mean[0]], ["single rows", "mean"])
    panels[2].plot(lipschitz, basic, ".-")
    panels[2].yaxis.get_major_locator().set_params(integer=True)
    for axes, name in zip(panels, ("value q", "slope dq/dL", "basic samples"), strict=True):
        axes.set(xlabel="Lipschitz constant L", ylabel=name)
    if lipschitz[0] > 0 and lipschitz[-1] > 30 * lipschitz[0]:
        panels[0].set_xscale("log")
    return figure
