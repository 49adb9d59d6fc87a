"""Choose a policy's form: a linear law under the cones, or cones alone, with history or not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.logs.conditions import meets_any
from npalp_jax.model.dataset import Dataset, one_blas_thread
from npalp_jax.model.domain import LearnedModel
from npalp_jax.model.plant import stacking
from npalp_jax.model.plant.identification import Plant, obstacle
from npalp_jax.model.plant.record import Record
from npalp_jax.model.plant.verdict import plant_estimate, plant_of
from npalp_jax.policy import Policy
from npalp_jax.tuning.regulation import regulate
from npalp_jax.tuning.requirements import Requirements

AVOID_CHARGE = 5  # ranges of the reward, that cones lose on a step into a condition to avoid
EPISODES = 64  # in the model, that give the share of such steps


def fit_any_form(
    log: Transitions,
    discount: float,
    given: Mapping[str, Any],
    fit_cones: Callable[..., Policy],
    solve_under_law: Callable[..., Policy],
    *,
    paper_options: list[str],
    had_law: bool,
    history: int | None,
    seed: int,
    show: Callable[[str], None],
) -> Policy:
    """`given` holds the requirements, and `paper_options` names what was given for the paper's policy."""
    wanted = Requirements.of(log, given)
    cause = f"{paper_options[0]} is for the paper's policy" if paper_options else obstacle(log)
    with one_blas_thread():
        plant = None
        if not paper_options and log.probability.shape[1] == 1:
            plant = Plant(
                record=Record.of(log),
                given_setpoints=wanted.setpoints,
                given_disturbances=wanted.disturbances,
            )
            cause = cause or (None if plant.has_runs else "its rows do not follow each other in time")
        if (wanted.need_a_law or had_law) and cause:
            raise InputError(
                f"limits, setpoints and disturbances need a linear law, which this fit cannot have: {cause}"
            )
        if plant and not cause and (wanted.need_a_law or had_law or plant.is_regulated):
            policy = regulate(
                log, plant, wanted, discount, history=history, seed=seed, solve=solve_under_law, show=show
            )
            return dataclasses.replace(policy, settings=wanted.as_keywords())
        steps = history if history is not None or plant is None else stacking.needed_steps(plant)

    charged = _charged(log, wanted, discount) if wanted.avoid else log
    solved = stacking.stacked(charged, steps) if steps else charged
    policy = fit_cones(solved)
    if wanted.avoid and policy.report is not None:
        share = _avoided_share(policy, solved, wanted, discount, seed)
        estimate = dataclasses.replace(policy.report.estimate, avoided_share=share, ends_sooner=False)
        policy = dataclasses.replace(
            policy, report=dataclasses.replace(policy.report, estimate=estimate, avoid=wanted.avoid)
        )
    elif paper_options and policy.report is not None and not steps:
        with one_blas_thread():  # the search's model knows no dead time, and would flatter a plant's policy
            if (plant := plant_of(policy, log)) is not None:
                report = dataclasses.replace(policy.report, estimate=plant_estimate(policy, plant, seed))
                policy = dataclasses.replace(policy, report=report)
    policy = stacking.with_window(policy, log, steps) if steps else policy
    return dataclasses.replace(policy, settings=wanted.as_keywords())


def _charged(log: Transitions, wanted: Requirements, discount: float) -> Transitions:
    """Take the charge from each reward. An episode that ends in a condition pays it for ever."""
    rows, successors = log.terminal.shape
    reached = np.where(
        log.terminal[..., None], log.state.reshape(rows, 1, -1), log.next_state.reshape(rows, successors, -1)
    )
    is_avoided = meets_any(wanted.margins, reached.reshape(rows * successors, -1)).reshape(rows, -1)
    share = (is_avoided * log.probability * np.where(log.terminal, 1 / (1 - discount), 1)).sum(axis=1)
    reward = log.reward[log.valid].astype(float)
    return dataclasses.replace(
        log, reward=log.reward - share * AVOID_CHARGE * (np.ptp(reward) or abs(reward[0]) or 1.0)
    )


def _avoided_share(
    policy: Policy, log: Transitions, wanted: Requirements, discount: float, seed: int
) -> float:
    with one_blas_thread():
        model = LearnedModel.of(Dataset(log, seed), discount)

    def episode(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        def advance(now: tuple[Any, jax.Array], key: jax.Array) -> tuple[tuple[Any, jax.Array], tuple]:
            state, is_running = now
            state, _, ends = model.step(key, state, policy.step((), model.observe(state))[0])
            return (state, is_running & ~ends), (model.observe(state), is_running)

        keys = jax.random.split(key, model.steps + 1)
        return jax.lax.scan(advance, (model.start(keys[0]), jax.numpy.array(True)), keys[1:])[1]

    reached, counts = jax.device_get(
        jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(seed), EPISODES))
    )
    observed = reached[counts].reshape(counts.sum(), -1)[:, : len(wanted.state_names)]
    return float(meets_any(wanted.margins, observed).mean())
