"""Ways round what XLA compiles badly, or `shard_map` rejects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from npalp_jax._util.pytrees import Tree


def take(array: jax.Array, index: Any) -> jax.Array:
    """Return array[index] for indices known to be in range, without the cost of wrapping or clamping them."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def any_true(flags: jax.Array) -> jax.Array:
    """Return flags.any(). For that XLA's CPU compiler builds three loops, and for this one."""
    return flags.astype(jnp.float32).max() > 0


def varying_like(carry: Tree, inputs: Any) -> Tree:
    """Mark a loop's first carry as varying over every `shard_map` axis that the loop's inputs vary over."""

    def axes(leaf: ArrayLike) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    wanted = frozenset().union(*map(axes, jax.tree.leaves(inputs)))
    if not wanted:
        return carry
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(wanted - axes(leaf)), to="varying"), carry)


class _Pending(NamedTuple):
    needed: jax.Array
    tree: Any


def apply_if(condition: jax.Array, change: Callable[..., Tree], tree: Tree, *operands: Any) -> Tree:
    """Return change(tree, *operands) if the condition holds, and else the tree.

    Under vmap a `cond` always runs its branch, while this loop is skipped if no lane needs it.
    """

    def once(now: _Pending) -> _Pending:
        # Tied to the carry, or XLA would lift the work out of the loop.
        now, tied = jax.lax.optimization_barrier((now, operands))
        return _Pending(needed=~now.needed, tree=change(now.tree, *tied))

    return jax.lax.while_loop(lambda now: now.needed, once, _Pending(condition, tree)).tree
