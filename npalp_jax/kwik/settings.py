"""What a learner assumes, and the thresholds and the bound on unknowns that follow from it."""

import dataclasses
from typing import Any, TypedDict

import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, namespace
from npalp_jax._util.checks import AT_LEAST_ZERO, POSITIVE, PROBABILITY, Rule, checked_number
from npalp_jax._util.pytrees import pytree
from npalp_jax.errors import InputError

_THRESHOLD: Rule = "at least 0", lambda value: value >= 0
_RULES = {
    "alpha1": _THRESHOLD,
    "alpha2": _THRESHOLD,
    "epsilon": POSITIVE,
    "delta": PROBABILITY,
    "noise": AT_LEAST_ZERO,
    "input_bound": POSITIVE,
    "parameter_bound": POSITIVE,
    "output_bound": POSITIVE,
}
_PER_OUTPUT = ("epsilon", "noise", "parameter_bound", "output_bound")


class Options(TypedDict, total=False):
    """The keywords that make a learner; `Settings` explains them."""

    alpha1: ArrayLike
    alpha2: ArrayLike
    epsilon: ArrayInput
    delta: ArrayLike
    noise: ArrayInput
    input_bound: ArrayLike
    parameter_bound: ArrayInput
    output_bound: ArrayInput


@pytree
class Settings:
    """Either the two thresholds, or the accuracy to derive them from. Arrays [k] have an entry per output.

    alpha1, alpha2: the most that |q| and |v| may be at a known input, once inputs are scaled to norm 1.
    epsilon [k], delta: every known prediction is within epsilon, with probability 1 - delta in all.
    noise [k]: the noise's sub-Gaussian scale, such as a Gaussian's deviation. By default `output_bound`.
    input_bound, parameter_bound [k]: the most that |x| and |theta| may be. By default 1.
    output_bound [k]: the most that |y| may be. By default none, or 1 if it stands in for `noise`.
    """

    alpha1: Array | None = None
    alpha2: Array | None = None
    epsilon: Array | None = None
    delta: Array | None = None
    noise: Array | None = None
    input_bound: Array
    parameter_bound: Array
    output_bound: Array | None = None

    @property
    def weight_bound(self) -> Array:
        """The bound [k] on the parameters that go with inputs scaled to norm 1."""
        return self.parameter_bound * self.input_bound

    @property
    def usable(self) -> Array:
        """Whether every number is in its range. Only traced settings can fail to be."""
        tests = [_RULES[name][1](value).all() for name, value in vars(self).items() if value is not None]
        return namespace(self).stack(tests).all()

    def thresholds(self, features: int, stored: Array) -> tuple[Array, Array]:
        """Return alpha1 and alpha2 once this many rows are stored. docs/kwik.md derives them."""
        if self.epsilon is None or self.delta is None:
            assert self.alpha1 is not None
            assert self.alpha2 is not None
            return self.alpha1, self.alpha2
        xp = namespace(self, stored)
        volume = features * xp.log1p(stored / features)
        beta = self.noise * xp.sqrt(volume + 2 * xp.log(len(self.epsilon) / self.delta))
        with np.errstate(divide="ignore"):  # without noise, any |q| will do
            alpha1 = self.epsilon / (2 * xp.sqrt(beta**2 + 2 * beta * self.weight_bound))
        return alpha1.min(), (self.epsilon / (4 * self.weight_bound)).min()

    def unknown_bound(self, features: int) -> Array:
        """Return the largest m with m ln(1 + alpha^2 / 2) <= n ln(1 + m / n), for the smaller threshold."""
        xp = namespace(self)
        most = xp.asarray(1e30, self.input_bound.dtype)
        with np.errstate(divide="ignore", over="ignore"):
            # The right side grows like a logarithm, so this descends quickly, and never below the answer.
            for _ in range(30):
                alpha = xp.minimum(xp.minimum(*self.thresholds(features, most)), 1)
                most = features * xp.log1p(most / features) / xp.log1p(alpha**2 / 2)
        return xp.floor(most)


def checked_settings(options: Options, outputs: int) -> Settings:
    """Check the keywords, fill in the defaults, and give each output its own entries."""
    if unknown := sorted(options.keys() - _RULES.keys()):
        raise InputError(f"{unknown[0]} is not a setting of the learner, which takes {', '.join(_RULES)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    chosen = given.keys() & {"alpha1", "alpha2", "epsilon", "delta"}
    if chosen not in ({"alpha1", "alpha2"}, {"epsilon", "delta"}):
        got = ", ".join(sorted(chosen)) or "none of them"
        raise InputError(f"give either alpha1 and alpha2, or epsilon and delta; got {got}")
    settings = Settings(**{"input_bound": 1.0, "parameter_bound": 1.0, **given})
    if "epsilon" in given and "noise" not in given:
        bound = given.get("output_bound", 1.0)  # by Hoeffding's lemma, also a sub-Gaussian scale
        settings = dataclasses.replace(settings, noise=bound, output_bound=bound)
    return Settings(
        **{
            name: checked_number(value, name, _RULES[name], outputs if name in _PER_OUTPUT else None)
            for name, value in vars(settings).items()
            if value is not None
        }
    )
