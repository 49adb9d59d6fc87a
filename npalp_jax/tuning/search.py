"""Try metrics, constants and neighbour counts, and keep the one that the judge scores highest."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.special import softmax

from npalp_jax._util.arrays import Array
from npalp_jax.data.transitions import Transitions
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.problem import make_problem
from npalp_jax.lp.solution import Solution
from npalp_jax.lp.solve import solve_problem
from npalp_jax.lp.solvers import PolicyIteration
from npalp_jax.model.dataset import Dataset
from npalp_jax.tuning.judges import Judge
from npalp_jax.tuning.metrics import MetricProposals, NamedMetric
from npalp_jax.tuning.refine import refined_matrix

# L is 10 ** (level / 2) times the range of values over the spread of the states. The largest comes first,
# because it assumes least: values are lower bounds only if L is large enough.
LEVELS = range(2, -8, -1)
FINE_STEP = 0.5  # of a level, since half a decade is coarse near the peak
NEIGHBOR_COUNTS = (4, 16, 64)  # each halves the noise of the one before
ROUNDS = 3  # of learning a metric from the values that the last one gave
PERTURBATIONS = 18  # each costs two or three trials
NEAR = 0.2  # of a perturbation: a point this near one already tried is not worth a trial
FINALS = (12, 8, 6, 4, 3, 2, 2)  # how many leaders are judged on each further batch
CLEAR_GAIN = 0.05  # of the range of values: what averaging must gain over a given L's plain program

# A lead within these allowances is rounding. The last keeps the margin positive when all scores are 0.
SPREAD_ROUNDING, SCORE_ROUNDING, TINY = 1e-4, 1e-6, 1e-30


@dataclasses.dataclass(kw_only=True, eq=False)
class Candidate:
    metric: NamedMetric
    level: float
    lipschitz: Array | float
    neighbors: Neighbors
    solution: Solution
    batches: list[np.ndarray]  # the judge's scores

    @property
    def scores(self) -> np.ndarray:
        return np.concatenate(self.batches)

    @property
    def score(self) -> float:
        return float(self.scores.mean())


@dataclasses.dataclass(kw_only=True)
class Search:
    """`lipschitz` and `neighbors` are kept if given, and searched if None."""

    dataset: Dataset
    sample: Transitions  # the dataset's, as each trial solves it
    judge: Judge
    discount: float
    metrics: MetricProposals
    lipschitz: Array | None
    neighbors: Neighbors | None
    refine: bool
    show: Callable[[str], None]
    tried: dict[tuple[str, float, int], Candidate] = dataclasses.field(default_factory=dict)

    def run(self) -> Candidate:
        neighbors = self.neighbors or Neighbors(count=1)
        best = self._preferred([self._scan(metric, LEVELS, neighbors) for metric in self.metrics.plain()])
        if self.metrics.learns:
            self._scan(self.metrics.principal(), LEVELS[1::2], neighbors)
            self._learn(best, ROUNDS)
        if self.neighbors is None and self.dataset.noisy:
            self._average()
        best = self._best()
        self._scan(best.metric, (best.level + FINE_STEP, best.level - FINE_STEP), best.neighbors)
        if self.metrics.learns:
            self._perturb()
        if self.metrics.learns and self.refine:
            self._refine()
        return self._final()

    def why_passed_over(self, other: Candidate, chosen: Candidate) -> str | None:
        """Say why a candidate with a higher score than the chosen one lost."""
        if other.score <= chosen.score:
            return None
        if len(chosen.batches) == 1:  # only a given L's plain program wins without a final
            return "averaging must gain clearly to replace the plain program of a given L"
        shared = len(other.batches)
        if shared < len(chosen.batches):
            if other.score <= np.concatenate(chosen.batches[:shared]).mean():
                return "on fewer rollouts, where the chosen one scored at least as much"
            return "on fewer rollouts, and its lead there was within the noise"
        if other.neighbors.count == 1 < chosen.neighbors.count:
            return "its lead is within the noise, and a tie goes to averaging"
        return "its lead is within the noise, and a tie goes to the earlier trial"

    def _learn(self, source: Candidate, rounds: int) -> None:
        """Learn metrics from a solution's values, solve with them, and repeat."""
        for number in range(rounds):
            first, *others = self.metrics.learned(source.solution.q)
            if number == 0 and rounds > 1:  # a very different metric may want a very different L
                source = self._scan(first, LEVELS[1:], source.neighbors)
            source = self._hill_climb(first, source)
            for metric in others:
                self._try(metric, source.level, source.neighbors)
        self._hill_climb(self._best().metric, self._best())

    def _average(self) -> None:
        plain, encoding = self._best(), self.dataset.encoding
        discrete = encoding.levels is not None
        scale = None if discrete else encoding.action_scale
        for count in NEIGHBOR_COUNTS:
            averaging = Neighbors(count=count, discrete=discrete, action_scale=scale)
            found = self._hill_climb(plain.metric, dataclasses.replace(plain, neighbors=averaging))
            if count >= len(self.dataset.sample.state) or (
                count > NEIGHBOR_COUNTS[0] and self._best() is not found
            ):
                break
        if self.metrics.learns and self._best().neighbors.count > 1:
            self._learn(self._best(), 1)

    def _perturb(self) -> None:
        """Change the best metric a little: the values cannot show all that matters, such as a slow drift.

        Step to the softmax-weighted mean of -d, 0 and +d, which is less noisy than the argmax.
        """
        center = self._best()

        def moved(change: np.ndarray) -> Candidate:
            return self._try(self.metrics.perturbed(center.metric, change), center.level, center.neighbors)

        for change in itertools.islice(self.metrics.perturbations(), PERTURBATIONS):
            options = [moved(-change), center, moved(change)]
            top = max(options, key=lambda option: option.score)
            temperature = min(self._margin(top, option, 1.0) for option in options if option is not top)
            back, _, ahead = softmax([option.score / temperature for option in options])
            share = ahead - back
            center = options[1 + round(share)] if abs(share - round(share)) < NEAR else moved(share * change)

    def _refine(self) -> None:
        self.show("Refining the metric by gradient")
        best = self._best()
        matrix = refined_matrix(
            self.dataset,
            self.sample,
            self.metrics,
            best.metric,
            best.lipschitz,
            self.discount,
            best.neighbors,
        )
        self._hill_climb(self.metrics.mapping("refined", matrix), best)

    def _scan(self, metric: NamedMetric, levels: Iterable[float], neighbors: Neighbors) -> Candidate:
        return self._preferred([self._try(metric, level, neighbors) for level in levels])

    def _hill_climb(self, metric: NamedMetric, like: Candidate) -> Candidate:
        """Start from another candidate's L, and move it half a decade at a time for as long as that helps."""
        level, visited = like.level, set()
        while level not in visited:
            visited.add(level)
            around = [near for near in (level, level + 1, level - 1) if LEVELS[-1] - 1 < near < LEVELS[0] + 1]
            best = self._scan(metric, around, like.neighbors)
            level = best.level
        return best

    def _try(self, metric: NamedMetric, level: float, neighbors: Neighbors) -> Candidate:
        level = level if self.lipschitz is None else 0
        key = metric.name, level, neighbors.count
        if key not in self.tried:
            self.show(f"Trial {len(self.tried) + 1}: {metric.name} metric")
            lipschitz: Array | float | None = self.lipschitz
            if lipschitz is None:
                lipschitz = 10 ** (level / 2) * self.dataset.value_range(self.discount) / metric.spread
            problem = make_problem(self.sample, lipschitz, self.discount, metric.searched, neighbors)
            solution = solve_problem(problem, PolicyIteration(), self.sample).check()
            self.tried[key] = Candidate(
                metric=metric,
                level=level,
                lipschitz=lipschitz,
                neighbors=neighbors,
                solution=solution,
                batches=[self.judge(solution.policy, 0)],
            )
        return self.tried[key]

    def _best(self) -> Candidate:
        return self._preferred(self._in_order(self.tried.values()))

    def _in_order(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Sort by who should win a tie: in a noisy log those that average, and then the first tried."""
        tried = list(self.tried.values())
        return sorted(
            candidates, key=lambda candidate: (candidate.neighbors.count == 1, tried.index(candidate))
        )

    def _preferred(self, candidates: Sequence[Candidate], errors: float = 1.0) -> Candidate:
        """Return the first within so many standard errors of the best, so that the search ignores noise."""
        top = max(candidates, key=lambda candidate: candidate.score)
        return next(each for each in candidates if top.score - each.score <= self._margin(top, each, errors))

    def _margin(self, top: Candidate, other: Candidate, errors: float) -> float:
        """Return the lead that counts as none: so many standard errors, and an allowance for rounding."""
        spread = np.ptp([candidate.batches[0].mean() for candidate in self.tried.values()])
        gap = top.scores - other.scores
        return (
            errors * gap.std() / math.sqrt(len(gap))
            + SPREAD_ROUNDING * spread
            + SCORE_ROUNDING * abs(top.score)
            + TINY
        )

    def _final(self) -> Candidate:
        """Judge the leaders on more and more rollouts, because the best of many scores is biased upwards."""
        families: dict[tuple[str, int], list[Candidate]] = {}
        for (name, _, count), candidate in self.tried.items():
            families.setdefault((name, count), []).append(candidate)
        # In a noisy log, a near tie goes to averaging and a large L, which trust single rows least.
        preferred = functools.partial(self._preferred, errors=float(self.dataset.noisy))
        leaders = self._in_order(map(preferred, families.values()))
        if self.lipschitz is not None and not self.dataset.is_table:
            # A given L was chosen for the plain program, which averaging must beat clearly to replace.
            plain = next(iter(self.tried.values()))
            if self._best().score - plain.score < CLEAR_GAIN * self.dataset.value_range(self.discount):
                return plain
        for batch, count in enumerate(FINALS, 1):
            kept: list[Candidate] = []
            while leaders and len(kept) < count:
                kept.append(preferred(leaders))
                leaders.remove(kept[-1])
            leaders = self._in_order(kept)
            for candidate in leaders:
                self.show(f"Final round {batch} of {len(FINALS)}: {candidate.metric.name} metric")
                candidate.batches.append(self.judge(candidate.solution.policy, batch))
        return preferred(leaders)
