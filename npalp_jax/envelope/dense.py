"""The searches that score every pair of a point and a cone, tiled for a CPU or for an accelerator."""

import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.padding import pad_rows
from npalp_jax._util.xla import varying_like
from npalp_jax.envelope.cones import (
    Cones,
    as_table,
    indices,
    infinite_leader,
    no_leader,
    run_length,
    score,
    update_leaders,
)
from npalp_jax.metric import MAX_UNROLLED_WIDTH, Coordinates, coordinates

# The most scores that a tile may hold at once.
CPU_TILE = 1 << 20
ACCELERATOR_TILE = 1 << 27
# Below this many queries a CPU vectorises better across cones than across queries.
MIN_SWEPT_QUERIES = 8
MIN_SWEPT_PAIRS = 1 << 14  # fewer are not worth compiling an unrolled sweep for
MAX_PASSES, MAX_PASSED_CONES = 4, 4096  # up to here, a sweep for each position beats one that ranks
CPU_LANES = 16_384  # scores side by side that make a step worth sharing among threads

Search = Callable[..., jax.Array]
Argmax = Callable[[jax.Array], jax.Array]


class Ranked(NamedTuple):
    top: jax.Array  # a block's top score at each query
    block: jax.Array  # the block's number


def on_accelerator(cones: Cones, points: jax.Array, count: int, problems: int) -> jax.Array:
    """Return the indices [count, m]. `problems` is how many searches a vmap runs side by side."""
    return _search_tiles(cones, points, count, ACCELERATOR_TILE // problems, jnp.argmax)


def on_cpu(cones: Cones, points: jax.Array, count: int, problems: int) -> jax.Array:
    """Like `on_accelerator`."""
    queries, width = points.shape
    pairs = problems * queries * len(cones.height)
    if queries < MIN_SWEPT_QUERIES or pairs < MIN_SWEPT_PAIRS or width > MAX_UNROLLED_WIDTH:
        return _search_tiles(cones, points, count, CPU_TILE // problems, _cpu_argmax)
    if count == 1 or (count <= MAX_PASSES and len(cones.height) <= MAX_PASSED_CONES):
        return _sweep(cones, points, count, CPU_LANES // problems)
    padded = pad_rows(points, even_size(queries))
    return _sweep_ranking(cones, padded, count, CPU_TILE // problems)[:, :queries]


def even_size(size: int) -> int:
    """Round up to divide evenly among threads, because XLA does not vectorise an uneven split."""
    multiple = math.lcm(12, os.cpu_count() or 1)
    multiple = multiple if size >= 8 * multiple else 4
    return -(-size // multiple) * multiple


def _score_cones(point: Coordinates, cones: Cones) -> jax.Array:
    return score(point, coordinates(cones.apex), cones.height, cones.slope, cones.norm)


def _in_blocks(cones: Cones, block: int, least: int) -> Cones:
    """Pad with absent cones to at least `least` whole blocks, and lead with the axes [blocks, block]."""
    size = max(least, -(-len(cones.height) // block)) * block
    padded = jax.tree.map(lambda field: pad_rows(field, size), cones)
    padded = padded.with_height(pad_rows(cones.height, size, -jnp.inf))
    return jax.tree.map(lambda field: field.reshape(-1, block, *field.shape[1:]), padded)


def _sweep(cones: Cones, points: jax.Array, count: int, lanes: int) -> jax.Array:
    """Scan runs of cones with the queries along the vector lanes. Few queries take several runs a step."""
    queries, width = points.shape
    run = run_length(width)
    runs = -(-len(cones.height) // run)
    steps = -(-runs // max(1, lanes // queries))
    rows = 1 if steps == runs else even_size(-(-runs // steps))
    steps = -(-runs // rows)
    size = even_size(queries) if rows == 1 else -(-queries // 8) * 8
    table = as_table(cones)
    table = jnp.pad(table, [(0, steps * rows * run - len(table)), (0, 0)], constant_values=jnp.nan)
    point = [column[None] for column in pad_rows(points, size).T]

    def find_next(last: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        def score_runs(leader: jax.Array, runs: jax.Array) -> tuple[jax.Array, None]:
            return update_leaders(leader, point, runs, cones.norm, last if count > 1 else None), None

        leader = lax.scan(score_runs, no_leaders, table.reshape(steps, rows, -1))[0]
        top = leader.real.max(axis=0, keepdims=True)
        best = lax.complex(top, jnp.where(leader.real == top, leader.imag, 0).max(axis=0, keepdims=True))
        return best, best[0]

    no_leaders = varying_like(no_leader(jnp.zeros((rows, size), table.dtype)), (cones, points))
    return indices(lax.scan(find_next, infinite_leader(no_leaders[:1]), length=count)[1])[:, :queries]


def _sweep_ranking(cones: Cones, points: jax.Array, count: int, tile: int) -> jax.Array:
    """Scan blocks of cones for each query's best `count` blocks, which hold its best cones."""
    queries, width = points.shape
    run = run_length(width)
    # Ranking a block costs more than scoring it, so a block holds several runs.
    runs = max(2, math.isqrt(len(cones.height)) // 64) * 16 // run
    blocks = _in_blocks(cones, runs * run, count)
    point = coordinates(points)

    def raise_top(top: jax.Array, cones: Cones) -> tuple[jax.Array, None]:
        for position in range(run):
            apex = [cones.apex[position, axis] for axis in range(width)]
            own = score(point, apex, cones.height[position], cones.slope[position], cones.norm)
            top = lax.select(own > top, own, top)  # cheaper than max, which must propagate NaN
        return top, None

    def keep_ranking(ranking: Ranked, numbered: tuple[Cones, jax.Array]) -> tuple[Ranked, None]:
        block, number = numbered
        top, _ = lax.scan(raise_top, empty.top[0], _in_blocks(block, run, runs))
        return lax.scan(_sift, Ranked(top, jnp.zeros_like(empty.block[0]) + number), ranking)[1], None

    empty = Ranked(
        jnp.full((count, queries), -jnp.inf, points.dtype), jnp.full((count, queries), -1, jnp.int32)
    )
    empty = varying_like(empty, (cones, points))
    winner = lax.scan(keep_ranking, empty, (blocks, jnp.arange(len(blocks.height), dtype=jnp.int32)))[0].block
    most = tile // (count * runs * run * width)
    return _in_batches(functools.partial(_best_inside, blocks), most, points, winner.T).T


def _sift(falling: Ranked, held: Ranked) -> tuple[Ranked, Ranked]:
    """One position of an insertion sort: the better block stays, the other falls to the next position."""
    swap = (falling.top > held.top) | ((falling.top == held.top) & (falling.block < held.block))
    choose = functools.partial(jax.tree.map, functools.partial(lax.select, swap))
    return choose(held, falling), choose(falling, held)


def _search_tiles(cones: Cones, points: jax.Array, count: int, tile: int, argmax: Argmax) -> jax.Array:
    """Score a tile of queries against every cone in one reduction, with no loop over the cones."""

    def search(point: jax.Array) -> jax.Array:
        return _top_indices(_score_cones(coordinates(point[None]), cones), count, argmax)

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
    position = _top_indices(jnp.where(winner[:, None] < 0, -jnp.inf, scores).reshape(-1), count, _cpu_argmax)
    return found[position // block] * block + position % block


def _top_indices(scores: jax.Array, count: int, argmax: Argmax) -> jax.Array:
    if count == 1:
        return argmax(scores).astype(jnp.int32)[None]
    top, position = lax.top_k(pad_rows(scores, max(count, len(scores)), -jnp.inf), count)
    # Not position[0]: XLA would merge that slice into top_k, and then sort every score.
    best = jnp.where(jnp.arange(count) == 0, position, 0).max()
    return jnp.where(top > -jnp.inf, position, best)


def _cpu_argmax(scores: jax.Array) -> jax.Array:
    """Two plain reductions take a fraction of the time of XLA's argmax. A NaN matches nothing and gives 0."""
    positions = jnp.arange(len(scores), dtype=jnp.int32)
    return jnp.where(scores == scores.max(), positions, len(scores)).min() % len(scores)
