"""The verdict on a policy: its return in a model, beside the log's own."""

import dataclasses
import math
from typing import Any, Literal

ROUNDING = 1e-4  # of the logged return: a smaller gain is none


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """A policy's return in a model of the log, beside the log's own from the same starts and steps.

    Where the verdict is "cannot tell", `cause` says why, and the estimated returns are NaN.

    >>> estimate = npalp.Estimate.undecided("the log has no dither", logged=-80.0, discounted=-9.0, steps=200)
    >>> estimate.verdict, estimate.beats_log
    ('cannot tell', False)
    """

    estimated_return: float
    logged_return: float
    estimated_discounted_return: float
    logged_discounted_return: float
    gain_error: (
        float | None
    )  # the standard error of the estimated less the logged return, the model's included
    steps: int
    unknown_share: float  # of the rollouts, or on a plant of their steps: outside the data
    interval: tuple[float, float] | None = None  # of the estimated return
    cause: str | None = None
    avoided_share: float | None = None  # of the steps that meet a condition to avoid
    ends_sooner: bool = False  # than the log does, where ending pays better than going on

    @classmethod
    def undecided(
        cls, cause: str, *, logged: float, discounted: float, steps: int, unknown_share: float = 0.0
    ) -> "Estimate":
        """Return the verdict "cannot tell", with the log's own returns over so many steps."""
        return cls(
            estimated_return=math.nan,
            logged_return=logged,
            estimated_discounted_return=math.nan,
            logged_discounted_return=discounted,
            gain_error=None,
            steps=steps,
            unknown_share=unknown_share,
            cause=cause,
        )

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Estimate":
        """Undo `dataclasses.asdict`, after a trip through JSON."""
        estimate = cls(**fields)
        if estimate.interval is not None:
            return dataclasses.replace(estimate, interval=(estimate.interval[0], estimate.interval[1]))
        if estimate.cause is None:
            return estimate
        return dataclasses.replace(estimate, estimated_return=math.nan, estimated_discounted_return=math.nan)

    @property
    def verdict(self) -> Literal["better", "no better", "cannot tell"]:
        """It is "better" if the estimate is more than two standard errors above the logged return."""
        if self.gain_error is None:
            return "cannot tell"
        least = 2 * self.gain_error + ROUNDING * abs(self.logged_return)
        return "better" if self.estimated_return - self.logged_return > least else "no better"

    @property
    def beats_log(self) -> bool:
        """Whether the verdict is "better"."""
        return self.verdict == "better"

    def times(self, reward_unit: float) -> "Estimate":
        """Return the estimate for rewards this many times as large."""
        amounts = {name: value for name, value in vars(self).items() if name.endswith(("return", "error"))}
        scaled = {name: value * reward_unit for name, value in amounts.items() if value and value == value}
        interval = self.interval and (self.interval[0] * reward_unit, self.interval[1] * reward_unit)
        return dataclasses.replace(self, interval=interval, **scaled)

    def __str__(self) -> str:
        if self.verdict == "cannot tell":
            cause = self.cause or "the log has one start"
            lines = [f"Verdict: cannot tell whether this policy beats the log, since {cause}."]
        else:
            interval = " ({:.4g} to {:.4g})".format(*self.interval) if self.interval else ""
            lines = [
                f"Verdict: {self.verdict} than the log.",
                f"Estimated return over {self.steps:,} steps: {self.estimated_return:.4g}{interval}, against "
                f"the log's {self.logged_return:.4g}.",
                f"In the model behind this estimate, {self.unknown_share:.0%} of the runs left the data.",
            ]
        if self.avoided_share is not None:
            lines.append(f"Estimated share of time in the conditions to avoid: {self.avoided_share:.1%}.")
        if self.ends_sooner:
            lines.append(
                "The policy ends episodes sooner than the log, because ending pays better than going on. "
                "If an ending is a trip and not the goal, give its condition as avoid= (--avoid)."
            )
        return "\n".join(lines)
