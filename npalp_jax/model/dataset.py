"""A log made ready for learning, and what is learned from it."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from npalp_jax.data.episodes import find_episodes, sample_runs, split_runs
from npalp_jax.data.repeats import conflicting_rows
from npalp_jax.data.transitions import Transitions
from npalp_jax.errors import InputError
from npalp_jax.model.dynamics import Dynamics
from npalp_jax.model.encoding import Encoding
from npalp_jax.model.fourier_dynamics import FourierDynamics
from npalp_jax.model.regressions import Regressions
from npalp_jax.model.tabular_dynamics import TabularDynamics, is_table

SAMPLE_ROWS = 20_000  # bounds the cost of the regressions, and of each solve that a search tries
FEW_EPISODES = 16  # with fewer, the log's starts alone say too little
FEW_ROWS = 200  # with fewer, a regression cannot tell noise from its own misfit
FOLDS = 4  # one is held out for the verdict; the judge ranks as well on the other three as on all
HELD_OUT_FOLD = 2  # not the first, so that the judge sees a reward that only one or two runs earned
LEAST_HELD_OUT = 2000  # rows; a model of fewer is too poor to check the judge's
BOOTSTRAPS = 4  # of a table; each costs a set of rollouts


def one_blas_thread() -> contextlib.AbstractContextManager:
    """The regressions are small: more threads gain nothing, spin against XLA's, and change the rounding."""
    return threadpool_limits(1, "blas")


class Dataset:
    """A checked log's episodes, a sample of them, and models of that sample, each made when first needed."""

    def __init__(self, log: Transitions, seed: int) -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise InputError(f"seed must be a whole number of at least 0, not {seed!r}")
        self.log, self._seed = log, seed
        self.episodes = find_episodes(log)
        self._sampled = sample_runs(log, self.episodes, SAMPLE_ROWS, self.random("sample"))
        self.sample = jax.tree.map(lambda column: column[self._sampled], log)
        self.single = _one_successor(self.sample, self.random("successors"))  # the same rows
        self.encoding = Encoding.of(self.single)
        self.is_table = is_table(self.single, self.encoding)

    def random(self, purpose: str) -> np.random.Generator:
        """Return a stream of its own for each purpose, so that no step's draws depend on another's."""
        return np.random.default_rng([self._seed, *purpose.encode()])

    @property
    def has_few_episodes(self) -> bool:
        return len(self.episodes.first) < FEW_EPISODES

    def value_range(self, discount: float) -> float:
        """Return how far apart two values can be, going by the sample's rewards. It is never 0."""
        reward = np.r_[self.sample.reward.astype(float), [0] * int(self.sample.terminal.any())]
        return float(np.ptp(reward) or abs(reward[0]) or 1.0) / (1 - discount)

    def episode_time(self, steps: int) -> np.ndarray:
        """Return `episodes.time`. A few episodes, as in a plant's log, count as many of `steps` steps."""
        return self.episodes.time % steps if self.has_few_episodes else self.episodes.time

    @functools.cached_property
    def regressions(self) -> Regressions:
        return Regressions.of(self.single, self.encoding, self.random("regressions"))

    @functools.cached_property
    def dynamics(self) -> Dynamics:
        if self.is_table:
            return jax.device_put(TabularDynamics.of(self.single, self.encoding))
        return jax.device_put(FourierDynamics.of(self.regressions))

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """The rows that the judge's model never sees. A small log has none to spare, nor has a table."""
        rows = self.episodes.rows
        if self.is_table or len(rows) < FOLDS * LEAST_HELD_OUT:
            return rows[:0]
        if len(beyond_sample := np.setdiff1d(rows, self._sampled)) >= LEAST_HELD_OUT:
            return beyond_sample
        return split_runs(self.log, self.episodes, FOLDS, self.random("folds"))[HELD_OUT_FOLD]

    @functools.cached_property
    def judge_dynamics(self) -> Dynamics:
        """The model that candidates are ranked in."""
        rows = np.setdiff1d(self._sampled, self.held_out)
        return self.dynamics if len(rows) == len(self._sampled) else self._dynamics_of(rows, "judge")

    @functools.cached_property
    def verdict_dynamics(self) -> list[Dynamics]:
        """Models that no candidate was ranked in.

        That is one of the held-out rows; or else one of each half of the log; or bootstraps of a table.
        """
        if self.is_table:
            table, random = TabularDynamics.of(self.single, self.encoding), self.random("bootstraps")
            return [jax.device_put(table.resampled(random)) for _ in range(BOOTSTRAPS)]
        parts = [self.held_out]
        if not len(self.held_out):
            parts = split_runs(self.log, self.episodes, 2, self.random("folds"))
        return [self._dynamics_of(rows, f"verdict {number}") for number, rows in enumerate(parts)]

    def _dynamics_of(self, rows: np.ndarray, purpose: str) -> Dynamics:
        """Learn from these rows alone, with random features of their own."""
        part = dataclasses.replace(self.log, valid=np.isin(np.arange(len(self.log.valid)), rows))
        return Dataset(part, int(self.random(purpose).integers(2**32))).dynamics

    @functools.cached_property
    def related_columns(self) -> np.ndarray:
        """Marks the state columns [d] that have a bearing on the task."""
        if self.is_table:
            return np.ones(self.log.state[0].size, bool)
        return self.regressions.related_columns(self.random("shuffles"))

    @functools.cached_property
    def noisy(self) -> bool:
        """Whether the outcomes are samples of something random. Weighted successors are an expectation."""
        if self.sample.probability.shape[1] > 1:
            return False
        if self.is_table:
            return len(conflicting_rows(self.single)) > 0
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
