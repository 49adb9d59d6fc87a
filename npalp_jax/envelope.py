"""The one pairwise kernel: which cones, height_j - slope_j d(x, apex_j), are highest at x.

Pricing, values, actions, neighbours and sparsification all call it.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax.arrays import pad_rows, pytree, static, take
from npalp_jax.metric import MAX_UNROLLED_WIDTH, Coordinates, coordinates, distance, separation

# The most scores that a tile may hold at once.
CPU_TILE = 1 << 20
ACCELERATOR_TILE = 1 << 27
# Below this many queries a CPU vectorises better across cones than across queries.
MIN_SWEPT_QUERIES = 8

Argmax = Callable[[jax.Array], jax.Array]
Ranked = tuple[jax.Array, jax.Array]  # a block's top score at each query, and the block's number


@pytree
class Cones:
    """apex: [n, e]. height, slope: [n]. A cone of height -inf is absent; its apex must still be finite."""

    apex: jax.Array
    height: jax.Array
    slope: jax.Array
    norm: float = static(2)

    def with_height(self, height: jax.Array) -> "Cones":
        return dataclasses.replace(self, height=height)

    def drop(self, points: jax.Array, index: jax.Array) -> jax.Array:
        """Return slope times distance from points [m, e] to the cones `index` [..., m]. Differentiable."""
        apex = self.apex[index]
        return self.slope[index] * distance(jnp.broadcast_to(points, apex.shape), apex, self.norm)

    def at(self, points: jax.Array, index: jax.Array) -> jax.Array:
        """Return the height of the cones `index` [..., m] at points [m, e]. Differentiable."""
        return self.height[index] - self.drop(points, index)


def highest(cones: Cones, points: jax.Array) -> jax.Array:
    """Return the index [m] of the highest cone at each of points [m, e]. The first one wins a tie."""
    return several_highest(cones, points, 1)[0]


def several_highest(cones: Cones, points: jax.Array, count: int) -> jax.Array:
    """Return the indices [count, m] of the highest cones at each point, best first.

    Where fewer than `count` cones are present, the remaining places repeat the best.
    """
    return _search(count)(*lax.stop_gradient((cones, points)))


def nearest(apex: jax.Array, present: jax.Array, points: jax.Array, count: int, norm: float) -> jax.Array:
    """Return the indices [count, m] of the nearest apexes among those `present`, like `several_highest`."""
    height = jnp.where(present, 0, -jnp.inf).astype(apex.dtype)
    cones = Cones(apex=apex, height=height, slope=jnp.ones_like(height), norm=norm)
    return several_highest(cones, points, count)


@functools.cache
def _search(count: int) -> jax.custom_batching.custom_vmap:
    @jax.custom_batching.custom_vmap
    def search(cones: Cones, points: jax.Array) -> jax.Array:
        return _search_blocks(cones, points, count)

    @search.def_vmap
    def search_batch(size: int, batched: list, cones: Cones, points: jax.Array) -> tuple[jax.Array, bool]:
        if not any(jax.tree.leaves(batched[0])):
            # Queries of the same cones are one large query, which is what the kernel is fast at.
            found = search(cones, points.reshape(-1, points.shape[-1]))
            return found.reshape(count, size, points.shape[1]).swapaxes(0, 1), True
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(batched))
        return jax.vmap(lambda *lane: _search_blocks(*lane, count, size), axes)(cones, points), True

    return search


@functools.partial(jax.jit, static_argnames=("count", "lanes"))
def _search_blocks(cones: Cones, points: jax.Array, count: int, lanes: int = 1) -> jax.Array:
    queries, width = points.shape
    if queries == 0:
        return jnp.zeros((count, 0), jnp.int32)
    on_accelerator = functools.partial(
        _search_tiles, count=count, tile=ACCELERATOR_TILE // lanes, argmax=jnp.argmax
    )
    if queries >= MIN_SWEPT_QUERIES and width <= MAX_UNROLLED_WIDTH:
        on_cpu = functools.partial(_search_even_sweep, count=count, tile=CPU_TILE // lanes)
    else:
        on_cpu = functools.partial(_search_tiles, count=count, tile=CPU_TILE // lanes, argmax=_cpu_argmax)
    return lax.platform_dependent(cones, points, cpu=on_cpu, default=on_accelerator)


@functools.partial(jax.jit, static_argnames="norm", inline=True)
def _score(
    point: Coordinates, apex: Coordinates, height: jax.Array, slope: jax.Array, norm: float
) -> jax.Array:
    apart = separation(point, apex, norm)
    return height - slope * (jnp.sqrt(apart) if norm == 2 else apart)


def _score_cones(point: Coordinates, cones: Cones) -> jax.Array:
    return _score(point, coordinates(cones.apex), cones.height, cones.slope, cones.norm)


def _in_blocks(cones: Cones, block: int, least: int) -> Cones:
    """Pad with absent cones to at least `least` whole blocks, and lead with the axes [blocks, block]."""
    size = max(least, -(-len(cones.height) // block)) * block
    padded = jax.tree.map(lambda field: pad_rows(field, size), cones)
    padded = padded.with_height(pad_rows(cones.height, size, -jnp.inf))
    return jax.tree.map(lambda field: field.reshape(-1, block, *field.shape[1:]), padded)


def _search_even_sweep(cones: Cones, points: jax.Array, count: int, tile: int) -> jax.Array:
    """Pad the queries to divide evenly among threads, because XLA does not vectorise an uneven split."""
    multiple = math.lcm(12, os.cpu_count() or 1)
    multiple = multiple if len(points) >= 8 * multiple else 4
    padded = pad_rows(points, -(-len(points) // multiple) * multiple)
    return _search_sweep(cones, padded, count, tile)[:, : len(points)]


def _search_sweep(cones: Cones, points: jax.Array, count: int, tile: int) -> jax.Array:
    """Scan the blocks with the queries along the vector lanes. Fastest on a CPU.

    The scan keeps only each query's best blocks, because XLA's max is fast and its argmax is slow.
    XLA fuses an unrolled run into one loop only if each coordinate and each carry is its own flat vector.
    """
    queries, width = points.shape
    run = 16 if width <= 32 else 8  # the unrolled code grows with run times width
    # Ranking a block costs more than scoring it, so ranked blocks hold several runs.
    runs = 1 if count == 1 else max(2, math.isqrt(len(cones.height)) // 64)
    blocks = _in_blocks(cones, runs * run, count)
    flat = jax.tree.map(lambda field: lax.collapse(field, 0, 2), blocks)
    point = coordinates(points)

    def raise_top(top: jax.Array, cones: Cones) -> tuple[jax.Array, None]:
        for place in range(run):
            apex = [cones.apex[place, axis] for axis in range(width)]
            score = _score(point, apex, cones.height[place], cones.slope[place], cones.norm)
            top = lax.select(score > top, score, top)  # cheaper than max, which must propagate NaN
        return top, None

    def keep_best(leader: Ranked, block: tuple[Cones, jax.Array]) -> tuple[Ranked, None]:
        top, _ = raise_top(leader[0], block[0])
        return (top, jnp.where(top > leader[0], block[1], leader[1])), None

    def keep_best_inside(leader: Ranked, place: jax.Array) -> tuple[Ranked, None]:
        index = first + place
        apex = [take(column, index) for column in coordinates(flat.apex)]
        score = _score(point, apex, take(flat.height, index), take(flat.slope, index), flat.norm)
        top = lax.select(score > leader[0], score, leader[0])
        return (top, jnp.where(top > leader[0], index, leader[1])), None

    def keep_ranking(ranking: Ranked, block: tuple[Cones, jax.Array]) -> tuple[Ranked, None]:
        top, _ = lax.scan(raise_top, nothing[0], _in_blocks(block[0], run, runs))
        return lax.scan(_sift, (top, jnp.zeros_like(nothing[1]) + block[1]), ranking)[1], None

    # Built from the inputs, so that under shard_map the carry varies over the same axes as they do.
    like = _score_cones(point, jax.tree.map(lambda field: field[0], cones))
    nothing = jnp.full_like(like, -jnp.inf), jnp.full_like(like, -1, jnp.int32)
    numbered = blocks, jnp.arange(len(blocks.height), dtype=jnp.int32)
    if count == 1:
        first = run * jnp.maximum(lax.scan(keep_best, nothing, numbered)[0][1], 0)
        return lax.scan(keep_best_inside, (nothing[0], first), jnp.arange(run, dtype=jnp.int32))[0][1][None]
    empty = jax.tree.map(lambda field: jnp.broadcast_to(field, (count, queries)), nothing)
    winner = lax.scan(keep_ranking, empty, numbered)[0][1]
    most = tile // (count * runs * run * width)
    return _in_batches(functools.partial(_best_inside, blocks), most, points, winner.T).T


def _sift(falling: Ranked, held: Ranked) -> tuple[Ranked, Ranked]:
    """One place of an insertion sort: the better block stays, the other falls to the next place."""
    swap = (falling[0] > held[0]) | ((falling[0] == held[0]) & (falling[1] < held[1]))
    choose = functools.partial(jax.tree.map, functools.partial(lax.select, swap))
    return choose(held, falling), choose(falling, held)


def _search_tiles(cones: Cones, points: jax.Array, count: int, tile: int, argmax: Argmax) -> jax.Array:
    """Score a tile of queries against every cone in one reduction, with no loop over the cones."""

    def search(point: jax.Array) -> jax.Array:
        return _top_places(_score_cones(coordinates(point[None]), cones), count, argmax)

    width = points.shape[1]
    held = len(cones.height) * (width if width > MAX_UNROLLED_WIDTH else 1)
    return _in_batches(search, tile // held, points).T


def _in_batches(function: Callable[..., jax.Array], most: int, *arrays: jax.Array) -> jax.Array:
    """Map over rows, at most `most` at once. Equal batches leave no remainder to compile apart."""
    rows = len(arrays[0])
    batches = -(-rows // max(1, most))
    if batches == 1:
        return jax.vmap(function)(*arrays)
    size = -(-rows // batches)
    padded = [pad_rows(array, batches * size) for array in arrays]
    return lax.map(lambda row: function(*row), padded, batch_size=size)[:rows]


def _best_inside(blocks: Cones, point: jax.Array, winner: jax.Array) -> jax.Array:
    """Return one point's best cones [count], given its best blocks [count], where -1 stands for none."""
    count, block = len(winner), blocks.height.shape[1]
    winner = jnp.sort(winner)  # so that the first cone wins a tie
    found = jnp.maximum(winner, 0)
    scores = _score_cones(coordinates(point[None, None]), jax.tree.map(lambda field: field[found], blocks))
    place = _top_places(jnp.where(winner[:, None] < 0, -jnp.inf, scores).reshape(-1), count, _cpu_argmax)
    return found[place // block] * block + place % block


def _top_places(scores: jax.Array, count: int, argmax: Argmax) -> jax.Array:
    if count == 1:
        return argmax(scores).astype(jnp.int32)[None]
    top, place = lax.top_k(pad_rows(scores, max(count, len(scores)), -jnp.inf), count)
    # Not place[0]: XLA would merge that slice into top_k, and then sort every score.
    best = jnp.where(jnp.arange(count) == 0, place, 0).max()
    return jnp.where(top > -jnp.inf, place, best)


def _cpu_argmax(scores: jax.Array) -> jax.Array:
    """Two plain reductions take a fraction of the time of XLA's argmax. A NaN matches nothing and gives 0."""
    places = jnp.arange(len(scores), dtype=jnp.int32)
    return jnp.where(scores == scores.max(), places, len(scores)).min() % len(scores)
