"""KWIK-RMAX's optimistic model: the learner's predictions where it knows, and v_max where it does not."""

import dataclasses
import math
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, as_float, namespace, trailing
from npalp_jax._util.pytrees import pytree
from npalp_jax.data.transitions import Transitions
from npalp_jax.kwik.regression import Learner, Prediction, is_known, product


class ModelLearner(Protocol):
    """What the agent asks of a learner, a pytree whose shapes never change. `kwik.Learner` is one.

    It has an output for each state coordinate, and a last one for the reward if that is learned.

    >>> learner = npalp.kwik.start(features=2, outputs=1, alpha1=0.5, alpha2=0.5)
    >>> learner, before = learner.update([1.0, 0.0], [0.5])
    >>> bool(before.known), learner.predict(np.eye(2)).prediction.shape
    (False, (2, 1))
    """

    def predict(self, inputs: ArrayLike) -> Prediction:
        """Predict the outputs [rows, k] of features [rows, n]."""

    def update(self, input: ArrayLike, output: ArrayLike) -> tuple[Self, Prediction]:
        """Return the learner after one pair, and its prediction before. An unknown starts a new plan."""


@pytree
class TrueModel:
    """A learner that is handed M [k, n], and so knows every input from the start.

    >>> seen = npalp.kwik.TrueModel(matrix=np.array([[1.0, 2.0]])).predict(np.eye(2))
    >>> seen.prediction.tolist(), seen.known.tolist()
    ([[1.0], [2.0]], [True, True])
    """

    matrix: Array

    def predict(self, inputs: ArrayLike) -> Prediction:
        good = jnp.isfinite(inputs).all(axis=-1)
        none = jnp.zeros(good.shape)
        prediction = jnp.where(good[..., None], product(inputs, as_float(self.matrix).T), 0)
        return Prediction(prediction=prediction, known=good, q_norm=none, v_norm=none, rejected=~good)

    def update(self, input: ArrayLike, output: ArrayLike) -> tuple["TrueModel", Prediction]:
        return self, self.predict(input)


@pytree
class MarginLearner:
    """Algorithm 1, storing pairs until they are known by a margin: `inner` has thresholds that much tighter.

    The agent only gets near the planner's states, never onto them. Without a margin it can circle an unknown
    one for ever, on pairs that are barely known and so teach it nothing.
    """

    settings: Array  # the margin
    inner: Learner

    def predict(self, inputs: ArrayLike) -> Prediction:
        predicted = self.inner.predict(inputs)
        known = is_known(self.inner, predicted.q_norm / self.settings, predicted.v_norm / self.settings)
        return dataclasses.replace(predicted, known=known & ~predicted.rejected)

    def update(self, input: ArrayLike, output: ArrayLike) -> tuple["MarginLearner", Prediction]:
        inner, predicted = self.inner.update(input, output)
        return dataclasses.replace(self, inner=inner), predicted


@pytree
class Task:
    """What the agent is told beforehand. `kwik.rmax` explains the fields, and checks them."""

    features: Any
    reward: Any
    terminal: Any
    states: Array  # [S, d]
    actions: Array  # [A, ...]
    action_range: Array | None  # [2, ...]
    discount: Array
    offsets: Array  # [K, d]: equally likely values of the noise
    reward_range: Array  # [2]
    reward_noise: Array
    optimistic: Array

    @property
    def v_max(self) -> Array:
        return self.reward_range[1] / (1 - self.discount)

    def pairs(self) -> tuple[Any, Any]:
        """Return every state with every action, as S A rows with the state changing slowest."""
        index = jnp.arange(len(self.states) * len(self.actions))
        return self.states[index // len(self.actions)], self.actions[index % len(self.actions)]

    def inputs(self, states: jax.Array, actions: jax.Array) -> jax.Array:
        """Return the features [rows, n]."""
        return as_float(jax.vmap(self.features)(states, actions))


@pytree
class Model:
    """The MDP that the planner solves. settings: what the agent was told. learner: what it has learned.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> data = agent.model.transitions(*agent.model.settings.pairs())
    >>> data.state.shape, bool(data.terminal.any())  # an unknown pair is terminal
    ((27, 2), True)
    """

    settings: Task
    learner: ModelLearner

    def transitions(self, states: jax.Array, actions: jax.Array) -> Transitions:
        """Push rows of pairs through the model, with K successors each.

        An unknown pair is terminal and pays v_max. A pair that the learner rejects pays NaN.
        """
        return self.optimistic_transitions(states, actions)[0]

    def optimistic_transitions(self, states: jax.Array, actions: jax.Array) -> tuple[Transitions, Array]:
        """Return `transitions`, and which pairs are worth v_max for being unknown."""
        task, (rows, size) = self.settings, states.shape
        predicted = self.learner.predict(task.inputs(states, actions))
        if task.reward is None:
            reward = jnp.clip(predicted.prediction[:, size], *task.reward_range)
        else:
            reward = as_float(jax.vmap(task.reward)(states, actions)).reshape(rows)
        next_state = predicted.prediction[:, None, :size] + task.offsets[None]
        terminal = jnp.zeros(next_state.shape[:2], bool)
        if task.terminal is not None:
            terminal = jax.vmap(jax.vmap(task.terminal))(next_state).astype(bool).reshape(terminal.shape)
        optimistic = task.optimistic & ~predicted.known
        data = Transitions(
            state=states,
            action=actions,
            reward=jnp.where(predicted.rejected, jnp.nan, jnp.where(optimistic, task.v_max, reward)),
            next_state=next_state,
            terminal=terminal | trailing(optimistic, 2),
            probability=jnp.full(terminal.shape, 1 / len(task.offsets), reward.dtype),
        )
        return data, optimistic


def split_epsilon(
    epsilon: Array, discount: Array, noise: Array, reward_span: Array, learn_reward: bool
) -> Array:
    """Return each output's accuracy, such that no policy's value in the model is off by over epsilon / 2.

    This is line 2 of Algorithm 2, with C = noise [d] times the root of 2 pi. docs/rmax.md derives it.
    """
    allowed = epsilon * (1 - discount) / (4 if learn_reward else 2)  # a step's error in reward and future
    states = allowed * (1 - discount) / reward_span * noise * math.sqrt(2 * math.pi / len(noise))
    return namespace(states).append(states, allowed) if learn_reward else states
