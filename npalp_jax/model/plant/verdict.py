"""Judge a policy on a plant, in a model of the rows that were held out from its tuning."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, as_float
from npalp_jax.data.transitions import Transitions
from npalp_jax.logs.conditions import Margin, meets_any
from npalp_jax.model.plant import structure
from npalp_jax.model.plant.identification import POOR_REWARD, Plant, obstacle
from npalp_jax.model.plant.record import Record
from npalp_jax.model.plant.simulation import Run, Simulator
from npalp_jax.policy import Estimate, Policy

DRAWS = 16
LONGEST, FEWEST_STRETCHES = 400, 8  # steps in a stretch of the log; and stretches that make a sample
WARM_UP = 6  # one part in this many of a stretch is not counted: there the policy inherits the log's error
STUDENT = 2.4  # standard errors that hold 95 % of a mean of that few stretches
MOST_ERROR = 0.25  # of the log's shortfall from its best reward: a larger standard error shows a poor model


def plant_of(policy: Policy, log: Transitions) -> Plant | None:
    """Return the plant of a checked log, if it is one to judge this policy on."""
    if obstacle(log):
        return None
    given = {role: (policy.settings or {}).get(role) for role in ("setpoints", "disturbances")}
    named = {f"given_{role}": None if places is None else tuple(places) for role, places in given.items()}
    plant = Plant(record=Record.of(log), **named)
    if policy.law is not None:
        return plant if plant.has_runs and len(plant.steered) else None
    # Cones need this model only where the observation is no state. It has no endings, which they may seek.
    return plant if not plant.record.terminal.any() and plant.is_regulated and plant.steps else None


def plant_estimate(policy: Policy, plant: Plant, seed: int, avoid: Sequence[Margin] = ()) -> Estimate:
    """Run the policy over stretches of the held-out rows, under their setpoints and disturbances."""
    record, model, random = plant.record, plant.held_out_model, np.random.default_rng([seed, 1])
    starts, length = stretches(model.rows)
    skipped = length // WARM_UP
    steps, weights = length - skipped, float(policy.discount) ** np.arange(length - skipped)
    logged = record.reward[model.rows[starts + np.arange(skipped, length)[:, None]]]
    undecided = functools.partial(
        Estimate.undecided,
        logged=float(logged.sum(axis=0).mean()),
        discounted=float((weights @ logged).mean()),
        steps=steps,
    )
    if not plant.is_identifiable:
        return undecided("the log has neither dither nor setpoint steps, so nothing can be learned from it")
    if plant.free_action.min() < structure.DITHER:
        return undecided("an input has no dither, so the log cannot separate the plant from its controller")
    if plant.reward.unexplained > POOR_REWARD:
        return undecided("the model is poor: it cannot predict the reward")
    if len(starts) < FEWEST_STRETCHES // 2 or steps < 2 * max(plant.steps, 5):
        return undecided("the log's unbroken runs are too short")

    def rewards_in(simulator: Simulator) -> tuple[Run, np.ndarray]:
        lanes = np.tile(starts, DRAWS).astype(np.int32)
        run = jax.tree.map(
            lambda field: field[skipped:], closed_loop(policy, plant, simulator, model.rows, lanes, length)
        )
        return run, np.asarray(run.reward, float).sum(axis=0).reshape(DRAWS, -1)

    run, returns = rewards_in(plant.simulator(model, DRAWS, random))
    # The model that tuned the policy flatters it, so its distance from this one bounds what both get wrong.
    other = rewards_in(plant.simulator(plant.model.on(record, model.rows, plant.steered), DRAWS, random))[1]
    model_error = np.hypot(returns.mean(axis=1).std(), (returns.mean() - other.mean()) / 2)
    own, states = returns.mean(axis=0), np.asarray(run.next_state).reshape(run.reward.size, -1)
    error, gain_error = (
        float(np.hypot(model_error, sample.std(ddof=1) / np.sqrt(len(sample))))
        for sample in (own, own - logged.sum(axis=0))
    )
    # Even a poor model can show that a policy is worse.
    is_worse = own.mean() + STUDENT * gain_error < logged.sum(axis=0).mean()
    if not (is_worse or gain_error < MOST_ERROR * steps * (record.reward.max() - logged.mean())):
        return undecided("the model is poor: fits to the log disagree on what the policy earns")
    return dataclasses.replace(
        undecided(""),
        estimated_return=float(own.mean()),
        estimated_discounted_return=float((weights @ np.asarray(run.reward, float)).mean()),
        gain_error=gain_error * STUDENT / 2,
        unknown_share=float(np.mean(policy.outside(states[::DRAWS].reshape(-1, *policy.state_shape)))),
        interval=(
            float(own.mean() - STUDENT * error),
            float(min(own.mean() + STUDENT * error, steps * record.reward.max())),
        ),
        cause=None,
        avoided_share=float(meets_any(avoid, states).mean()) if avoid else None,
    )


def stretches(rows: np.ndarray) -> tuple[np.ndarray, int]:
    """Return where among `rows` unbroken stretches of one length start, and that length."""
    first = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    lengths = np.diff(first, append=len(rows))
    length = next((size for size in range(LONGEST, 1, -1) if (lengths // size).sum() >= FEWEST_STRETCHES), 1)
    starts = [start + length * np.arange(own // length) for start, own in zip(first, lengths, strict=True)]
    return np.concatenate(starts)[: 4 * FEWEST_STRETCHES], length


def predicted(plant: Plant, start: int, steps: int) -> np.ndarray:
    """Return the states [steps, d] that the tuning model predicts on held-out rows, from the actions."""
    model = plant.model.on(plant.record, plant.held_out_model.rows, plant.steered)
    model = dataclasses.replace(model, residual=0 * model.residual)
    actions = jnp.asarray(as_float(plant.record.action[model.rows[start : start + steps], None]))
    simulator = plant.simulator(model, 1, np.random.default_rng(0))
    run = simulator.run(
        lambda time, _: (actions[time], time + 1), jnp.int32(0), np.array([start], np.int32), steps
    )
    return np.asarray(run.state[:, 0])


def closed_loop(
    policy: Policy, plant: Plant, simulator: Simulator, rows: np.ndarray, starts: np.ndarray, steps: int
) -> Run:
    """Run a policy from the logged windows at `rows[starts]`."""
    memory = as_float(plant.record.windows(rows[starts], policy.history)[:, plant.record.widths[0] :])
    return jax.device_get(
        _closed_loop(policy, simulator, () if policy.window is None else memory, starts, steps)
    )


@functools.partial(jax.jit, static_argnames="steps")
def _closed_loop(policy: Policy, simulator: Simulator, memory: Array, starts: Array, steps: int) -> Run:
    def step(memory: Array, state: jax.Array) -> tuple[Array, Array]:
        return policy.step(memory, state.reshape(len(state), *policy.state_shape))

    return simulator.run(step, memory, starts, steps)
