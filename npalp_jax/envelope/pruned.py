"""Exact pruning: score only the tiles of cones that could win for some point of a packet.

A tile's bound at a packet is its greatest height, less its least slope times the gap between their boxes.
The first round takes the tiles whose bound reaches a guess of the packet's values. The second takes the rest
whose bound reaches the packet's lowest leader. No other tile can hold a winner, or tie with one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.padding import pad_rows
from npalp_jax._util.xla import take, varying_like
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
from npalp_jax.envelope.dense import even_size
from npalp_jax.envelope.layout import box_of
from npalp_jax.metric import coordinates

WORD = 32  # tiles whose marks share an integer
JOB = 4  # tiles scored for a packet in one job. Equal jobs keep all lanes busy, however uneven the packets


class _Pass(NamedTuple):
    leader: jax.Array  # [P, T]
    share: jax.Array  # the largest share of all pairs that a pass has scored


class _Round(NamedTuple):
    leader: jax.Array  # [P, T]
    low: jax.Array  # [P]: the next round scores the tiles whose bound is in [low, high)
    high: jax.Array
    share: jax.Array


def search(
    cones: Cones, tiles: jax.Array, packets: jax.Array, count: int, lanes: int, most_share: float
) -> tuple[jax.Array, jax.Array]:
    """Return the indices [count, P, T] at packets [P, T, e], and the largest share of all pairs in a pass.

    A pass finds one position of `count`. If more than `most_share` is left to do it gives up: the share is
    then inf, and the indices mean nothing. `lanes` is the most points to score side by side.
    """
    point, box, table = list(coordinates(packets)), box_of(packets), take(as_table(cones), tiles)
    summary = _summarize(table)
    runs = table.reshape(len(tiles), -1, run_length(len(point)) * table.shape[2])
    no_leaders = varying_like(no_leader(point[0]), (cones, tiles))
    batch = even_size(max(1, min(lanes // packets.shape[1], len(packets))))
    guess = _guess(summary, box, cones.norm)

    def find_next(before: _Pass, _: None) -> tuple[_Pass, jax.Array]:
        last, worst_share = before

        def visit(number: jax.Array, now: _Round) -> _Round:
            leader, low, high, share = now
            words, ends = _mark(summary, box, low, high, cones.norm)
            jobs = -(-ends[-1] // JOB)
            due = jobs.astype(share.dtype).mean() * JOB / len(tiles)
            # The second round is seldom shorter than the first.
            share += jnp.where(due > jnp.where(number == 0, most_share / 2, most_share), jnp.inf, due)
            jobs = jnp.where(share + worst_share < jnp.inf, jobs, 0)
            score_job = functools.partial(_score_tiles, point, runs, last if count > 1 else None, cones.norm)
            leader = _run_jobs(score_job, leader, words, ends, jobs, batch)
            return _Round(leader, low=leader.real.min(axis=1), high=low, share=share)

        start = _Round(no_leaders, guess, jnp.full_like(guess, jnp.nan), jnp.zeros_like(worst_share))
        end = lax.fori_loop(0, 2, visit, varying_like(start, no_leaders))
        return _Pass(end.leader, jnp.maximum(end.share, worst_share)), end.leader

    start = varying_like(_Pass(infinite_leader(no_leaders), jnp.float32(0)), no_leaders)
    end, leaders = lax.scan(find_next, start, length=count)
    return indices(leaders), end.share


def _summarize(table: jax.Array) -> jax.Array:
    """Return each tile's box, greatest height and least slope, [words, 2 e + 2, WORD]."""
    width = table.shape[2] - 3
    high, low = jnp.split(box_of(table[..., : width + 2]), 2)
    # The slope is lessened by the most that rounding could lengthen a gap beyond a distance.
    slope = -low[width + 1] * (1 - (width + 4) * jnp.finfo(table.dtype).eps)
    size = -(-len(table) // WORD) * WORD
    columns = [pad_rows(column, size) for column in (*high[:width], *low[:width], slope)]
    columns.insert(-1, pad_rows(high[width], size, -jnp.inf))
    return jnp.stack([column.reshape(-1, WORD) for column in columns], axis=1)


def _intervals(box: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    """Return the low and high end of each coordinate."""
    width = len(box) // 2
    return [(-box[width + axis], box[axis]) for axis in range(width)]


def _guess(summary: jax.Array, packets: jax.Array, norm: float) -> jax.Array:
    """Estimate the value at each packet's centre, as if each tile were one cone at its own."""

    def centre(box: jax.Array) -> list[jax.Array]:
        return [(low + high) / 2 for low, high in _intervals(box)]

    def raise_top(top: jax.Array, tiles: jax.Array) -> tuple[jax.Array, None]:
        tiles = tiles[..., None]
        return jnp.maximum(top, score(centre(packets[:, None]), centre(tiles[:-2]), *tiles[-2:], norm)), None

    lowest = varying_like(jnp.full((WORD, packets.shape[1]), -jnp.inf, packets.dtype), (summary, packets))
    return lax.scan(raise_top, lowest, summary)[0].max(axis=0)


def _mark(
    summary: jax.Array, packets: jax.Array, low: jax.Array, high: jax.Array, norm: float
) -> tuple[jax.Array, jax.Array]:
    """Mark the tiles whose bound at a packet is in [low, high), or NaN.

    Returns the marks as bits, and their running count, each [words, packets].
    """
    bit = jnp.uint32(1) << jnp.arange(WORD, dtype=jnp.uint32)[:, None]

    def mark_word(total: jax.Array, tiles: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        tiles = tiles[..., None]
        pairs = zip(_intervals(tiles[:-2]), _intervals(packets[:, None]), strict=True)
        gap = [jnp.maximum(jnp.maximum(a[0] - b[1], b[0] - a[1]), 0) for a, b in pairs]
        bound = score(gap, [0.0] * len(gap), *tiles[-2:], norm)
        word = jnp.where((bound < low[None]) | (bound >= high[None]), 0, bit).sum(axis=0, dtype=jnp.uint32)
        total += lax.population_count(word).astype(jnp.int32)
        return total, (word, total)

    return lax.scan(mark_word, jnp.zeros_like(low, jnp.int32), summary)[1]


def _run_jobs(
    score_job: Callable[..., jax.Array],
    leader: jax.Array,
    words: jax.Array,
    ends: jax.Array,
    jobs: jax.Array,
    batch: int,
) -> jax.Array:
    """Do each packet's jobs, `batch` at a time, and return the new leaders."""
    last_job = jnp.cumsum(jobs)

    def do_batch(number: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        top, rank = best
        # Lanes and slots beyond the last repeat it, which changes nothing.
        job = jnp.minimum(number * batch + jnp.arange(batch, dtype=jnp.int32), last_job[-1] - 1)
        packet = _first_above(last_job[:, None], job, jnp.zeros_like(job))
        slot = (job - take(last_job - jobs, packet))[None] * JOB + jnp.arange(JOB, dtype=jnp.int32)[:, None]
        packets = jnp.broadcast_to(packet, slot.shape)
        slot = jnp.minimum(slot, take(ends[-1], packets) - 1)
        word = _first_above(ends, slot, packets)
        tile = word * WORD + _marked_bit(take(words, (word, packets)), take(ends, (word, packets)) - slot)
        # Each job starts from its packet's leader, so the best of a packet's jobs replaces that leader.
        found = score_job(packet, tile, lax.complex(take(top, packet), take(rank, packet)))
        top = top.at[packet].max(found.real, indices_are_sorted=True)
        offered = jnp.where(found.real == take(top, packet), found.imag, 0)
        rank = rank.at[packet].set(offered, indices_are_sorted=True)
        return top, rank.at[packet].max(offered, indices_are_sorted=True)

    return lax.complex(*lax.fori_loop(0, -(-last_job[-1] // batch), do_batch, (leader.real, leader.imag)))


def _first_above(ends: jax.Array, value: jax.Array, column: jax.Array) -> jax.Array:
    """Bisect: return the first row at which each value's own column of `ends` exceeds it."""
    steps = (len(ends) - 1).bit_length()

    def halve(step: jax.Array, row: jax.Array) -> jax.Array:
        ahead = row + (1 << (steps - 1 - step))
        return jnp.where(take(ends, (jnp.minimum(ahead, len(ends)) - 1, column)) <= value, ahead, row)

    return lax.fori_loop(jnp.int32(0), jnp.int32(steps), halve, jnp.zeros_like(value))


def _marked_bit(word: jax.Array, from_top: jax.Array) -> jax.Array:
    """Return the position of the set bit that is number `from_top`, counting from 1 at the highest."""
    position = jnp.zeros_like(word)
    for step in (16, 8, 4, 2, 1):
        above = lax.population_count(word >> (position + step)).astype(jnp.int32)
        position = jnp.where(above >= from_top, position + step, position)
    return position.astype(jnp.int32)


def _score_tiles(
    point: list[jax.Array],
    runs: jax.Array,
    below: jax.Array | None,
    norm: float,
    packet: jax.Array,
    tile: jax.Array,
    leader: jax.Array,
) -> jax.Array:
    """Return the leaders [batch, T] of the packets [batch] after scoring their tiles [JOB, batch]."""
    point, below = jax.tree.map(lambda field: take(field, packet), (point, below))
    parts, tile = runs.shape[1], jnp.minimum(tile, len(runs) - 1)  # a word's spare bits can be marked too

    def score_run(step: jax.Array, leader: jax.Array) -> jax.Array:
        run = take(lax.collapse(runs, 0, 2), tile[step // parts] * parts + step % parts)
        return update_leaders(leader, point, run, norm, below)

    return lax.fori_loop(jnp.int32(0), jnp.int32(JOB * parts), score_run, leader)
