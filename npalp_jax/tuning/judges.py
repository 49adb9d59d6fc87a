"""The two ways to score a policy: in a model of the log, or in a user's simulator."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from npalp_jax import domains
from npalp_jax._util.arrays import as_array
from npalp_jax.errors import InputError
from npalp_jax.model.dataset import Dataset
from npalp_jax.model.domain import LearnedModel, rollout_steps
from npalp_jax.model.rollouts import LANES, roll_out
from npalp_jax.policy import Policy

EPISODES = 16  # of a simulator in each batch; fewer than a model's, since they may be slow
SEED_STRIDE = 10**6  # Gymnasium's seeds start here, where a later evaluation, which counts from 0, will not

# Of a batch in the model, so many rollouts start anywhere in the log, so that a policy must also recover.
ANYWHERE, ANYWHERE_IF_FEW_EPISODES = LANES // 4, 3 * LANES // 4
FROM_MEDIAN = 4  # logged starts are often scattered round the one state that the task really begins in

# Scores a policy's episodes. Within one numbered batch, every policy meets the same ones.
Judge = Callable[[Policy, int], np.ndarray]


def model_judge(model: LearnedModel, dataset: Dataset) -> Judge:
    """A score is the mean of the discounted return and of the whole return, scaled to the same horizon."""
    log, episodes, steps = dataset.log, dataset.episodes, rollout_steps(model.discount)
    first = episodes.rows[episodes.first]
    anywhere = ANYWHERE_IF_FEW_EPISODES if dataset.has_few_episodes else ANYWHERE
    median = np.median(log.state[first].astype(float), axis=0)

    def judge(policy: Policy, batch: int) -> np.ndarray:
        random = dataset.random(f"batch {batch}")
        rows = np.r_[
            np.resize(random.permutation(first), LANES - anywhere), random.choice(episodes.rows, anywhere)
        ]
        starts = log.state[rows].astype(float)
        starts[:FROM_MEDIAN] = median
        returns = roll_out(model, policy, starts, steps, random)
        return np.asarray(returns.discounted + returns.total / (steps * (1 - model.discount))) / 2

    return judge


def simulator_judge(simulator: Any, seed: int) -> Judge:
    """Take a domain, a Gymnasium environment or its name, or a function from a policy to its returns."""

    def judge(policy: Policy, batch: int) -> np.ndarray:
        if isinstance(simulator, domains.Domain):
            key = jax.random.fold_in(jax.random.key(seed), batch)
            result = domains.evaluate(simulator, policy, key, EPISODES)
        elif isinstance(simulator, str) or hasattr(simulator, "observation_space"):
            result = domains.evaluate_gymnasium(
                policy, simulator, EPISODES, seed=SEED_STRIDE * (seed + 1) + batch * EPISODES
            )
        else:
            return _checked_scores(simulator(policy))
        # Only the discounted return tells a quick way to a goal from a slow one.
        return np.asarray(result.returns, float) + np.asarray(result.discounted_returns, float)

    if not (
        callable(simulator)
        or isinstance(simulator, str | domains.Domain)
        or hasattr(simulator, "observation_space")
    ):
        raise InputError(
            "judge must be a domain, a Gymnasium environment or its name, or a function from a policy to its "
            f"returns, not {type(simulator).__name__}"
        )
    return judge


def _checked_scores(scores: Any) -> np.ndarray:
    scores = np.asarray(as_array(scores, "what the judge returns"), float).reshape(-1)
    if not scores.size or not np.isfinite(scores).all():
        raise InputError(f"the judge must return finite numbers, higher for a better policy, not {scores}")
    return scores
