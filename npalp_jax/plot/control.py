"""A controller at work in the model of its plant, and that model against rows that it was not fitted on."""

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from npalp_jax.data.transitions import Transitions, component_names
from npalp_jax.errors import InputError
from npalp_jax.model.dataset import one_blas_thread
from npalp_jax.model.estimation import log_for
from npalp_jax.model.plant.identification import Plant
from npalp_jax.model.plant.verdict import closed_loop, plant_of, predicted, stretches
from npalp_jax.policy import Policy

MOST_ROWS = 4  # of the outputs, and of the inputs
LOGGED, MODELLED = "0.55", "C0"


def control(policy: Policy, data: Transitions) -> Figure:
    """Draw a held-out stretch of the log with a setpoint step, and what a policy would have done in it.

    Args:
        policy: one with a linear law.
        data: a log of its plant.

    Returns:
        A figure. On the left are the outputs and inputs under the policy, in the model, beside the logged
        ones. On the right is the model's prediction from the logged inputs alone.

    >>> valve = np.random.default_rng(0).normal(size=1000)
    >>> level = np.convolve(valve, 0.8 ** np.arange(-1, 60) * (np.arange(61) > 0))[:1000]
    >>> log = {"level": level, "valve": valve}
    >>> data = npalp.read(log, state="level", action="valve", reward="-next_level**2")
    >>> npalp.plot.control(npalp.fit(data, 0.9), data).axes[0].get_ylabel()
    'level'
    """
    with one_blas_thread():
        return _figure(policy, plant_of(policy, log_for(policy, data)))


def _figure(policy: Policy, plant: Plant | None) -> Figure:
    if policy.law is None or plant is None:
        raise InputError("this picture needs a policy with a linear law, and an unbroken log of its plant")
    record, rows, (starts, length) = (
        plant.record,
        plant.held_out_model.rows,
        stretches(plant.held_out_model.rows),
    )
    start = max(starts, key=lambda start: _excitement(plant, rows[start : start + length]))
    shown, random = rows[start : start + length], np.random.default_rng(0)
    simulator = plant.simulator(plant.held_out_model, 1, random)
    run = jax.tree.map(
        lambda field: field[:, 0],
        closed_loop(policy, plant, simulator, rows, np.array([start], np.int32), length),
    )
    forecast = predicted(plant, start, length)

    targets = {target.column: target for target in plant.reward.targets}
    outputs = sorted(plant.steered.tolist(), key=lambda column: column not in targets)[:MOST_ROWS]
    states = policy.notes.state_names or component_names("state", policy.state_shape)
    actions = (policy.notes.action_names or component_names("action", policy.action.shape[1:]))[:MOST_ROWS]
    figure = Figure(figsize=(12, 1 + 1.7 * (len(outputs) + len(actions))), layout="constrained")
    grid = figure.subplots(len(outputs) + len(actions), 2, sharex=True)
    for (left, right), column in zip(grid, outputs, strict=False):
        _draw(left, states[column], record.state[shown, column], run.state[:, column], "policy")
        _draw(right, states[column], record.state[shown, column], forecast[:, column], "model")
        if (target := targets.get(column)) is not None:
            wanted = (
                np.full(length, target.value)
                if target.setpoint is None
                else record.state[shown, target.setpoint]
            )
            left.step(np.arange(length), wanted, "k--", where="post", linewidth=1, label="setpoint")
    for (left, right), name, logged, own in zip(
        grid[len(outputs) :], actions, record.action[shown].T, run.action.T, strict=False
    ):
        _draw(left, name, logged, own, "policy")
        _draw(right, name, logged, None, "")
    titles = (
        "The policy in the model, and the log",
        "The model's prediction of held-out rows, from the inputs",
    )
    for top, bottom, title in zip(grid[0], grid[-1], titles, strict=True):
        top.set_title(title)
        top.legend(fontsize="small", ncols=3)
        bottom.set_xlabel("step")
    return figure


def _excitement(plant: Plant, rows: np.ndarray) -> float:
    """Return the largest setpoint step in a stretch's first half; with no setpoint, the largest change."""
    columns = np.array(plant.setpoints or plant.steered)
    values = plant.record.state[np.ix_(rows[len(rows) // 10 : len(rows) // 2 + 2], columns)]
    return float(
        (abs(np.diff(values, axis=0)) / (plant.record.state[:, columns].std(axis=0) + 1e-12)).max(initial=0)
    )


def _draw(axes: Axes, name: str, logged: np.ndarray, modelled: np.ndarray | None, label: str) -> None:
    axes.plot(logged, color=LOGGED, linewidth=1, label="log")
    if modelled is not None:
        axes.plot(modelled, color=MODELLED, label=label)
    axes.set_ylabel(name, parse_math=False)  # users' text, in which a dollar sign must not start mathematics
