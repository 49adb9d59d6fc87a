"""Rules for `vmap`, where running its lanes in lockstep would waste work."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.pytrees import Tree


def sequential_vmap(function: Callable[..., Tree], *, cpu_only: bool = True) -> Callable[..., Tree]:
    """Return the function, with `vmap` running its lanes in turn, so that no loop waits for the slowest.

    cpu_only: an accelerator still runs the lanes side by side.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list, *arguments: Any) -> tuple[Tree, Any]:
        in_turn = functools.partial(map_lanes, wrapped, size, batched, arguments)
        if not cpu_only or jax.default_backend() == "cpu":  # then the other branch need not be traced
            result = in_turn()
        else:
            result = lax.platform_dependent(
                cpu=in_turn, default=functools.partial(vmap_lanes, function, batched, arguments)
            )
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def map_lanes(function: Callable[..., Tree], size: int, batched: Sequence, arguments: Sequence) -> Tree:
    """Run the lanes of a `custom_vmap` rule one after another."""

    def run_lane(lane: jax.Array) -> Tree:
        return function(
            *jax.tree.map(lambda leaf, split: leaf[lane] if split else leaf, [*arguments], [*batched])
        )

    return lax.map(run_lane, jnp.arange(size))


def vmap_lanes(function: Callable[..., Tree], batched: Sequence, arguments: Sequence) -> Tree:
    """Run the lanes of a `custom_vmap` rule side by side."""
    axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
    return jax.vmap(function, axes)(*arguments)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """Return the flag, or under vmap whether any lane has it. What it guards must be harmless in the rest.

    On a flag per lane, `cond` would run both branches, and `while_loop` would copy its whole carry each step.
    """
    return flag


@in_any_lane.def_vmap
def _in_any_lane_of_batch(size: int, batched: list[bool], flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flag.any()), False
