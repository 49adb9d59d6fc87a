"""k-d order: cut cones and points into small groups that lie close together."""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import take

# Larger groups prune less, but have fewer pairs to bound. A packet is twice the size of a tile.
MIN_TILE = 16
MAX_FINE_PAIRS = 1 << 31  # of a point and a cone, for the least tile
MAX_GROUP_PAIRS = 1 << 29  # of a packet and a tile, each of which takes two bits of memory


@pytree
class Layout:
    """Indices, group by group. Copies of the last one fill the groups up."""

    tiles: jax.Array  # [tiles, B]: of cones, ascending within a tile
    packets: jax.Array  # [P, T]: of points

    def around(self, cone: jax.Array, cones: int) -> jax.Array:
        """Return the cones [m, 3 B] in and beside the tile of each `cone` [m], one of so many `cones`."""
        number = jnp.arange(len(self.tiles), dtype=jnp.int32)[:, None]
        own = take(jnp.zeros_like(cone, shape=cones).at[self.tiles].set(number), cone)
        beside = jnp.clip(own, 1, len(self.tiles) - 2)[:, None] + jnp.arange(-1, 2, dtype=jnp.int32)[None]
        return take(self.tiles, beside).reshape(len(cone), -1)


@jax.jit
def lay_out(apex: jax.Array, points: jax.Array) -> Layout:
    pairs = len(apex) * len(points)
    tile = MIN_TILE * (1 if pairs <= MAX_FINE_PAIRS else 2)
    while pairs > 2 * tile**2 * MAX_GROUP_PAIRS:
        tile *= 2
    packet = 2 * tile
    if len(apex) == len(points):  # then one compiled loop serves both
        orders = lax.map(lambda rows: _kd_order(rows, tile, packet), jnp.stack([apex, points]))
    else:
        orders = _kd_order(apex, tile, tile), _kd_order(points, packet, packet)
    return Layout(tiles=jnp.sort(orders[0].reshape(-1, tile)), packets=orders[1].reshape(-1, packet))


def box_of(groups: jax.Array) -> jax.Array:
    """Return the boxes [2 e, G] of groups [G, size, e]: the maxima of the columns and their negatives."""
    return jnp.moveaxis(jnp.concatenate([groups, -groups], axis=2), 2, 0).max(axis=2)


def _kd_order(rows: jax.Array, leaf: int, multiple: int) -> jax.Array:
    """Halve each node along its widest coordinate, down to leaves. Returns the indices, padded to a multiple.

    Nodes are aligned powers of two, so a level is one sort of integers, which is XLA's only fast sort.
    A key's bits are the node, the rounded coordinate, and the position within the node.
    """
    size, width = -(-len(rows) // multiple) * multiple, rows.shape[1]
    position_bits, leaf_bits = (size - 1).bit_length(), leaf.bit_length() - 1
    coordinate_bits = min(32 - position_bits, 22)
    stride = max(1, coordinate_bits // 2) if width == 1 else 1  # on a line, one sort orders many levels
    position = jnp.arange(size, dtype=jnp.uint32).reshape(-1, leaf)

    def split(level: jax.Array, order: jax.Array) -> jax.Array:
        bits = position_bits - stride * level
        node, within = position[:, 0] >> bits, (1 << bits) - 1
        box = box_of(take(rows, order))
        box = take(jnp.full_like(box.T, -jnp.inf).at[node].max(box.T), node)
        extent = box[:, :width] + box[:, width:]
        axis = extent.argmax(axis=1)[:, None]
        top, span = jnp.take_along_axis(box, axis, axis=1), jnp.take_along_axis(extent, axis, axis=1)
        steps = (1 << coordinate_bits) - 1
        rounded = jnp.minimum(((top - rows[order, axis]) / span * steps).astype(jnp.uint32), steps)
        key = ((position & ~within) << coordinate_bits) | (rounded << bits) | (position & within)
        moved = (position & ~within) | (jnp.sort(key.reshape(-1)).reshape(position.shape) & within)
        return take(order.reshape(-1), moved)

    first = jnp.minimum(position, len(rows) - 1).astype(jnp.int32) + jnp.zeros_like(rows[0, 0], jnp.int32)
    return lax.fori_loop(
        jnp.uint32(0), jnp.uint32(-(-(position_bits - leaf_bits) // stride)), split, first
    ).reshape(-1)
