"""A sweep's outputs, with their intervals."""

from typing import TYPE_CHECKING, Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npalp_jax.errors import InputError

if TYPE_CHECKING:
    from npalp_jax.sweeps import Runs

STATISTICS = {"mean": "mean", "iqm": "interquartile mean"}


def sweep(
    runs: "Runs",
    output: str | None = None,
    x: str | None = None,
    *,
    statistic: str = "mean",
    label: str = "",
    axes: Axes | None = None,
) -> Figure:
    """Draw an output's "mean" or "iqm" with its 95 % interval, and a line per choice of the other settings.

    output: by default the first. x: a setting, by default the first that varies. An array is drawn against
    its entries. The legend counts each line's failed runs. Pass `axes` and a `label` to overlay sweeps.

    >>> def experiment(key, scale):
    ...     return {"draw": scale * jax.random.uniform(key)}
    >>> runs = npalp.sweep(experiment, seeds=4, grid={"scale": [1.0, 2.0]})
    >>> npalp.plot.sweep(runs).axes[0].get_xlabel()
    'scale'
    """
    output = runs.outputs[0] if output is None and runs.outputs else output or ""
    runs.require_output(output)
    if statistic not in STATISTICS:
        raise InputError(f"statistic must be one of {list(STATISTICS)}, not {statistic!r}")
    is_curve = runs.table[output].dtype == object
    if x is not None and (is_curve or x not in runs.settings):
        raise InputError(f"x must be one of {list(runs.settings)}, with an output that is one number")
    varying = [name for name in runs.settings if runs.table[name].nunique(dropna=False) > 1]
    x = None if is_curve else x or next(iter(varying or runs.settings), None)

    lines: dict[str, list[tuple[Any, Any]]] = {}
    for point, summary in runs.estimates(output):
        others = [f"{name} = {point[name]}" for name in varying if name != x]
        lines.setdefault(", ".join([label] * bool(label) + others), []).append(
            (point.get(x or "", ""), summary)
        )
    axes = axes or Figure(figsize=(6.4, 4.2), layout="constrained").subplots()
    for name, points in lines.items():
        _draw_line(axes, name, points, statistic, is_curve)
    axes.set_xlabel("entry" if is_curve else x or "", parse_math=False)
    axes.set_ylabel(f"{output}: {STATISTICS[statistic]}, 95 % interval", parse_math=False)
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
    return cast(Figure, axes.figure)


def _draw_line(axes: Axes, name: str, points: list[tuple[Any, Any]], statistic: str, is_curve: bool) -> None:
    failed, succeeded = (sum(rows[count] for _, rows in points) for count in ("failed", "runs"))
    if failed:
        name = f"{name} ({failed:,} of {failed + succeeded:,} runs failed)".strip()
    numeric = all(
        isinstance(setting, int | float | np.number) and not isinstance(setting, bool)
        for setting, _ in points
    )
    points = sorted(points, key=lambda point: point[0]) if numeric else points
    center, low, high = (
        np.concatenate([rows[statistic + end] for _, rows in points]) for end in ("", "_low", "_high")
    )
    if is_curve:
        (line,) = axes.plot(center)
        axes.fill_between(np.arange(len(center)), low, high, color=line.get_color(), alpha=0.25, linewidth=0)
    else:
        positions: Any = [setting if numeric else str(setting) for setting, _ in points]
        (line,) = axes.plot(positions, center, "o-" if numeric else "o", markersize=4)
        axes.errorbar(
            positions, center, [center - low, high - center], fmt="none", color=line.get_color(), capsize=3
        )
        if not numeric:
            for tick in axes.get_xticklabels():
                tick.set_parse_math(False)
        elif positions[0] > 0 and positions[-1] > 30 * positions[0]:
            axes.set_xscale("log")
    line.set_label(f" {name}" if name.startswith("_") else name)  # or the legend would hide it
