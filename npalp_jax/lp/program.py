"""The reduced LP that every solver works on.

    minimise sum_t v_t   subject to   v_t >= q_j - L_j d(x_t, s_j) for all t and j,   with q = r + W v

There is one variable per successor point x_t. The envelope of the cones is Lipschitz by the triangle
inequality, so this has the solution of the paper's all-pairs LP.
"""

import jax
import jax.numpy as jnp

from npalp_jax import envelope
from npalp_jax.arrays import pytree
from npalp_jax.envelope import Cones


@pytree
class Program:
    cones: Cones  # [n], with the reward r as height: -inf on padding
    point: jax.Array  # [m, e]
    live: jax.Array  # [m]: False for terminal successors and padding, whose value is 0
    weight: jax.Array  # [K, n]: the entries of W, discount times probability
    successor: jax.Array | None  # [K, n]: their columns. None: entry (k, j) is point k n + j
    discount: jax.Array

    @property
    def valid(self) -> jax.Array:
        return self.cones.height > -jnp.inf

    @property
    def horizon(self) -> jax.Array:
        return 1 / (1 - self.discount)

    def columns(self, rows: jax.Array) -> jax.Array:
        """Return the successor points [K, ...] of the given rows."""
        if self.successor is not None:
            return self.successor[:, rows]
        successors, size = self.weight.shape
        return jnp.stack([rows + k * size for k in range(successors)])

    def expect(self, value: jax.Array) -> jax.Array:
        """Return W v, [n]."""
        reached = value.reshape(self.weight.shape) if self.successor is None else value[self.successor]
        return sum_rows(self.weight * reached)

    def inflow(self, mass: jax.Array) -> jax.Array:
        """Return W' y, [m]."""
        sent = self.weight * mass[None]
        if self.successor is None:
            return sent.reshape(-1)
        return jnp.zeros_like(sent, shape=self.live.shape).at[self.successor].add(sent)

    def by_sample(self, samples: list[jax.Array], masses: list[jax.Array]) -> jax.Array:
        """Sum the masses by the sample that each entry points to, [n]."""
        total = jnp.zeros_like(masses[0], shape=self.valid.shape)
        for sample, mass in zip(samples, masses, strict=True):
            total = total.at[sample].add(mass, mode="promise_in_bounds", wrap_negative_indices=False)
        return total

    def backup(self, value: jax.Array) -> jax.Array:
        """Return q = r + W v, [n]."""
        return self.cones.height + self.expect(value)

    def price(self, value: jax.Array) -> "Pricing":
        """Check the values [m] against every constraint."""
        cones = self.cones.with_height(self.backup(value))
        best = envelope.highest(cones, self.point)
        drop = cones.drop(self.point, best)
        return Pricing(
            q=cones.height,
            best=best,
            drop=drop,
            residual=largest(cones.height[best] - drop - value, self.live),
            scale=largest(cones.height, self.valid),
        )


@pytree
class Pricing:
    q: jax.Array  # [n]
    best: jax.Array  # [m]: the highest cone at each point
    drop: jax.Array  # [m]: L d to that cone's apex
    residual: jax.Array  # the Bellman residual over all pairs, in the sup norm
    scale: jax.Array  # the largest |q|

    @property
    def relative_residual(self) -> jax.Array:
        return jnp.where(self.residual == 0, 0, self.residual / self.scale)


def largest(array: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, abs(array), 0).max()


def sum_rows(array: jax.Array) -> jax.Array:
    """Sum over a leading axis. A short one is unrolled, which fuses where XLA's reduction does not."""
    if len(array) > 8:
        return array.sum(axis=0)
    return sum((array[row] for row in range(1, len(array))), array[0])
