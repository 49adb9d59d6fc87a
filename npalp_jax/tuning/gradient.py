"""Tune a linear law, and then its corrections, by gradient descent through a plant's model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from npalp_jax._util.arrays import Array
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.logs.conditions import Margin
from npalp_jax.model.plant.identification import Plant
from npalp_jax.model.plant.record import spread
from npalp_jax.model.plant.simulation import Run, Simulator
from npalp_jax.policy.law import Law, Limits
from npalp_jax.policy.window import Window, window_columns

DRAWS, LANES = 8, 32  # of the model, and rollouts in a batch
UPDATES, LEARNING_RATE = 300, 0.06
ACTION_UNIT = 0.2  # of an input's deviation: the move that a weight of 1 gives
SHRINKAGE = 0.05  # added to the features' correlations before whitening, so that rare ones get no large steps
MOVE_PRICE = 1.2  # for a move over the logged range, in the log's mean shortfalls of reward
OUTSIDE_PRICE = 3.0  # the same, for lying a whole range beyond the log, where the model is a guess
AVOID_PRICE, AVOID_WIDTH = (
    30.0,
    0.05,
)  # the same, for each deviation of a margin; and where that starts to bite
LEAST_CHANGE = 0.05  # of a column's deviation
OUTLIER = 2.0  # medians: a longer gradient comes from an unstable run, is mostly noise, and is cut to this
IMITATION_PENALTIES = (1e-4, 1e-2, 1.0, 100.0)
DECAY = 3e-4  # of the corrections' squares, which keeps them from fitting the replayed rows


@pytree
class Objective:
    """The mean cost of a step, in units of the log's mean shortfall from its best reward."""

    reward_unit: Array
    move_price: Array  # [m]
    low: Array  # [d + m]: the logged range of the state and the action
    high: Array
    margin_scale: Array  # the deviation of each margin
    margins: tuple[Margin, ...] = static()

    def __call__(self, run: Run) -> jax.Array:
        move, reached, action = (
            jnp.reshape(x, (run.reward.size, -1)) for x in (run.move, run.next_state, run.action)
        )
        levels, low, high = jnp.concatenate([reached, action], 1), self.low[None], self.high[None]
        beyond = jnp.maximum(jnp.maximum(low - levels, levels - high), 0) / jnp.where(
            high > low, high - low, 1
        )
        cost = (jnp.abs(move) @ self.move_price - run.reward.ravel()) / self.reward_unit
        cost += OUTSIDE_PRICE * (beyond**2).sum(axis=1)
        for margin, scale in zip(self.margins, self.margin_scale, strict=True):
            cost += AVOID_PRICE * AVOID_WIDTH * jax.nn.softplus(margin(reached) / (scale * AVOID_WIDTH) + 1)
        return cost.mean()


@pytree
class Family:
    """The laws whose action is `base` plus weights on whitened features of the window."""

    window: Window
    base: Law
    features: Array  # [w + 1, p]
    action_unit: Array  # [m]

    @classmethod
    def of(cls, plant: Plant, window: Window, limits: Limits, integrates: bool) -> "Family":
        """If it `integrates`, a move is linear in errors and changes alone, so rest needs an error of 0."""
        record, steps, (d, m) = plant.record, window.steps, window.widths
        seen, acted = window_columns(d, m, steps)
        center = np.empty(seen.size + acted.size)
        center[seen], center[acted] = record.state.mean(axis=0), record.action.mean(axis=0)
        unit = np.eye(len(center) + 1)
        differences, levels = record.differences(steps, np.arange(d))
        differences = np.r_[differences, np.zeros((1, differences.shape[1]))]
        errors = [
            unit[column] + unit[-1] * (center[column] - value)
            if setpoint is None
            else unit[column] - unit[setpoint] + unit[-1] * (center[column] - center[setpoint])
            for column, setpoint, value in plant.reward.targets
        ]
        first = (
            np.transpose(errors)
            if integrates
            else np.column_stack([*errors, differences[:, :levels], unit[-1]])
        )
        features, rows = np.c_[first, differences[:, levels:]], record.rows(steps, held_out=False)
        values = _inputs(plant, rows, center, steps) @ features
        size = np.sqrt((values**2).mean(axis=0))
        # A calm log has tiny changes, on which a modest weight would be a huge gain.
        least = np.zeros(len(unit))
        least[seen], least[acted] = (
            LEAST_CHANGE * record.state.std(axis=0),
            ACTION_UNIT * record.action.std(axis=0),
        )
        size = np.maximum(size, (abs(features) * least[:, None]).max(axis=0))
        size = np.where(size > 1e-9 * abs(center).max(), size, np.inf)
        strength, axes = np.linalg.eigh((values / size).T @ (values / size) / len(rows))
        gain = np.outer(unit[-1], record.action.mean(axis=0))
        gain[acted[:1].ravel(), np.arange(m if steps else 0)] = 1
        return cls(
            window=window,
            base=Law(center=center, gain=gain, limits=limits),
            features=features / size @ (axes / np.sqrt(strength + SHRINKAGE)) @ axes.T,
            action_unit=ACTION_UNIT * np.nan_to_num(spread(record.action), posinf=0),
        )

    def imitations(self, plant: Plant) -> list[np.ndarray]:
        """Return weights [p, m] that fit the logged actions ever more loosely: the first may be unstable."""
        rows = plant.record.rows(self.window.steps, held_out=False)
        inputs = _inputs(plant, rows, np.asarray(self.base.center), self.window.steps)
        design, wanted = inputs @ self.features, plant.record.action[rows] - inputs @ self.base.gain
        gram, moment = design.T @ design / len(rows), design.T @ wanted / len(rows)
        moment /= np.where(self.action_unit > 0, self.action_unit, np.inf)
        return [
            np.linalg.solve(gram + penalty * np.eye(len(gram)), moment) for penalty in IMITATION_PENALTIES
        ]

    def gain(self, weights: Array) -> Array:
        """Return the gain in the log's units, for weights [p, m]."""
        return self.features @ (weights * self.action_unit[None])

    def linear(self, weights: Array) -> Law:
        return dataclasses.replace(self.base, gain=self.base.gain + self.gain(weights))

    def corrected(self, weights: Array) -> Law:
        """Return the base with these weights [c, p, m] in its corrections."""
        assert self.base.corrections is not None
        gain = self.features[None] @ (weights * self.action_unit[None, None])
        return dataclasses.replace(
            self.base, corrections=dataclasses.replace(self.base.corrections, gain=gain)
        )


def _inputs(plant: Plant, rows: np.ndarray, center: np.ndarray, steps: int) -> np.ndarray:
    return np.c_[plant.record.windows(rows, steps) - center, np.ones(len(rows))]


@functools.partial(jax.jit, static_argnames="horizon")
def descend(
    family: Family,
    weights: Array,
    simulator: Simulator,
    objective: Objective,
    memory: Array,
    starts: Array,
    horizon: int,
) -> jax.Array:
    """Run Adam on batches of rollouts, from the rows and residual lags in `starts` [updates, 2, lanes].

    `memory` is the law's at each fitted row.
    """
    is_linear = family.base.corrections is None

    def loss(weights: jax.Array, draw: jax.Array, starts: jax.Array) -> jax.Array:
        law = family.linear(weights) if is_linear else family.corrected(weights)
        run = dataclasses.replace(simulator, weights=draw[None]).run(
            functools.partial(law.step, family.window, None), memory[starts[0]], starts[0], horizon, starts[1]
        )
        return objective(run) + (0 if is_linear else DECAY * (weights**2).sum())

    schedule = optax.warmup_cosine_decay_schedule(0, LEARNING_RATE, len(starts) // 20, len(starts))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.95))

    def update(now: tuple[Any, Any], starts: jax.Array) -> tuple[tuple[Any, Any], None]:
        each = jax.vmap(jax.grad(loss), (None, 0, 1))(now[0], simulator.weights, starts.reshape(2, DRAWS, -1))
        each = jnp.where(jnp.isfinite(each), each, 0).reshape(DRAWS, -1)
        length = jnp.linalg.norm(each, axis=1) + 1e-20
        mean = jnp.minimum(1, OUTLIER * jnp.median(length) / length) @ each / DRAWS
        change, state = adam.update(mean.reshape(weights.shape), now[1])
        return (now[0] + change, state), None

    with jax.numpy_dtype_promotion("standard"):  # Optax mixes its step count with floats
        return lax.scan(update, (jnp.asarray(weights), adam.init(weights)), jnp.asarray(starts))[0][0]
