"""What is learned from a log before any setting is tried."""

import dataclasses
import functools

import jax
import numpy as np

from npalp_jax.arrays import pad_rows, padded_size
from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.tuning.coordinates import Coordinates
from npalp_jax.tuning.episodes import find_episodes, sample_runs
from npalp_jax.tuning.model import SmoothModel
from npalp_jax.tuning.regressions import Regressions
from npalp_jax.tuning.replay import ReplayModel, has_conflicts, is_table, pooled

SEARCH_ROWS = 20_000
FEW_ROWS = 200  # with fewer, a regression cannot tell noise from its own misfit

Model = SmoothModel | ReplayModel


class Study:
    """A checked log's episodes, a sample of them, and models of that sample, each made when first needed."""

    def __init__(self, log: Transitions, seed: int, *, may_pool: bool = False) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a whole number of at least 0, not {seed!r}")
        self.log, self._seed = log, seed
        self.episodes = find_episodes(log)
        self.sample = sample_runs(log, self.episodes, SEARCH_ROWS, self.random("sample"))
        self.drawn = _one_successor(self.sample, self.random("successors"))
        self.coordinates = Coordinates.of(self.drawn)
        self.is_table = is_table(self.drawn, self.coordinates)
        # The whole log with its repeats pooled, if it is a table whose outcomes are partly chance.
        self.pooled = pooled(log) if may_pool and self.is_table and self.noisy else None

    def random(self, purpose: str) -> np.random.Generator:
        """Return a stream of its own for each purpose, so that no step's draws depend on another's."""
        return np.random.default_rng([self._seed, *purpose.encode()])

    @functools.cached_property
    def padded_sample(self) -> Transitions:
        sample = self.sample if self.pooled is None else pooled(self.sample)
        return jax.tree.map(lambda column: pad_rows(column, padded_size(len(column))), sample)

    @functools.cached_property
    def regressions(self) -> Regressions:
        return Regressions.of(self.drawn, self.coordinates, self.random("regressions"))

    @functools.cached_property
    def model(self) -> Model:
        if self.is_table:
            return jax.device_put(ReplayModel.of(self.drawn, self.coordinates))
        return jax.device_put(SmoothModel.of(self.regressions))

    @functools.cached_property
    def related_columns(self) -> np.ndarray:
        if self.is_table:
            return np.ones(self.log.state[0].size, bool)
        return self.regressions.related_columns(self.random("shuffles"))

    @functools.cached_property
    def noisy(self) -> bool:
        """Whether averaging over neighbours may help. A log of whole expectations has no luck to remove."""
        if self.sample.probability.shape[1] > 1:
            return False
        if self.is_table:
            return has_conflicts(self.drawn)
        if len(self.sample.state) < FEW_ROWS:
            return False
        # If the actions seem to do nothing, no model can tell one policy from another.
        fits = self.regressions
        return (
            fits.noisy(slice(None))
            and fits.noisy(self.related_columns)
            and fits.actions_matter(self.random("actions"))
        )


def _one_successor(log: Transitions, random: np.random.Generator) -> Transitions:
    """Draw each row's successor by its probabilities."""
    rows, total = np.arange(len(log.state)), np.cumsum(log.probability.astype(float), axis=1)
    drawn = (total > random.random((len(rows), 1)) * total[:, -1:]).argmax(axis=1)
    next_state, terminal = log.next_state[rows, drawn, None], log.terminal[rows, drawn, None]
    return dataclasses.replace(log, next_state=next_state, terminal=terminal, probability=None)
