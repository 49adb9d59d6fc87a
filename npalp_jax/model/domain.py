"""A learned model as a domain, in the log's own units."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, ArrayInput, as_float, is_traced
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.repeats import distinct_rows
from npalp_jax.data.transitions import Notes, Transitions, checked
from npalp_jax.domains.domain import TimeLimited, components
from npalp_jax.errors import InputError
from npalp_jax.lp.problem import checked_discount
from npalp_jax.metric import Metric
from npalp_jax.model.dataset import Dataset, one_blas_thread
from npalp_jax.model.dynamics import Dynamics

HORIZONS = 5  # a rollout lasts this many times 1 / (1 - discount),
ROLLOUT_STEPS = (500, 2000)  # but within this range: a slow drift may take far longer than the discount sees
TIME_LIMITED = 10  # the log has a time limit if over one episode in this many was cut off
NOISE_SEEDS = 2**30  # leaves room in an int32 to add the time


@pytree
class WorstCase:
    """What a rollout is charged for leaving the data."""

    reward: Array  # the least of a step that goes on
    terminal_reward: Array

    def charge(self, horizon: Array) -> jax.Array:
        """Return the lesser of the worst ending, and the worst reward for `horizon` more steps."""
        return jnp.minimum(self.terminal_reward, self.reward * horizon)


@pytree
class ModelState:
    centered: jax.Array  # the observation, less the encoding's centre
    time: jax.Array
    noise_seed: jax.Array


@pytree
class LearnedModel(TimeLimited):
    """A simulator of a log, made by `learn`. Observations, actions and rewards are in the log's units.

    Episodes begin at logged starts, and last as long as the log's own. A step that leaves the data ends the
    episode, and is charged the worst logged reward for every step that was left, or the worst ending.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> model, key = npalp.model.learn(data, 0.5), jax.random.key(0)
    >>> state = model.start(key)
    >>> float(model.observe(state)), model.steps
    (0.0, 2)
    """

    dynamics: Dynamics
    worst_case: WorstCase
    starts: jax.Array  # [s, ...], less the encoding's centre
    actions: jax.Array  # [A, ...]: the distinct ones, or the least and the greatest if they are continuous
    lipschitz: float = static()  # type: ignore[misc]
    discount: float = static()  # type: ignore[misc]
    notes: Notes = static()  # type: ignore[misc]
    steps: int = static()

    @classmethod
    def of(cls, dataset: Dataset, discount: float, dynamics: Dynamics | None = None) -> "LearnedModel":
        """Give `dynamics`, by default those of the whole sample, the log's starts and time limit."""
        dynamics = dynamics or dataset.dynamics
        log, episodes, action = dataset.log, dataset.episodes, dataset.sample.action
        reward, ends = log.reward[episodes.rows].astype(float), log.terminal[episodes.rows].all(axis=1)
        # An episode may end outside the data, with nothing more to earn, even if none ended inside it.
        worst, worst_terminal = (as_float(reward[rows].min(initial=0)) for rows in (~ends, ends))
        lengths, steps = episodes.lengths, rollout_steps(discount)
        cut = lengths[~ends[episodes.first + lengths - 1]]
        if TIME_LIMITED * len(cut) > len(lengths):
            steps = min(steps, int(np.median(cut)))
        starts = log.state[episodes.rows[dataset.episode_time(steps) == 0]]
        if dataset.encoding.levels is None:
            actions = as_float(np.stack([action.min(axis=0), action.max(axis=0)]))
        else:
            actions = action[distinct_rows(action).first]
        return cls(
            dynamics=dynamics,
            worst_case=WorstCase(reward=worst, terminal_reward=worst_terminal),
            starts=jax.device_put(dynamics.encoding.state.centered(starts)),
            actions=jax.device_put(actions),
            lipschitz=dataset.value_range(discount),
            discount=discount,
            notes=log.notes,
            steps=steps,
        )

    def start(self, key: jax.Array) -> Any:
        start_key, noise_key = jax.random.split(key)
        return ModelState(
            centered=jax.random.choice(start_key, self.starts),
            time=jnp.int32(0),
            noise_seed=jax.random.randint(noise_key, (), 0, NOISE_SEEDS, jnp.int32),
        )

    def step(self, key: jax.Array, state: Any, action: ArrayInput) -> Any:
        if not isinstance(state, ModelState):
            raise InputError("a learned model steps from the states that `start` and `step` return")
        action = jnp.stack(components(action, math.prod(self.actions.shape[1:]), "action"))
        with jax.default_matmul_precision("highest"):
            batch = self.dynamics.step(state.centered[None], action[None], state.time, state.noise_seed[None])
        step = jax.tree.map(lambda field: field[0], batch)
        leaves, ends = jax.random.uniform(key, (2,)) < jnp.stack([step.unknown, step.termination])
        charge = self.worst_case.charge(as_float(jnp.maximum(self.steps - state.time, 1)))
        centered = jnp.where(leaves, state.centered, step.state)
        after = dataclasses.replace(state, centered=centered, time=state.time + 1)
        return after, jnp.where(leaves, charge, step.reward), leaves | ends

    def observe(self, state: ModelState) -> jax.Array:
        return jnp.asarray(self.dynamics.encoding.state.uncentered(state.centered[None])[0])

    def random_action(self, key: jax.Array) -> jax.Array:
        if self.dynamics.encoding.levels is not None:
            return jax.random.choice(key, self.actions)
        low, high = self.actions
        return jax.random.uniform(key, low.shape, minval=low, maxval=high)

    def metric(self, data: Transitions) -> Metric:
        return Metric.standardized(data.state, valid=data.valid, angles=self.notes.angles)


def learn(data: Transitions, discount: float = 0.99, *, seed: int = 0) -> LearnedModel:
    """Learn a log's dynamics, reward and termination, as a domain for `collect`, `evaluate` and `sweep`.

    discount: of the model's discounted returns. It also bounds an episode, if the log has no time limit.
    seed: of the random features, and of the sample of a large log. The same seed gives the same model.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> model = npalp.model.learn(data, discount=0.5)
    >>> npalp.domains.collect(model, jax.random.key(0), episodes=3).data.state.shape
    (6,)
    """
    if is_traced(data, discount):
        raise InputError("learn runs on the host: call it outside jit and vmap, and pass its model in")
    log = checked(data)
    checked_discount(discount)
    with one_blas_thread():
        return LearnedModel.of(Dataset(log, seed), float(discount))


def rollout_steps(discount: float) -> int:
    """Return how long to run a policy when nothing else limits it."""
    return int(np.clip(HORIZONS / (1 - discount), *ROLLOUT_STEPS))
