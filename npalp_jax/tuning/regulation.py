"""A plant's controller: a linear law, corrected at the LP's cones where the model finds that it pays."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from npalp_jax._util.arrays import Array, as_float
from npalp_jax._util.background import in_background
from npalp_jax._util.padding import pad_rows
from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.logs.conditions import Margin
from npalp_jax.model.plant.arx import representatives
from npalp_jax.model.plant.identification import Plant
from npalp_jax.model.plant.record import Record, spread
from npalp_jax.model.plant.simulation import Simulator
from npalp_jax.model.plant.verdict import plant_estimate
from npalp_jax.policy import Policy, Report
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.law import Corrections, Law
from npalp_jax.policy.report import Trial
from npalp_jax.policy.window import Window
from npalp_jax.tuning import gradient
from npalp_jax.tuning.gradient import DRAWS, LANES, UPDATES, Family, Objective
from npalp_jax.tuning.requirements import Requirements

LP_ROWS = 4096
CONES = 12  # that get a correction
SHARPNESS = 3.0  # of the blend: a cone's weight falls by e to this power over its usual distance
HORIZON = 80, 200  # of a rollout; within this range it lasts five windows, or the discount's horizon
JUDGED_LANES = 128
CLEAR_GAIN = 0.03  # of the linear law's cost, that the cones must save to be used

Solve = Callable[..., Policy]


def regulate(
    log: Transitions,
    plant: Plant,
    wanted: Requirements,
    discount: float,
    *,
    history: int | None,
    seed: int,
    solve: Solve,
    show: Callable[[str], None],
) -> Policy:
    """Return the policy with its report. `solve` gives the LP's policy for a log and an L."""
    record, random = plant.record, np.random.default_rng(seed)
    if not len(plant.steered):
        raise InputError("the actions move no column of the state, so there is nothing to control")
    values = in_background(_solved, log, record, discount, solve)  # it mostly compiles, on one core
    steps = plant.steps if history is None else history
    steps = max(steps, int(np.isfinite(wanted.max_move).any()))  # a move is measured from the last action
    show("Identifying the plant")
    simulator = plant.simulator(plant.model, DRAWS, random)
    margins, trips = list(wanted.margins), _trips(record)
    objective = _objective(record, wanted, margins + [margin for _, margin in trips])
    window = Window(usual_action=_usual_action(record), steps=steps, observation_shape=log.state.shape[1:])
    integrates = plant.reward.only_tracks and len(plant.reward.targets) == record.widths[1] and steps > 0
    family = Family.of(plant, window, wanted.limits(record), integrates)
    rows = plant.model.rows
    memory = as_float(pad_rows(record.windows(rows, steps)[:, record.widths[0] :], len(simulator.windows)))
    horizon = int(np.clip(max(5 * plant.steps, 1 / (1 - discount)), *HORIZON))

    def descend(family: Family, weights: np.ndarray) -> np.ndarray:
        starts = random.integers(len(rows), size=(UPDATES, 2, LANES), dtype=np.int32)
        found = gradient.descend(family, as_float(weights), simulator, objective, memory, starts, horizon)
        return np.asarray(found, float)

    guard, judge = Guard.of(record.state, ()), plant.simulator(plant.model, DRAWS, random)
    starts = random.integers(len(rows), size=JUDGED_LANES, dtype=np.int32)

    def cost(law: Law) -> float:
        found = _cost(law, window, guard, judge, objective, memory[starts], starts, 2 * horizon)
        return float(np.nan_to_num(found, nan=np.inf))

    show("Tuning the linear law")
    imitations = family.imitations(plant)
    laws = {"imitation of the log's controller": family.linear(imitations[0])}
    if plant.is_identifiable:
        first = min(imitations, key=lambda weights: cost(family.linear(weights)))
        laws = {"linear law": min(family.linear(descend(family, first)), family.linear(first), key=cost)}
    show("Solving for the values")
    policy = values.result()
    if plant.is_identifiable and (plant.model.features.points is not None or objective.margins):
        show("Tuning the corrections at the cones")
        base = dataclasses.replace(
            laws["linear law"], corrections=_blank_corrections(policy, record, laws["linear law"])
        )
        # Where a setpoint lies in a condition to avoid, the corrections must hold an error.
        wider = Family.of(plant, window, base.limits, integrates and not objective.margins)
        wider = dataclasses.replace(wider, base=base)
        laws["linear law and cones"] = wider.corrected(
            descend(wider, np.zeros((CONES, wider.features.shape[1], record.widths[1])))
        )

    costs = {parts: cost(law) for parts, law in laws.items()}
    best, floor = min(costs, key=costs.__getitem__), -record.reward.max() / objective.reward_unit
    if costs[plain := next(iter(costs))] - costs[best] < CLEAR_GAIN * (costs[plain] - floor):
        best = plain
    policy = dataclasses.replace(policy, window=window, law=laws[best], guard=guard)
    show("Estimating the return")
    trials = [
        Trial(
            metric="standardised",
            lipschitz=float(policy.lipschitz),
            neighbors=1,
            score=float(-costs[parts] * objective.reward_unit / (1 - discount)),
            parts=parts,
            reason="too small a gain for the cones to be trusted" if costs[parts] < costs[best] else None,
        )
        for parts in sorted(costs, key=lambda parts: parts != best)
    ]
    limits, names = laws[best].limits, wanted.state_names
    report = Report(
        trials=tuple(trials),
        estimate=plant_estimate(policy, plant, seed, margins),
        judge="model",
        searched_rows=len(rows),
        pooled=False,
        ignored_columns=(),
        history=steps,
        setpoints=tuple(names[column] for column in plant.setpoints),
        disturbances=tuple(names[column] for column in plant.disturbances),
        bounds=tuple(zip(wanted.action_names, limits.low.tolist(), limits.high.tolist(), strict=True)),
        avoid=(*wanted.avoid, *(text.format(*names) for text, _ in trips)),
    )
    return dataclasses.replace(policy, report=report)


@functools.partial(jax.jit, static_argnames="steps")
def _cost(
    law: Law,
    window: Window,
    guard: Guard,
    simulator: Simulator,
    objective: Objective,
    memory: Array,
    starts: Array,
    steps: int,
) -> jax.Array:
    """Replay the log backwards, so that a law gains nothing from having learned its setpoint steps."""
    return objective(
        simulator.run(functools.partial(law.step, window, guard), memory, starts, steps, pace=-1)
    )


def _objective(record: Record, wanted: Requirements, margins: list[Margin]) -> Objective:
    reward, span = record.reward[~record.terminal], np.ptp(record.action, axis=0)
    unit, levels = (reward.max() - reward.mean()) or 1.0, np.c_[record.state, record.action]
    usual_price = gradient.MOVE_PRICE * unit / np.where(span > 0, span, np.inf) / len(span)
    return Objective(
        reward_unit=np.asarray(unit),
        move_price=np.where(np.isnan(wanted.move_price), usual_price, wanted.move_price),
        low=levels.min(axis=0),
        high=levels.max(axis=0),
        margin_scale=np.array(
            [np.std(np.asarray(margin(as_float(record.state)), float)) or 1.0 for margin in margins]
        ),
        margins=tuple(margins),
    )


def _trips(record: Record) -> list[tuple[str, Margin]]:
    """Return the thresholds beyond which the log always ends, each as a template of names and as a margin."""
    found: list[tuple[str, Margin]] = []
    for column, values in enumerate(record.state.T):
        for sign, relation in ((1, ">"), (-1, "<")):
            most = float((sign * values[~record.terminal]).max())
            if 4 * (sign * values[record.terminal] > most).sum() > record.terminal.sum():
                margin = functools.partial(lambda k, s, top, state: s * state[:, k] - top, column, sign, most)
                found.append((f"{{{column}}} {relation} {sign * most:.6g}", margin))
    return found


def _usual_action(record: Record) -> np.ndarray:
    """Regress the action on the observation."""
    mean, scale = record.state.mean(axis=0), spread(record.state)
    scores = (record.state - mean) / scale
    gram = scores.T @ scores + 0.01 * len(scores) * np.eye(len(mean))
    slope = np.linalg.solve(gram, scores.T @ record.action) / scale[:, None]
    return np.r_[slope, [record.action.mean(axis=0) - mean @ slope]]


def _solved(log: Transitions, record: Record, discount: float, solve: Solve) -> Policy:
    """Solve the LP on the observation alone, with values that may cross their range in a deviation."""
    valid = np.zeros_like(log.valid)
    valid[record.source[:: -(-len(record.source) // LP_ROWS)]] = True
    lipschitz = (np.ptp(record.reward) or 1.0) / (1 - discount)
    return solve(dataclasses.replace(log, valid=valid), lipschitz=lipschitz, show=lambda _: None)


def _blank_corrections(policy: Policy, record: Record, law: Law) -> Corrections:
    """Choose cones that cover the log, and soften their envelope."""
    (d, m), scale = record.widths, 1 / spread(record.state)
    logged = policy.metric.uncentered(np.asarray(policy.centered_state, float)[np.asarray(policy.row)])
    apex = (logged.reshape(-1, d) - law.center[:d]) * scale
    chosen, distance = representatives(apex, CONES)
    slope = SHARPNESS / distance
    return Corrections(
        scale=scale * slope,
        apex=apex[chosen] * slope,
        height=np.asarray(policy.cones.height, float)[chosen] / float(policy.lipschitz) * slope,
        gain=np.zeros((CONES, len(law.gain), m)),
    )
