"""Averaging over nearby samples, for noisy logs, in the manner of Pazis and Parr (2013)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax import envelope
from npalp_jax._util.arrays import Array, as_array, as_float
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.errors import InputError
from npalp_jax.lp.program import Program
from npalp_jax.metric import distance

# Sets unequal discrete actions further apart than any two states.
ACTION_GAP = 1e18


@pytree
class Neighbors:
    """Back each row up as the mean over its `count` nearest rows in (state, action), itself included.

    discrete: only equal actions are neighbours. By default, true of integer and boolean actions.
    action_scale: a number, or one per action column, that multiplies continuous actions before they join
    the embedded state. By default 1 in `solve`, and the inverse deviation in `fit`.

    >>> data = npalp.Transitions(
    ...     state=[0, 0], action=[0, 0], reward=[0, 1], next_state=[0, 0], terminal=[True, True]
    ... )
    >>> npalp.solve(data, 2.0, 0.5, neighbors=npalp.Neighbors(count=2)).q.tolist()
    [0.5, 0.5]
    """

    count: int = static()
    discrete: bool | None = static(None)
    action_scale: Array | None = None


def checked_neighbors(neighbors: int | Neighbors, action: Array) -> Neighbors:
    """Fill in the defaults."""
    if not isinstance(neighbors, Neighbors):
        neighbors = Neighbors(count=neighbors)
    count = min(positive_count(neighbors.count, "neighbors"), len(action))
    discrete = neighbors.discrete
    if discrete is None:
        discrete = not jnp.issubdtype(action.dtype, jnp.floating)
    if discrete and neighbors.action_scale is not None:
        raise InputError(
            "action_scale is for continuous actions: pass discrete=False with it, or leave it out"
        )
    scale = as_array(1 if neighbors.action_scale is None else neighbors.action_scale, "action_scale")
    if scale.size not in (1, action[0].size):
        raise InputError(f"action_scale has shape {scale.shape}, but one action has {action.shape[1:]}")
    return Neighbors(count=count, discrete=discrete, action_scale=as_float(scale).reshape(-1))


def averaged(program: Program, action: jax.Array, neighbors: Neighbors) -> Program:
    """Replace each row by the mean over its neighbours of r - L d + W v."""
    cones, valid = program.cones, program.valid
    found, share, apart = neighborhood(program, action, neighbors)
    reward = (share * (jnp.where(valid, cones.height, 0)[found] - cones.slope[None] * apart)).sum(axis=0)
    return dataclasses.replace(
        program,
        cones=cones.with_height(jnp.where(valid, reward, -jnp.inf)),
        weight=(share[None] * program.weight[:, found]).reshape(-1, len(valid)),
        successor=program.columns(found).reshape(-1, len(valid)),
    )


def neighborhood(
    program: Program, action: jax.Array, neighbors: Neighbors
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each row's neighbours [k, n], their shares of its mean, and their distances.

    A slot with no neighbour holds the row itself, with share 0.
    """
    cones, valid = program.cones, program.valid
    if neighbors.discrete:
        location, apart = cones.apex, ACTION_GAP * action.astype(cones.apex.dtype)[:, None]
        search = jnp.concatenate([location, apart], axis=1)
    else:
        location = search = jnp.concatenate([cones.apex, action], axis=1)

    # Ties go to the first row, so order the rows by a hash of their content: unbiased, and free of row order.
    size = len(valid)
    outcome = jnp.where(program.live[:, None], program.point, 0)
    outcome = outcome.reshape(-1, size, program.point.shape[1]).swapaxes(0, 1).reshape(size, -1)
    goes_on = program.live.reshape(-1, size).T.astype(search.dtype)
    content = jnp.concatenate([search, cones.height[:, None], outcome, goes_on], axis=1)
    order = jnp.argsort(_hash_rows(lax.stop_gradient(content))).astype(jnp.int32)
    found = order[
        envelope.nearest(search[order], valid[order], search, neighbors.count, cones.norm, mesh=program.mesh)
    ]

    own = jnp.arange(size, dtype=jnp.int32)[None]
    repeated = jnp.zeros_like(found, bool).at[1:].set(found[1:] == found[:1])
    other = (found != own) & ~repeated
    if neighbors.discrete:
        other &= action[found] == action[None]
    other &= jnp.cumsum(other, axis=0) < neighbors.count
    # The row itself takes the first slot that holds no other.
    is_self = ~other & (jnp.cumsum(~other, axis=0) == 1)
    found, member = jnp.where(other, found, own), (other | is_self).astype(location.dtype)
    share = member / member.sum(axis=0, keepdims=True)
    return found, share, distance(location[found], location[None], cones.norm)


def _hash_rows(table: jax.Array) -> jax.Array:
    words = lax.bitcast_convert_type(jnp.where(table == 0, 0, table), jnp.uint32).reshape(len(table), -1)
    salts = jax.random.bits(jax.random.key(0), (1, words.shape[1]), jnp.uint32)
    mixed = words ^ salts
    for _ in range(3):
        mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(0x45D9F3B)
    return (mixed ^ (mixed >> 16)).sum(axis=1, dtype=jnp.uint32)
