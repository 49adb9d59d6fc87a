"""The one pairwise kernel: which cones, height_j - slope_j d(x, apex_j), are highest at x.

Pricing, values, actions, neighbours and sparsification all call it. This file chooses among the searches,
which all give the same answer, and shares the points among devices.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from npalp_jax._util.batching import map_lanes, vmap_lanes
from npalp_jax._util.xla import take
from npalp_jax.envelope import dense, pruned
from npalp_jax.envelope.cones import Cones
from npalp_jax.envelope.layout import Layout, lay_out

__all__ = ["Cones", "Layout", "highest", "nearest", "reusable_layout", "several_highest"]

# Sizes are harmonic means of the numbers of cones and points, since a layout costs their sum and saves a
# share of their product. Pruning starts where a layout that turns out useless adds under a fifth.
MIN_PRUNED_SIZE = 64_000
MIN_REUSED_SIZE = 8_000  # for a layout that serves all the pricings of a solve
MIN_ACCELERATOR_SIZE = 200_000  # below this, the launches of a pruned search outlast a dense one
MAX_PRUNED_WIDTH = 16
MAX_SHARE = 0.8  # of all pairs: if more are left to score, the dense search takes over
CPU_LANES, ACCELERATOR_LANES = 49_152, 1 << 21  # points that the pruned search scores side by side


def highest(
    cones: Cones, points: jax.Array, layout: Layout | None = None, mesh: Mesh | None = None
) -> jax.Array:
    """Return the index [m] of the highest cone at each of points [m, e]. The first one wins a tie."""
    return several_highest(cones, points, 1, layout, mesh)[0]


def several_highest(
    cones: Cones, points: jax.Array, count: int, layout: Layout | None = None, mesh: Mesh | None = None
) -> jax.Array:
    """Return the indices [count, m] of the highest cones at each point, best first.

    Where fewer than `count` cones are present, the remaining positions repeat the best.
    layout: from `reusable_layout`. mesh: devices to share the points among.
    """
    return _batchable_search(count, mesh)(*lax.stop_gradient((cones, points)), layout)


def nearest(
    apex: jax.Array,
    present: jax.Array,
    points: jax.Array,
    count: int,
    norm: float,
    mesh: Mesh | None = None,
) -> jax.Array:
    """Return the indices [count, m] of the nearest apexes among those `present`, like `several_highest`."""
    height = jnp.where(present, 0, -jnp.inf).astype(apex.dtype)
    cones = Cones(apex=apex, height=height, slope=jnp.ones_like(height), norm=norm)
    return several_highest(cones, points, count, mesh=mesh)


def reusable_layout(apex: jax.Array, points: jax.Array) -> Layout | None:
    """Prepare for many searches that differ only in heights and slopes. None where pruning would not pay."""
    return lay_out(*lax.stop_gradient((apex, points))) if _pays(apex, points, MIN_REUSED_SIZE) else None


def _pays(apex: jax.Array, points: jax.Array, least: int) -> bool:
    (cones, width), queries = apex.shape[-2:], points.shape[-2]
    # Fewer tiles drop out as the dimension grows, so it takes more data to gain.
    least = max(least, MIN_REUSED_SIZE * width // 4)
    return width <= MAX_PRUNED_WIDTH and 2 * cones * queries >= least * (cones + queries)


@functools.cache
def _batchable_search(count: int, mesh: Mesh | None) -> jax.custom_batching.custom_vmap:
    @jax.custom_batching.custom_vmap
    def search(cones: Cones, points: jax.Array, layout: Layout | None) -> jax.Array:
        return _search(cones, points, layout, count, mesh)

    @search.def_vmap
    def search_batch(size: int, batched: list, *arguments: jax.Array) -> tuple[jax.Array, bool]:
        cones, points, layout = arguments
        if layout is None and not any(jax.tree.leaves(batched[0])):
            # Queries of the same cones are one large query, which is what the kernel is fast at.
            found = search(cones, points.reshape(-1, points.shape[-1]), None)
            return found.reshape(count, size, points.shape[1]).swapaxes(0, 1), True
        if layout is not None or _pays(cones.apex, points, MIN_PRUNED_SIZE):
            # Under vmap, a choice between the pruned and the dense search would run both.
            return map_lanes(search, size, batched, arguments), True
        return vmap_lanes(lambda *lane: _search(*lane, count, mesh, size), batched, arguments), True

    return search


@functools.partial(jax.jit, static_argnames=("count", "mesh", "problems"))
def _search(
    cones: Cones, points: jax.Array, layout: Layout | None, count: int, mesh: Mesh | None, problems: int = 1
) -> jax.Array:
    if len(points) == 0:
        return jnp.zeros((count, 0), jnp.int32)
    if layout is None and _pays(cones.apex, points, MIN_PRUNED_SIZE):
        layout = lay_out(cones.apex, points)

    def on_platform(all_pairs: dense.Search, lanes: int, prunes: bool) -> jax.Array:
        all_pairs = functools.partial(all_pairs, count=count, problems=problems)
        if layout is None or not prunes:
            return _sharded(all_pairs, mesh, cones, points)
        search = functools.partial(_prune_or_not, all_pairs, count, lanes)
        found = _sharded(search, mesh, (cones, layout.tiles), take(points, layout.packets))
        return jnp.zeros_like(found, shape=(count, len(points))).at[:, layout.packets].set(found)

    is_huge = _pays(cones.apex, points, MIN_ACCELERATOR_SIZE)
    return lax.platform_dependent(
        cpu=lambda: on_platform(dense.on_cpu, CPU_LANES, True),
        default=lambda: on_platform(dense.on_accelerator, ACCELERATOR_LANES, is_huge),
    )


def _prune_or_not(
    all_pairs: dense.Search, count: int, lanes: int, tiled: tuple[Cones, jax.Array], packets: jax.Array
) -> jax.Array:
    """Return the indices [count, P, T] at packets of points [P, T, e]."""
    cones, tiles = tiled
    # Each further position costs the pruned search a whole pass, and the dense one far less.
    most_share = MAX_SHARE if count == 1 else MAX_SHARE * (1 / count + 1 / 8) / 2
    found, share = pruned.search(cones, tiles, packets, count, lanes, most_share)
    return lax.cond(
        share == jnp.inf,
        lambda: all_pairs(cones, lax.collapse(packets, 0, 2)).reshape(found.shape),
        lambda: found,
    )


def _sharded(
    search: Callable[..., jax.Array], mesh: Mesh | None, common: object, rows: jax.Array
) -> jax.Array:
    """Return search(common, rows), [count, rows, ...], with the rows split round-robin among the devices."""
    if mesh is None:
        return search(common, rows)
    device_rows = jnp.arange(mesh.size)[:, None] + jnp.arange(0, len(rows), mesh.size)[None]
    order = jnp.minimum(device_rows.reshape(-1), len(rows) - 1)
    axes = mesh.axis_names
    found = jax.shard_map(search, mesh=mesh, in_specs=(jax.P(), jax.P(axes)), out_specs=jax.P(None, axes))(
        common, take(rows, order)
    )
    found = lax.with_sharding_constraint(found, jax.NamedSharding(mesh, jax.P()))
    by_device = found.reshape(len(found), mesh.size, -1, *found.shape[2:])
    return by_device.swapaxes(1, 2).reshape(found.shape)[:, : len(rows)]
