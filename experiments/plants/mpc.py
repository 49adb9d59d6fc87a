"""The usual industrial alternative: a linear model identified by least squares, under MPC.

It is told which columns are controlled, and the inputs' true limits. The model is in differences, so the
controller has integral action, as in generalised predictive control.
"""

import numpy as np
from scipy.optimize import lsq_linear

ORDER, HORIZON = 30, 60
MOVES = (0, 1, 2, 4, 7, 12)  # the steps at which the planned input may change


def identify(plant, log):
    """Return the weights from the latest changes of the measurements and inputs to the next change."""
    measured = np.r_[log["state"], log["next_state"][-1:]][:, : -len(plant.scale)]
    changes = np.c_[np.diff(measured, axis=0)[:-1], np.diff(log["action"], axis=0)]
    past = np.lib.stride_tricks.sliding_window_view(changes, ORDER, axis=0).transpose(0, 2, 1)
    design, size = past.reshape(len(past), -1), np.tile(changes.std(axis=0), ORDER)
    design = design / size
    wanted = np.diff(measured, axis=0)[ORDER:]
    return np.linalg.solve(design.T @ design + np.eye(len(size)), design.T @ wanted) / size[:, None]


def controller(plant, weights, move_weight):
    """Minimise the squared scaled errors and moves over the horizon, within the limits."""
    count, (past_size, width) = len(plant.scale), weights.shape
    inputs, unit = past_size // ORDER - width, np.eye(past_size + len(MOVES) * (past_size // ORDER - width))
    # Each quantity is a linear map of the past changes and the planned moves.
    past, moves = unit[:, :past_size].copy(), unit[:, past_size:].reshape(len(unit), len(MOVES), inputs)
    level, errors = 0.0, []
    for step in range(HORIZON):
        past[:, -inputs:] = moves[:, MOVES.index(step)] if step in MOVES else 0
        change = past @ weights
        level = level + change[:, :count]
        errors.append(level / plant.scale)
        past = np.c_[past[:, width + inputs :], change, np.zeros((len(unit), inputs))]
    free, forced = np.split(np.concatenate(errors, axis=1), [past_size])
    differencing = np.eye(len(forced)) - np.eye(len(forced), k=-inputs)
    matrix = np.r_[forced.T, move_weight / np.ptp(plant.limits) * np.eye(len(forced))] @ differencing
    basis, triangle = np.linalg.qr(matrix)
    history, before, applied = None, None, None

    def control(observation):
        nonlocal history, before, applied
        measured = observation[:, :width]
        if history is None:
            history, before = np.zeros((len(measured), past_size)), measured
            applied = np.tile(np.array(plant.rest, float), (len(measured), 1))
        history = np.c_[history[:, width + inputs :], measured - before, np.zeros_like(applied)]
        error = (
            np.tile((measured[:, :count] - observation[:, -count:]) / plant.scale, HORIZON) + history @ free
        )
        targets, held = -error @ basis[: error.shape[1]], np.tile(applied, len(MOVES))
        plans = [
            lsq_linear(triangle, target, (plant.limits[0] - own, plant.limits[1] - own), "bvls").x
            for target, own in zip(targets, held, strict=True)
        ]
        history[:, -inputs:] = np.array(plans)[:, :inputs]
        before, applied = measured, applied + history[:, -inputs:]
        return applied

    return control


def best_score(plant, log):
    """Return the best score over the weights on moves, chosen on the true plant as the PI's gains are."""
    weights = identify(plant, log)
    return min(plant.score(controller(plant, weights, move_weight)) for move_weight in (3, 10, 30, 100))
