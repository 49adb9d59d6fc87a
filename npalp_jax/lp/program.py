"""The reduced LP that every solver works on.

    minimise sum_t v_t   subject to   v_t >= q_j - L_j d(x_t, s_j) for all t and j,   with q = r + W v

There is one variable per successor point x_t. The envelope of the cones is Lipschitz by the triangle
inequality, so this has the solution of the paper's all-pairs LP.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from npalp_jax import envelope
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.envelope import Cones, Layout
from npalp_jax.lp.segment_sum import SegmentSum


@pytree
class Program:
    cones: Cones  # [n], with the reward r as height: -inf on padding
    point: jax.Array  # [m, e]
    live: jax.Array  # [m]: False for terminal successors and padding, whose value is 0
    weight: jax.Array  # [K, n]: the entries of W, discount times probability
    successor: jax.Array | None  # [K, n]: their columns. None: entry (k, j) is point k n + j
    discount: jax.Array
    layout: Layout | None = None  # of the apexes and points, where pruning pays
    mesh: Mesh | None = static(None)  # the devices that share each search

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

    def inflow(self, sample: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """Return the map from dual weights on the given samples [C, m] to W' y, [m]."""
        by_sample = SegmentSum.by(sample)
        by_point = None if self.successor is None else SegmentSum.by(self.successor)

        def flow(dual: jax.Array) -> jax.Array:
            sent = self.weight * by_sample(dual, len(self.valid))[None]
            return sent.reshape(-1) if by_point is None else by_point(sent, len(self.live))

        return flow

    def backup(self, value: jax.Array) -> jax.Array:
        """Return q = r + W v, [n]."""
        return self.cones.height + self.expect(value)

    def highest(self, cones: Cones) -> jax.Array:
        """Return the highest [m] at each point, of cones that stand on this program's apexes."""
        return envelope.highest(cones, self.point, self.layout, self.mesh)

    def price(self, value: jax.Array) -> "Pricing":
        """Check the values [m] against every constraint."""
        cones = self.cones.with_height(self.backup(value))
        best = self.highest(cones)
        penalty = cones.penalty(self.point, best)
        return Pricing(
            q=cones.height,
            best=best,
            penalty=penalty,
            residual=largest(cones.height[best] - penalty - value, self.live),
            scale=largest(cones.height, self.valid),
        )


@pytree
class Pricing:
    q: jax.Array  # [n]
    best: jax.Array  # [m]: the highest cone at each point
    penalty: jax.Array  # [m]: L d to that cone's apex
    residual: jax.Array  # the Bellman residual over all pairs, in the sup norm
    scale: jax.Array  # the largest |q|

    @property
    def relative_residual(self) -> jax.Array:
        return jnp.where(self.residual == 0, 0, self.residual / self.scale)


def largest(array: jax.Array, where: jax.Array | bool = True) -> jax.Array:
    """Return the largest magnitude. A NaN counts as inf, since a CPU's maximum of a long array skips it."""
    return jnp.where(where, jnp.where(jnp.isnan(array), jnp.inf, abs(array)), 0).max()


def sum_rows(array: jax.Array) -> jax.Array:
    """Sum over a leading axis. A short one is unrolled, which fuses where XLA's reduction does not."""
    if len(array) > 8:
        return array.sum(axis=0)
    return sum((array[row] for row in range(1, len(array))), array[0])
