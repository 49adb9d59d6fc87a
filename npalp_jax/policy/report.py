"""What `fit` tried and chose. A policy keeps it, and so does its file."""

import dataclasses
from typing import Any

from npalp_jax.policy.estimate import Estimate

RUNNERS_UP = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convergence:
    """How `fit`'s last solve went. The fields are those of a `Solution`. A policy file does not keep them."""

    error_bound: float
    pdhg_iterations: int
    handover_residual: float
    crossover_iterations: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    """One setting that was solved and judged."""

    metric: str
    lipschitz: float | tuple[float, ...]
    neighbors: int
    score: float  # on the rollouts that all trials share
    final_score: float | None = None  # on more and fresh ones, if it reached the final
    reason: str | None = None  # why it lost, if its score is higher than the chosen trial's

    parts: str = "cones"  # or, on a plant, such as "linear law" or "linear law and cones"

    def __str__(self) -> str:
        lipschitz = self.lipschitz if isinstance(self.lipschitz, tuple) else (self.lipschitz,)
        constants = ", ".join(f"{constant:.3g}" for constant in lipschitz)
        score = self.score if self.final_score is None else self.final_score
        plural = "s" if self.neighbors > 1 else ""
        settings = f"{self.metric} metric, L = {constants}, {self.neighbors} neighbour{plural}"
        settings = settings if self.parts == "cones" else self.parts
        return f"{settings} (score {score:.4g}{f', but {self.reason}' if self.reason else ''})"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What `fit` tried and chose, and its verdict. `print` gives it in words; docs/tuning.md has the fields.

    >>> state = np.arange(20) % 2  # each step goes to the other state, and action 1 pays
    >>> data = npalp.read({"obs": state, "action": np.arange(20) // 2 % 2, "reward": np.arange(20) // 2 % 2})
    >>> report = npalp.fit(data, 0.5).report
    >>> report.chosen.parts, report.history, report.judge
    ('cones', 0, 'model')
    """

    trials: tuple[Trial, ...]  # the chosen one first, and then from best to worst
    estimate: Estimate  # of the policy that was returned
    judge: str  # "model" or "simulator"
    searched_rows: int
    pooled: bool  # rows of equal state and action were merged into one with the mean of their outcomes
    ignored_columns: tuple[int, ...]  # found unrelated to the actions and rewards, and left out of the metric
    history: int = 0  # past steps that the policy uses
    # Of a policy with a linear law:
    setpoints: tuple[str, ...] = ()
    disturbances: tuple[str, ...] = ()
    bounds: tuple[tuple[str, float, float], ...] = ()  # each input's name, least and greatest
    avoid: tuple[str, ...] = ()

    @property
    def chosen(self) -> Trial:
        return self.trials[0]

    @property
    def runners_up(self) -> tuple[Trial, ...]:
        return self.trials[1 : 1 + RUNNERS_UP]

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Report":
        """Undo `dataclasses.asdict`, after a trip through JSON."""

        def frozen(record: dict[str, Any]) -> dict[str, Any]:
            return {name: _with_tuples(value) for name, value in record.items()}

        trials = tuple(Trial(**frozen(trial)) for trial in fields["trials"])
        return cls(**{**frozen(fields), "trials": trials, "estimate": Estimate.from_dict(fields["estimate"])})

    def __str__(self) -> str:
        judge = "a model of the log" if self.judge == "model" else "the simulator"
        tried = "settings were solved" if self.chosen.parts == "cones" else "forms were tuned"
        tried = f"{len(self.trials)} {tried}" if len(self.trials) > 1 else "It was fitted"
        lines = [
            f"Chose the {self.chosen}.",
            f"{tried} on {self.searched_rows:,} rows and judged by {judge}.",
            *(f"  runner-up: {trial}" for trial in self.runners_up),
        ]
        if self.history:
            lines.append(f"The policy uses the last {self.history} steps: run it with controller().")
        bounds = [f"{name} from {low:.4g} to {high:.4g}" for name, low, high in self.bounds]
        listed = {
            "Setpoints": self.setpoints,
            "Disturbances": self.disturbances,
            "Bounds": bounds,
            "Avoids": self.avoid,
        }
        lines += [f"{title}: {'; '.join(entries)}." for title, entries in listed.items() if entries]
        if self.pooled:
            lines.append("Rows of equal state and action were pooled into their mean outcome.")
        if self.ignored_columns:
            columns = ", ".join(map(str, self.ignored_columns))
            lines.append(f"Left out as unrelated to actions and rewards: state columns {columns}.")
        return "\n".join([*lines, str(self.estimate)])


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
