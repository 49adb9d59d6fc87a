"""Recover a log's episodes, and take parts of a log that keep their chains."""

import dataclasses

import numpy as np

from npalp_jax.data.transitions import Transitions

LONGEST_RUN = 1000  # a longer episode is sampled in runs of this many rows
RUNS_PER_FOLD = 6  # at least, so that each fold of one long run sees several of its periods
REWARDING_PART = 8  # one part in this many of a sample goes to the runs with the highest rewards


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episodes:
    """The valid rows of a checked log, episode by episode and in order of time."""

    rows: np.ndarray  # [n]: indices in the log
    time: np.ndarray  # [n]: steps since the episode began

    @property
    def first(self) -> np.ndarray:
        return np.flatnonzero(self.time == 0)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.first, append=len(self.rows))


def find_episodes(log: Transitions) -> Episodes:
    """Follow the episode ids, or else the states. Shuffled rows are chained again by their states."""
    rows = np.flatnonzero(log.valid)
    if log.episode is not None:
        rows = rows[np.argsort(log.episode[rows], kind="stable")]
    state = log.state[rows].reshape(len(rows), -1)
    reached = log.next_state[rows, 0].reshape(state.shape)
    goes_on = ~log.terminal[rows].all(axis=1)
    joined = goes_on[:-1] & (reached[:-1] == state[1:]).all(axis=1)
    if 2 * joined.sum() < goes_on[:-1].sum():
        follower = _followers(state, reached, goes_on)
        if 2 * (follower >= 0).sum() > goes_on.sum():
            order = _walk(follower)
            return _numbered(rows[order], follower[order[:-1]] == order[1:])
    if log.episode is not None:
        joined = goes_on[:-1] & (np.diff(log.episode[rows]) == 0)
    return _numbered(rows, joined)


def _numbered(rows: np.ndarray, joined: np.ndarray) -> Episodes:
    index = np.arange(len(rows))
    return Episodes(rows=rows, time=index - np.maximum.accumulate(np.where(np.r_[False, joined], 0, index)))


def _followers(state: np.ndarray, reached: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
    """Give each row a row of its own that starts where it ends, or -1."""
    waiting: dict[bytes, list[int]] = {}
    for row, numbers in enumerate(state.astype(float)):
        waiting.setdefault(numbers.tobytes(), []).append(row)
    follower = np.full(len(state), -1)
    for row, numbers in zip(np.flatnonzero(goes_on).tolist(), reached[goes_on].astype(float), strict=True):
        if found := waiting.get(numbers.tobytes()):
            follower[row] = found.pop()
    return follower


def _walk(follower: np.ndarray) -> np.ndarray:
    """List the rows chain by chain: from each row that follows none, and then round each cycle."""
    heads = np.setdiff1d(np.arange(len(follower)), follower)
    after, order = follower.tolist(), dict[int, None]()
    for row in [*heads.tolist(), *range(len(follower))]:
        while row >= 0 and row not in order:
            order[row] = None
            row = after[row]
    return np.array(list(order))


def sample_runs(log: Transitions, episodes: Episodes, most: int, random: np.random.Generator) -> np.ndarray:
    """Return the indices of at most `most` rows, in whole episodes or long runs of them."""
    rows = episodes.rows
    if len(rows) > most:
        begins = episodes.time % LONGEST_RUN == 0
        first, run = np.flatnonzero(begins), np.cumsum(begins) - 1
        lengths, order = np.bincount(run), random.permutation(len(first))
        # A sparse reward may be in few runs, so the most rewarding ones get a part of the sample.
        ranked = order[
            np.argsort(-np.maximum.reduceat(log.reward[rows].astype(float), first)[order], kind="stable")
        ]
        favored = ranked[np.cumsum(lengths[ranked]) <= most // REWARDING_PART]
        order = np.r_[favored, order[~np.isin(order, favored)]]
        rows = rows[np.isin(run, order[np.cumsum(lengths[order]) <= most])]
    return rows


def split_runs(
    log: Transitions, episodes: Episodes, folds: int, random: np.random.Generator
) -> list[np.ndarray]:
    """Return the rows of each fold, in whole episodes or blocks of time.

    Runs are dealt out from the highest return down, so that each fold gets its share of a sparse reward.
    """
    longest = np.clip(len(episodes.rows) // (folds * RUNS_PER_FOLD), 1, LONGEST_RUN)
    run = np.cumsum(episodes.time % longest == 0) - 1
    returns = np.bincount(run, log.reward[episodes.rows].astype(float))
    order = random.permutation(len(returns))
    rank = np.argsort(order[np.argsort(-returns[order], kind="stable")])
    return [episodes.rows[rank[run] % folds == fold] for fold in range(folds)]
