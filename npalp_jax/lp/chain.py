"""The Markov chain that a fixed choice of samples makes of the points, and its two linear solves."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.lp.program import Program, largest, sum_rows
from npalp_jax.lp.segment_sum import SegmentSum

Linear = Callable[[jax.Array], jax.Array]


class _Doubling(NamedTuple):
    power: "Chain"
    total: jax.Array


class _Refinement(NamedTuple):
    x: jax.Array
    residual: jax.Array
    improving: jax.Array


class _Krylov(NamedTuple):
    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    rho: jax.Array
    steps: jax.Array


@pytree
class Chain:
    """The matrix P, as the columns `target` and entries `weight` [K, m] of each row."""

    target: jax.Array
    weight: jax.Array

    @classmethod
    def of(cls, program: Program, choice: jax.Array) -> "Chain":
        """Send each live point to the successors of its chosen sample [m]."""
        weight = jnp.where(program.live[None], program.weight[:, choice], 0)
        return cls(target=program.columns(choice), weight=weight)

    def pull(self, value: jax.Array) -> jax.Array:
        """Return P v."""
        return sum_rows(self.weight * value[self.target])

    def pusher(self) -> Linear:
        """Return the map from y to P' y."""
        segment_sum = SegmentSum.by(self.target)
        return lambda mass: segment_sum(self.weight * mass[None], len(mass))

    def value(self, payoff: jax.Array, guess: jax.Array | None = None) -> jax.Array:
        """Solve v = payoff + P v."""
        return self._sum_series(lambda chain: chain.pull, payoff, guess, jnp.inf)

    def occupancy(self, supply: jax.Array) -> jax.Array:
        """Solve y = supply + P' y."""
        return self._sum_series(Chain.pusher, supply, None, 1)

    def _sum_series(
        self, product: Callable[["Chain"], Linear], term: jax.Array, guess: jax.Array | None, norm: float
    ) -> jax.Array:
        term = varying_like(term, self)
        if len(self.target) > 1:
            contraction = sum_rows(self.weight).max()
            guess = term if guess is None else varying_like(guess, term)
            return _refine(product(self), term, guess, contraction, norm)

        # Pointer doubling: 1/(1 - P) = (1 + P)(1 + P^2)(1 + P^4)..., and each power has one entry a row.
        def double(now: _Doubling) -> _Doubling:
            power, total = now
            hop = power.target[0]
            squared = Chain(target=power.target[:, hop], weight=power.weight * power.weight[:, hop])
            return _Doubling(squared, total + product(power)(total))

        negligible = jnp.finfo(term.dtype).eps ** 2
        start = varying_like(_Doubling(self, term), term)
        return lax.while_loop(lambda now: now.power.weight.max() > negligible, double, start).total


def _refine(
    apply: Linear,
    term: jax.Array,
    guess: jax.Array,
    contraction: jax.Array,
    norm: float,
) -> jax.Array:
    """Solve x = term + apply(x) to rounding, where `apply` shrinks the given norm by `contraction`.

    Each pass corrects x by BiCGSTAB. Where that breaks down, plain sweeps, which cannot fail, do the pass.
    """
    sweeps = jnp.ceil(3 / (1 - contraction)).astype(jnp.int32)  # shrink an error 20 times
    eps = jnp.finfo(term.dtype).eps

    def size(vector: jax.Array) -> jax.Array:
        return largest(vector) if norm == jnp.inf else jnp.linalg.norm(vector, norm)

    def correct(now: _Refinement) -> _Refinement:
        x, residual, _ = now
        before = size(residual)
        unit = residual / jnp.where(before > 0, before, 1)
        step = _bicgstab(lambda y: y - apply(y), unit, sweeps // 2)
        helped = size(unit + apply(step) - step) < 0.05
        step = lax.fori_loop(
            jnp.int32(0),
            jnp.where(helped, 0, sweeps),
            lambda _, y: unit + apply(y),
            jnp.where(helped, step, unit),
        )
        x = x + before * step
        residual = term + apply(x) - x
        return _Refinement(x, residual, (size(residual) < before / 2) & (size(residual) > 2 * eps * size(x)))

    start = varying_like(_Refinement(guess, term + apply(guess) - guess, jnp.bool_(True)), term)
    return lax.while_loop(lambda now: now.improving, correct, start).x


def _bicgstab(apply: Linear, term: jax.Array, most_steps: jax.Array) -> jax.Array:
    """Solve apply(x) = term to four digits, or give NaN on a breakdown. JAX's own fails under shard_map."""

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum()

    # A sparse term as the shadow vector would break down at once on a chain with no way back.
    shadow = term + jnp.sin(jnp.arange(len(term), dtype=term.dtype) + 1) * jnp.sqrt(jnp.mean(term**2))

    def step(now: _Krylov) -> _Krylov:
        x, residual, direction, rho, steps = now
        image = apply(direction)
        alpha = rho / dot(shadow, image)
        half = residual - alpha * image
        half_image = apply(half)
        omega = dot(half_image, half) / jnp.maximum(dot(half_image, half_image), jnp.finfo(term.dtype).tiny)
        residual = half - omega * half_image
        new_rho = dot(shadow, residual)
        following = residual + (new_rho / rho) * (alpha / omega) * (direction - omega * image)
        return _Krylov(x + alpha * direction + omega * half, residual, following, new_rho, steps + 1)

    start = varying_like(_Krylov(jnp.zeros_like(term), term, term, dot(shadow, term), jnp.int32(0)), term)
    target = 1e-8 * dot(term, term)
    return lax.while_loop(
        lambda now: (dot(now.residual, now.residual) > target) & (now.steps < most_steps), step, start
    ).x


def payoff(program: Program, choice: jax.Array, penalty: jax.Array) -> jax.Array:
    """Return what each point earns in one step through its chosen sample: r - L d."""
    return jnp.where(program.live, program.cones.height[choice] - penalty, 0)
