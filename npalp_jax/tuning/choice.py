"""Set up the search for a log, and turn its winner into settings and a report in the log's units."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from npalp_jax._util.arrays import Array
from npalp_jax._util.padding import pad_rows, padded_size
from npalp_jax.data.repeats import pooled
from npalp_jax.data.transitions import Transitions
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.metric import Metric
from npalp_jax.model.dataset import Dataset, one_blas_thread
from npalp_jax.model.domain import LearnedModel
from npalp_jax.model.estimation import compare_with_log
from npalp_jax.policy import Policy, Report
from npalp_jax.policy.report import Trial
from npalp_jax.tuning.judges import model_judge, simulator_judge
from npalp_jax.tuning.metrics import MetricProposals
from npalp_jax.tuning.search import Candidate, Search
from npalp_jax.tuning.units import Units


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    log: Transitions  # to solve: the given one, or that with its repeats pooled
    metric: Metric
    lipschitz: Array | float
    neighbors: Neighbors
    report: Callable[[Policy], Report]  # for the policy that these settings give on the whole log


def choose(
    log: Transitions,
    discount: float,
    *,
    lipschitz: Array | None,
    metric: Metric | None,
    metric_name: str,
    neighbors: Neighbors | None,
    judge: Any,
    refine: bool,
    seed: int,
    show: Callable[[str], None],
) -> Choice | None:
    """Search the settings that are None, on a checked log. Return None if there is nothing to search."""
    with one_blas_thread():
        # A given metric or simulator needs the log's own units.
        units = (
            Units.of(log, scale_actions=neighbors is None) if metric is None and judge is None else Units()
        )
        dataset = Dataset(units.scaled_log(log), seed)
        simulator = None if judge is None else simulator_judge(judge, seed)
        show("Learning a model of the log")
        if lipschitz is not None and not dataset.noisy:
            return None
        # In a noisy table, pooling gives the exact mean that neighbours would approximate.
        pools = neighbors is None and dataset.is_table and dataset.noisy and pooled(dataset.log) is not None
        sample = (pools and pooled(dataset.sample)) or dataset.sample
        model = LearnedModel.of(dataset, discount, dataset.judge_dynamics)
        search = Search(
            dataset=dataset,
            sample=jax.tree.map(lambda column: pad_rows(column, padded_size(len(column))), sample),
            judge=simulator or model_judge(model, dataset),
            discount=discount,
            metrics=MetricProposals(dataset, metric, metric_name),
            lipschitz=lipschitz,
            neighbors=Neighbors(count=1) if pools else neighbors,
            refine=refine,
            show=show,
        )
        chosen = search.run()
    others = sorted(
        (candidate for candidate in search.tried.values() if candidate is not chosen),
        key=lambda candidate: (-len(candidate.batches), -candidate.score),
    )

    def report(policy: Policy) -> Report:
        # On a whole log the search's own solution is the same, and its rollout is already compiled.
        whole = len(dataset.sample.state) == len(dataset.episodes.rows)
        scaled = chosen.solution.policy if whole else units.scaled_policy(policy)
        return Report(
            trials=tuple(
                _trial(candidate, units.reward, search.why_passed_over(candidate, chosen))
                for candidate in [chosen, *others]
            ),
            estimate=compare_with_log(model, dataset, scaled).times(units.reward),
            judge="model" if judge is None else "simulator",
            searched_rows=len(dataset.sample.state),
            pooled=pools,
            ignored_columns=chosen.metric.ignored_columns,
        )

    return Choice(
        log=(pools and pooled(log)) or log,
        metric=units.unscaled_metric(chosen.metric.metric),
        lipschitz=units.reward * chosen.lipschitz,
        neighbors=units.unscaled_neighbors(chosen.neighbors),
        report=report,
    )


def _trial(candidate: Candidate, reward_unit: float, reason: str | None) -> Trial:
    lipschitz = (reward_unit * np.asarray(candidate.lipschitz, float)).tolist()
    return Trial(
        metric=candidate.metric.name,
        lipschitz=tuple(lipschitz) if isinstance(lipschitz, list) else lipschitz,
        neighbors=candidate.neighbors.count,
        score=reward_unit * float(candidate.batches[0].mean()),
        final_score=reward_unit * candidate.score if len(candidate.batches) > 1 else None,
        reason=reason,
    )
