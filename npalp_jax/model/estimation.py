"""A policy's return in a model of a log, beside the log's own."""

import dataclasses
import math

import jax
import numpy as np
from scipy.special import stdtrit

from npalp_jax._util.arrays import Array, is_traced
from npalp_jax.data.transitions import Transitions, checked, component_names
from npalp_jax.errors import InputError
from npalp_jax.logs.conditions import margin_of
from npalp_jax.model.dataset import FEW_ROWS, Dataset, one_blas_thread
from npalp_jax.model.domain import LearnedModel
from npalp_jax.model.dynamics import Dynamics
from npalp_jax.model.plant.identification import obstacle
from npalp_jax.model.plant.stacking import stacked
from npalp_jax.model.plant.verdict import plant_estimate, plant_of
from npalp_jax.model.rollouts import LANES, Returns, roll_out
from npalp_jax.policy import Estimate, Policy
from npalp_jax.policy.estimate import ROUNDING

LEAST_BATCHES, MOST_BATCHES = 4, 8  # of rollouts: more would not help, since the model's own error remains
STRETCHES = 8  # of one unbroken run: enough for their spread to give a standard error
MOST_UNKNOWN = 0.5  # of the rollouts; past it, an estimate is mostly the charge for leaving the data
SOONER = 1.1  # times the log's endings per step, to allow for the model's error


def estimate(policy: Policy, data: Transitions, *, seed: int = 0) -> Estimate:
    """Estimate a policy's return with no simulator, in a model of `data` that is pessimistic off the data.

    Args:
        policy: one whose states and actions have the log's shapes.
        data: the log to learn from, and to compare with.
        seed: of the models and their rollouts.

    Returns:
        An `Estimate`, whose verdict is "better", "no better" or "cannot tell".

    >>> data = npalp.Transitions(  # one step, in which action 1 pays and action 0 does not
    ...     state=[0] * 20, action=[0, 1] * 10, reward=[0, 1] * 10, next_state=[0] * 20, terminal=[True] * 20
    ... )
    >>> estimate = npalp.estimate(npalp.fit(data, 0.5, lipschitz=2.0, neighbors=1), data)
    >>> estimate.verdict, estimate.estimated_return, estimate.logged_return
    ('better', 1.0, 0.5)
    """
    log = log_for(policy, data)
    with one_blas_thread():
        if (plant := plant_of(policy, log)) is not None:
            avoid = (policy.settings or {}).get("avoid", ())
            names = policy.notes.state_names or component_names("state", policy.state_shape)
            return plant_estimate(policy, plant, seed, [margin_of(text, names) for text in avoid])
        if policy.law is not None:
            cause = obstacle(log) or "its rows do not follow each other, or no action moves its state"
            raise InputError(f"a linear law cannot be judged on this log: {cause}")
        if policy.history:
            log = stacked(log, policy.history)
            policy = dataclasses.replace(policy, window=None, guard=None, notes=log.notes)
        dataset = Dataset(log, seed)
        model = LearnedModel.of(dataset, float(policy.discount), dataset.judge_dynamics)
        return compare_with_log(model, dataset, policy)


def log_for(policy: Policy, data: Transitions) -> Transitions:
    """Check that a log has a policy's columns, and return it checked, with the policy's shapes and angles."""
    if not isinstance(policy, Policy) or is_traced(policy, data):
        raise InputError("estimate runs on the host, on an npalp.Policy and npalp.Transitions")
    policy.require_solved()
    log = checked(data)
    for kind, logged, own in (
        ("states", log.state.shape[1:], policy.state_shape),
        ("actions", log.action.shape[1:], policy.action.shape[1:]),
    ):
        if math.prod(logged) != math.prod(own):
            raise InputError(f"the log's {kind} have shape {logged}, but the policy's {own}")
    for kind in ("state_names", "action_names", "action_labels"):
        logged, own = (getattr(notes, kind) for notes in (log.notes, policy.notes))
        if logged and own and logged != own and (kind == "action_labels" or sorted(logged) == sorted(own)):
            raise InputError(f"the log's {kind.replace('_', ' ')} are {logged}, but the policy's are {own}")
    # With a window, the metric's angles are those of the past observations too.
    angles = policy.metric.wrapped_angles if policy.guard is None else policy.guard.angles
    return dataclasses.replace(
        log,
        state=log.state.reshape(-1, *policy.state_shape),
        next_state=log.next_state.reshape(*log.terminal.shape, *policy.state_shape),
        notes=dataclasses.replace(log.notes, angles=log.notes.angles or angles),
    )


def compare_with_log(model: LearnedModel, dataset: Dataset, policy: Policy) -> Estimate:
    """Run the policy from the log's own starts, for as long as its episodes last.

    `model` is the judge's, which flatters a policy that was chosen in it. So the estimate comes from the
    dataset's other models, and their distance from the judge's counts as error.
    """
    steps = _compared_steps(model, dataset)
    starts, logged = _logged_episodes(dataset, steps, model.discount)

    def undecided(cause: str, unknown_share: float = 0.0) -> Estimate:
        total, discounted = float(logged.total.mean()), float(logged.discounted.mean())
        return Estimate.undecided(
            cause, logged=total, discounted=discounted, steps=steps, unknown_share=unknown_share
        )

    def returns_in(dynamics: Dynamics) -> Returns:
        # Every model meets the same draws, so that chance adds little to their disagreement.
        own = LearnedModel.of(dataset, model.discount, dynamics)
        return _returns_by_start(own, policy, starts, steps, dataset.random("estimate"))

    if (rows := len(dataset.episodes.rows)) < FEW_ROWS and not dataset.is_table:
        return undecided(f"the log has only {rows} rows, and checking a model takes {FEW_ROWS}")
    if len(starts) < 2:
        return undecided("the log has only one episode or stretch of time to compare with")

    judged, each = returns_in(model.dynamics), list(map(returns_in, dataset.verdict_dynamics))
    returns = jax.tree.map(lambda *fields: np.mean(fields, axis=0), *each)
    estimated, unknown_share = float(returns.total.mean()), float(returns.unknown.mean())
    model_error = math.sqrt(np.mean([(one.total - judged.total).mean() ** 2 for one in each]))
    margin = 2 * math.hypot(_standard_error(returns.total), model_error)
    gain = returns.total - logged.total

    if unknown_share > MOST_UNKNOWN:
        cause = f"{unknown_share:.0%} of its runs in a model of the log left the data"
        result = undecided(cause, unknown_share)
    # Models that differ by less than the logged episodes do can still tell that a policy is no better.
    elif model_error > max(abs(gain.mean()) / 2, logged.total.std(), ROUNDING * abs(estimated)):
        result = undecided("models of different parts of the log disagree about its return", unknown_share)
    else:
        result = Estimate(
            estimated_return=estimated,
            logged_return=float(logged.total.mean()),
            estimated_discounted_return=float(returns.discounted.mean()),
            logged_discounted_return=float(logged.discounted.mean()),
            gain_error=math.hypot(_standard_error(gain), model_error),
            steps=steps,
            unknown_share=unknown_share,
            interval=(estimated - margin, estimated + margin),
        )
    # What the policy seeks shows best in the model that it was chosen in.
    sooner = judged.ended.sum() * logged.length.sum() > SOONER * logged.ended.sum() * judged.length.sum()
    return dataclasses.replace(result, ends_sooner=bool(sooner) and _ending_pays(dataset, model.discount))


def _compared_steps(model: LearnedModel, dataset: Dataset) -> int:
    """Cut one unbroken run into several stretches, but none shorter than the discount's horizon."""
    if len(dataset.episodes.first) > 1:
        return model.steps
    return min(model.steps, max(len(dataset.episodes.rows) // STRETCHES, round(1 / (1 - model.discount))))


def _logged_episodes(dataset: Dataset, steps: int, discount: float) -> tuple[np.ndarray, Returns]:
    """Return the starts and returns of episodes that ended, or else lasted `steps` steps."""
    log, rows, time = dataset.log, dataset.episodes.rows, dataset.episode_time(steps)
    ends, first = log.terminal[rows].all(axis=1), np.flatnonzero(time == 0)
    whole = (np.diff(first, append=len(time)) >= steps) | np.logical_or.reduceat(ends, first)
    chosen = dataset.random("starts").permutation(np.flatnonzero(whole))[: MOST_BATCHES * LANES]

    def summed(per_row: np.ndarray | float) -> np.ndarray:
        return np.add.reduceat(np.where(time < steps, per_row, 0.0), first)[chosen]

    reward = log.reward[rows].astype(float)
    return log.state[rows[first[chosen]]], Returns(
        total=summed(reward),
        discounted=summed(reward * discount**time),
        unknown=summed(0.0),
        ended=summed(ends),
        length=summed(1.0),
    )


def _returns_by_start(
    model: LearnedModel, policy: Policy, starts: np.ndarray, steps: int, random: np.random.Generator
) -> Returns:
    """Return the mean over the rollouts from each start."""
    count = max(LEAST_BATCHES, math.ceil(len(starts) / LANES))
    lane = np.resize(np.arange(len(starts)), (count, LANES))
    batches = [roll_out(model, policy, starts[own], steps, random) for own in lane]
    return jax.tree.map(
        lambda *parts: np.bincount(lane.ravel(), np.concatenate(parts)) / np.bincount(lane.ravel()), *batches
    )


def _standard_error(values: Array) -> float:
    """Widened for few values, so that two of it span Student's 95 % interval."""
    return float(stdtrit(len(values) - 1, 0.975) / 2 * values.std(ddof=1) / math.sqrt(len(values)))


def _ending_pays(dataset: Dataset, discount: float) -> bool:
    """Tell whether the mean ending is worth more than earning the mean reward for ever."""
    log, rows = dataset.log, dataset.episodes.rows
    reward, ends = log.reward[rows].astype(float), log.terminal[rows].all(axis=1)
    return bool(0 < ends.sum() < len(ends) and reward[ends].mean() > reward[~ends].mean() / (1 - discount))
