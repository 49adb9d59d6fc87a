"""Decide whether a log is a regulated plant's, and identify that plant."""

import dataclasses
import functools

import numpy as np

from npalp_jax.data.transitions import Transitions
from npalp_jax.model.dataset import FEW_EPISODES
from npalp_jax.model.encoding import MAX_LEVELS
from npalp_jax.model.plant import structure
from npalp_jax.model.plant.arx import LENGTHS, Arx, best_length
from npalp_jax.model.plant.record import Record
from npalp_jax.model.plant.reward import RewardFit
from npalp_jax.model.plant.simulation import Simulator

LEAST_ROWS, LEAST_AGE, MOST_COLUMNS = 300, 4, 32
RARE_ENDINGS = 1 / 200  # a step; more often, the task is to reach or escape them,
RARE_TRIPS = 1 / 20  # unless there is a setpoint, and they come where the reward is poor
FEWEST_STEPS = 8  # of a setpoint, to stand in for dither
TESTED_LENGTHS = (1, 4, 24)
HISTORY_GAIN = 1.1  # the factor by which a window must cut a column's error for a linear law to use one
CLEAR_HISTORY_GAIN = 2.5  # the same for cones, which pay for every column; sensor noise alone gives up to 2
FEW_COLUMNS = 6  # with more, a window also predicts what the test's smooth function is too coarse for
LINEAR = 1.1  # a plant is linear if no smooth function cuts a column's error by this factor
LONG_RUNS = 40  # steps; shorter episodes do not show that a plant stays linear as it is held
MILDLY_NONLINEAR = 0.3  # the share of a column's variance that only a nonlinear function explains
CLOSED_LOOP = 0.7  # at most this share of an input's deviation is free, in a log under a controller
POOR_REWARD = 0.1  # the unexplained share above which the reward is no sum of curves


def obstacle(log: Transitions) -> str | None:
    """Say why a checked log cannot be taken for a plant's, whatever it holds."""
    if log.notes.action_labels or log.action.dtype == bool:
        return "its actions are labels"
    if log.notes.angles or log.probability.shape[1] > 1:
        return "it has angles that wrap, or weighted successors"
    if log.state[0].size + log.action[0].size > MOST_COLUMNS:
        return f"its state and action have more than {MOST_COLUMNS} columns"
    if log.valid.sum() < LEAST_ROWS:
        return f"it has fewer than {LEAST_ROWS} rows"
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plant:
    """What a record says of its plant. Each part is worked out when first needed, on the rows not held out.

    The columns given as setpoints and disturbances are believed; None leaves them to be found.
    """

    record: Record
    given_setpoints: tuple[int, ...] | None = None
    given_disturbances: tuple[int, ...] | None = None

    @property
    def has_runs(self) -> bool:
        return (
            self.record.longest_window >= LEAST_AGE
            and len(self.record.rows(LEAST_AGE, False)) >= LEAST_ROWS / 3
        )

    @functools.cached_property
    def markov(self) -> structure.MarkovTest:
        return structure.MarkovTest.of(self.record, TESTED_LENGTHS)

    @functools.cached_property
    def free_action(self) -> np.ndarray:
        return structure.free_action(self.record)

    @property
    def is_identifiable(self) -> bool:
        """Whether every input has dither or a moving setpoint. If not, a regression finds the controller."""
        changes = (self.record.next_state != self.record.state)[:, list(self.setpoints)].sum(axis=0)
        return bool((self.free_action < structure.DITHER).sum() <= (changes >= FEWEST_STEPS).sum())

    @functools.cached_property
    def _influence(self) -> np.ndarray:
        found = structure.influence(self.record)
        found[[*(self.given_setpoints or ()), *(self.given_disturbances or ())]] = -np.inf
        return found

    @functools.cached_property
    def reward(self) -> RewardFit:
        record, moved = self.record, self._influence
        # A setpoint is moved by no action, and rests more often than what follows it.
        rests = (record.next_state == record.state).mean(axis=0) - 1e-6 * np.clip(moved, -1e3, 1e3)
        free = [k for k in np.flatnonzero(moved <= 1).tolist() if k not in (self.given_disturbances or ())]
        pairs = [
            (column, setpoint)
            for setpoint in (free if self.given_setpoints is None else self.given_setpoints)
            for column in np.flatnonzero(np.isfinite(moved)).tolist()
            if rests[column] < rests[setpoint] or moved[column] > 1
        ]
        fit = RewardFit.of(record, rows := record.rows(0, held_out=False), pairs)
        # A column that keeps moving is believed to be a setpoint only if such errors are the whole reward.
        resting = [pair for pair in pairs if self.given_setpoints or rests[pair[1]] > 0.5]
        follows_setpoints = fit.only_tracks and all(target.setpoint is not None for target in fit.targets)
        return fit if follows_setpoints or resting == pairs else RewardFit.of(record, rows, resting)

    @functools.cached_property
    def setpoints(self) -> tuple[int, ...]:
        found = {target.setpoint for target in self.reward.targets if target.setpoint is not None}
        return tuple(sorted({*found, *(self.given_setpoints or ())}))

    @functools.cached_property
    def steered(self) -> np.ndarray:
        is_steered = self._influence > (1 if self.given_disturbances is None else -np.inf)
        is_steered[[t.column for t in self.reward.targets if np.isfinite(self._influence[t.column])]] = True
        is_steered[list(self.setpoints)] = False
        return np.flatnonzero(is_steered)

    @property
    def observed(self) -> np.ndarray:
        """The columns that bear on the plant. A setpoint bears only on its controller."""
        return np.setdiff1d(np.arange(self.record.widths[0]), self.setpoints)

    @property
    def disturbances(self) -> tuple[int, ...]:
        return tuple(np.setdiff1d(self.observed, self.steered).tolist())

    @property
    def is_regulated(self) -> bool:
        """Whether the task is to hold a plant near a target by continuous inputs, as a linear law can."""
        record = self.record
        if not self.has_runs or record.terminal.mean() > RARE_TRIPS:
            return False
        if min(len(np.unique(values)) for values in (record.action.sum(axis=1), record.reward)) <= MAX_LEVELS:
            return False
        if self.reward.unexplained > POOR_REWARD or not self.reward.targets or not len(self.steered):
            return False
        if record.terminal.mean() > RARE_ENDINGS:
            return bool(
                self.setpoints and record.reward[record.terminal].mean() < np.quantile(record.reward, 0.75)
            )
        markov = self.markov
        is_linear = (markov.linear + structure.MISFIT < LINEAR * (markov.smooth + structure.MISFIT)).all()
        is_linear &= record.longest_window >= LONG_RUNS
        is_one_loop = (record.age == 0).sum() < FEW_EPISODES and self.free_action.max() < CLOSED_LOOP
        is_one_loop &= (markov.linear - markov.smooth).max() < MILDLY_NONLINEAR
        has_hidden_state = record.widths[0] <= FEW_COLUMNS and markov.best_gain > CLEAR_HISTORY_GAIN
        return bool(self.setpoints or is_linear or is_one_loop or has_hidden_state)

    @functools.cached_property
    def steps(self) -> int:
        """The past steps that the model needs: 0 if the observation is a state."""
        if self.markov.best_gain < HISTORY_GAIN:
            return 0
        return best_length(
            self.record, structure.affordable_steps(self.record, LENGTHS[-1]), self.observed, self.steered
        )

    @functools.cached_property
    def model(self) -> Arx:
        return self._fitted(held_out=False)

    @functools.cached_property
    def held_out_model(self) -> Arx:
        return self._fitted(held_out=True)

    def _fitted(self, held_out: bool) -> Arx:
        rows = self.record.rows(self.steps, held_out)
        linear = Arx.of(self.record, rows, self.steps, self.observed, self.steered)
        return linear.blended(self.record, self.steered)

    def simulator(self, model: Arx, draws: int, random: np.random.Generator) -> Simulator:
        weights = model.ridge.draws(draws, random) if draws > 1 else model.ridge.weights[None]
        return Simulator.of(self.record, model, weights, self.reward.model, self.steered)
