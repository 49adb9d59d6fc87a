"""Choose the metric, L and the number of neighbours from a log alone. docs/tuning.md has the method."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from npalp_jax.arrays import AnyArray, is_traced
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy
from npalp_jax.report import Estimate, Report, Trial
from npalp_jax.tuning.judge import ModelJudge
from npalp_jax.tuning.metrics import Metrics
from npalp_jax.tuning.replay import pooled
from npalp_jax.tuning.search import Candidate, Search
from npalp_jax.tuning.simulator import simulator_judge
from npalp_jax.tuning.study import Study
from npalp_jax.tuning.units import NoChange, Units

__all__ = ["Choice", "choose", "estimate"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    log: Transitions  # to solve: the given one, or that with its repeats pooled
    metric: Metric
    lipschitz: AnyArray
    neighbors: Neighbors
    report: Callable[[Policy], Report]  # for the policy that these settings give on the whole log


def _one_blas_thread() -> Any:
    """The regressions are small: more threads gain nothing, spin against XLA's, and change the rounding."""
    return threadpool_limits(1, "blas")


def choose(
    log: Transitions,
    discount: float,
    *,
    lipschitz: AnyArray,
    metric: Metric | None,
    metric_name: str,
    neighbors: Neighbors | None,
    judge: Any,
    refine: bool,
    seed: int,
    show: Callable[[str], None],
) -> Choice | None:
    """Search the settings that are None, on a checked log. Return None if there is nothing to search."""
    with _one_blas_thread():
        units = Units(log, neighbors is None) if metric is None and judge is None else NoChange()
        study = Study(units.removed_from_log(log), seed, may_pool=neighbors is None)
        simulator = None if judge is None else simulator_judge(judge, seed)
        show("Learning a model of the log")
        if lipschitz is not None and not study.noisy:
            return None
        model = ModelJudge(study, discount)
        search = Search(
            study=study,
            judge=simulator or model,
            discount=discount,
            metrics=Metrics(study, metric, metric_name),
            lipschitz=lipschitz,
            neighbors=neighbors,
            refine=refine,
            show=show,
        )
        chosen = search.run()
    others = sorted(
        (candidate for candidate in search.tried.values() if candidate is not chosen),
        key=lambda candidate: (-len(candidate.batches), -candidate.score),
    )

    def report(policy: Policy) -> Report:
        whole = len(study.sample.state) == len(study.episodes.rows)
        with _one_blas_thread():
            # The search's own solution is then the same, and its rollout is already compiled.
            estimated = model.estimate(chosen.solution.policy if whole else units.removed_from_policy(policy))
        return Report(
            trials=tuple(_trial(candidate, units.reward) for candidate in [chosen, *others]),
            estimate=estimated.times(units.reward),
            judge="model" if judge is None else "simulator",
            searched_rows=len(study.sample.state),
            pooled=study.pooled is not None,
            ignored_columns=chosen.metric.ignored_columns,
        )

    metric, neighbors = units.restored(chosen.metric.metric, chosen.neighbors)
    return Choice(
        log=log if study.pooled is None else pooled(log) or log,
        metric=metric,
        lipschitz=units.reward * chosen.lipschitz,
        neighbors=neighbors,
        report=report,
    )


def _trial(candidate: Candidate, reward_unit: float) -> Trial:
    lipschitz = (reward_unit * np.asarray(candidate.lipschitz, float)).tolist()
    return Trial(
        metric=candidate.metric.name,
        lipschitz=tuple(lipschitz) if isinstance(lipschitz, list) else lipschitz,
        neighbors=candidate.neighbors.count,
        score=reward_unit * float(candidate.batches[0].mean()),
        final_score=reward_unit * candidate.score if len(candidate.batches) > 1 else None,
    )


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
        notes=dataclasses.replace(log.notes, angles=log.notes.angles or policy.metric.angles),
    )
    with _one_blas_thread():
        return ModelJudge(Study(log, seed), float(policy.discount)).estimate(policy)
