"""Sums by index: the transposed products of the LP."""

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.padding import pad_rows
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import take

BLOCK = 128


@pytree
class SegmentSum:
    """Sums many vectors by the same indices.

    An accelerator's scatter adds to one address one entry at a time, and a good sample can be the choice of
    most points. So there the entries are sorted, and each block that goes to one address is summed first.
    An address then takes at most 2 BLOCK + entries / BLOCK additions. A CPU never computes that order.
    """

    index: jax.Array  # [entries]
    order: jax.Array  # [blocks, BLOCK]: the entries by index; one past the last stands for none
    address: jax.Array  # [blocks, BLOCK]: where each goes; -1 for nowhere
    whole: jax.Array  # [blocks, 1]: the block's sum goes to its first address

    @classmethod
    def by(cls, index: jax.Array) -> "SegmentSum":
        index = index.reshape(-1)
        size = -(-len(index) // BLOCK) * BLOCK
        entries = jnp.minimum(jnp.arange(size, dtype=jnp.int32), len(index))
        address, order = (
            array.reshape(-1, BLOCK) for array in lax.sort_key_val(pad_rows(index, size, -1), entries)
        )
        whole = address[:, :1] == address[:, -1:]
        address = jnp.where(whole & (jnp.arange(BLOCK) > 0)[None], -1, address)
        return cls(index=index, order=order, address=address, whole=whole)

    def __call__(self, mass: jax.Array, size: int) -> jax.Array:
        """Return the sums [size] of the masses, which have the shape of the indices."""
        mass = mass.reshape(-1)
        zero = jnp.zeros_like(mass, shape=size)
        return lax.platform_dependent(zero, mass, cpu=self.add_directly, default=self.add_by_blocks)

    def add_directly(self, total: jax.Array, mass: jax.Array) -> jax.Array:
        return total.at[self.index].add(mass, mode="promise_in_bounds", wrap_negative_indices=False)

    def add_by_blocks(self, total: jax.Array, mass: jax.Array) -> jax.Array:
        ordered = take(pad_rows(mass, len(mass) + 1), self.order)
        ordered = jnp.where(self.whole, ordered.sum(axis=1, keepdims=True), ordered)
        return total.at[self.address].add(ordered, mode="drop", wrap_negative_indices=False)
