"""A policy's return in a model of a log, beside the log's own."""

import dataclasses
import math

import jax
import numpy as np

from npalp_jax._util.arrays import is_traced
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.model.dataset import Dataset, one_blas_thread
from npalp_jax.model.domain import LearnedModel
from npalp_jax.model.rollouts import LANES, roll_out
from npalp_jax.policy import Estimate, Policy

BATCHES = 8  # of rollouts: more would not help, since the model's own error remains


def estimate(policy: Policy, data: Transitions, *, seed: int = 0) -> Estimate:
    """Estimate a policy's return with no simulator, in a model of `data` that is pessimistic off the data."""
    if not isinstance(policy, Policy) or is_traced(policy, data):
        raise InputError("estimate runs on the host, on an npalp.Policy and npalp.Transitions")
    policy.require_solved()
    log = checked(data)
    for kind, logged, own in (
        ("states", log.state, policy.centered_state),
        ("actions", log.action, policy.action),
    ):
        if math.prod(logged.shape[1:]) != math.prod(own.shape[1:]):
            raise InputError(
                f"the log's {kind} have shape {logged.shape[1:]}, but the policy's {own.shape[1:]}"
            )
    for kind in ("state_names", "action_names", "action_labels"):
        logged, own = (getattr(notes, kind) for notes in (log.notes, policy.notes))
        if logged and own and logged != own and (kind == "action_labels" or sorted(logged) == sorted(own)):
            raise InputError(f"the log's {kind.replace('_', ' ')} are {logged}, but the policy's are {own}")
    log = dataclasses.replace(
        log,
        state=log.state.reshape(-1, *policy.state_shape),
        next_state=log.next_state.reshape(*log.terminal.shape, *policy.state_shape),
        notes=dataclasses.replace(log.notes, angles=log.notes.angles or policy.metric.wrapped_angles),
    )
    with one_blas_thread():
        dataset = Dataset(log, seed)
        return compare_with_log(LearnedModel.of(dataset, float(policy.discount)), dataset, policy)


def compare_with_log(model: LearnedModel, dataset: Dataset, policy: Policy) -> Estimate:
    """Run the policy from the log's own starts, for as long as its episodes last."""
    log, rows, random, steps = dataset.log, dataset.episodes.rows, dataset.random("estimate"), model.steps
    ends, time = log.terminal[rows].all(axis=1), dataset.episode_time(steps)
    first = np.flatnonzero(time == 0)
    whole = (np.diff(first, append=len(time)) >= steps) | np.logical_or.reduceat(ends, first)
    reward = np.where(time < steps, log.reward[rows].astype(float), 0)
    chosen = random.permutation(np.flatnonzero(whole))[: BATCHES * LANES]
    logged, discounted = (np.add.reduceat(r, first)[chosen] for r in (reward, reward * model.discount**time))

    starts = log.state[rows[first[chosen]]]
    lane = np.resize(np.arange(len(chosen)), (BATCHES, LANES))
    batches = [roll_out(model, policy, starts[own], steps, random) for own in lane]
    by_start = jax.tree.map(
        lambda *parts: np.bincount(lane.ravel(), np.concatenate(parts)) / np.bincount(lane.ravel()), *batches
    )
    gain = by_start.total - logged
    return Estimate(
        estimated_return=float(by_start.total.mean()),
        logged_return=float(logged.mean()),
        estimated_discounted_return=float(by_start.discounted.mean()),
        logged_discounted_return=float(discounted.mean()),
        gain_error=float(gain.std(ddof=1) / math.sqrt(len(gain))) if len(gain) > 1 else None,
        steps=steps,
        unknown_share=float(by_start.unknown.mean()),
    )
