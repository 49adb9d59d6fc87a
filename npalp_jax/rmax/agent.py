"""KWIK-RMAX (Strehl and Littman's Algorithm 2), one step at a time."""

import dataclasses
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced
from npalp_jax._util.checks import require_finite
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.errors import ConvergenceError, InputError
from npalp_jax.kwik.regression import Prediction
from npalp_jax.policy.lookahead import action_if_usable, backed_up
from npalp_jax.rmax import checkpoint
from npalp_jax.rmax.model import Model, ModelLearner, Task
from npalp_jax.rmax.planner import Planner

RANDOM_ACTIONS = 16  # tried beside the listed ones, in a continuous range
SEARCH_RADII = (0.3, 0.1)  # of the range: further rounds, each around the best action so far
REWARD_DEVIATIONS = 7  # of its noise, by which an observed reward may leave its range


class Decision(NamedTuple):
    action: jax.Array
    usable: jax.Array  # every value was finite
    tried: jax.Array  # the last actions compared


@pytree
class Agent:
    """The agent's whole state. It never changes in place. `kwik.rmax` makes one.

    `act` gives an action, and `observe` the agent after a transition. steps: how many it has observed.
    unknowns: how many of those were unknown.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> state = np.array([0.5, 0.0])
    >>> action = agent.act(state)
    >>> next_state, reward, _ = domain.step(jax.random.key(0), state, action)
    >>> agent, _ = agent.observe(state, action, reward, next_state)
    >>> int(agent.steps), int(agent.unknowns)
    (1, 1)
    """

    model: Model
    planner: Planner
    key: jax.Array  # raw key data; with `steps` it fixes the next action
    steps: jax.Array  # transitions observed
    unknowns: jax.Array  # those among them that were unknown

    def act(self, state: ArrayInput) -> Array:
        """Return the best action at one state by a step of lookahead, as a NumPy value outside a trace.

        A NaN, features past their bound or a failed plan raise. In a trace they give NaN, or for
        integer actions the dtype's extreme value.
        """
        state = self.checked(state, "state", self.model.settings.states)
        action, usable, tried = _act(self, state)
        if is_traced(action):
            return action
        if not usable:
            require_pairs(self.model, np.broadcast_to(state, (len(tried), len(state))), tried)
            raise ConvergenceError("the planner's values are not finite: check lipschitz, metric and rewards")
        return np.asarray(action)[()]

    def observe(
        self, state: ArrayInput, action: ArrayInput, reward: ArrayInput | None, next_state: ArrayInput
    ) -> tuple["Agent", Prediction]:
        """Learn from one transition, and replan if it was unknown. `reward` counts only if it is learned.

        Returns the new agent, and the learner's prediction for the pair beforehand. A NaN or a value past its
        bound raises. In a trace it is marked `rejected`, and the agent comes back as it was.
        """
        task = self.model.settings
        state = self.checked(state, "state", task.states)
        action = self.checked(action, "action", task.actions)
        output = self.checked(next_state, "next_state", task.states)
        reward = None if task.reward is not None else self.checked(reward, "reward", task.reward_range)
        learner, predicted = _learn(self.model, state, action, reward, output)
        if is_traced(self.planner, self.steps, predicted):
            return observed(self, state, action, reward, output)
        if predicted.rejected:
            require_pairs(self.model, state[None], action[None])
            if reward is not None and not in_range(task, reward):
                raise InputError(f"the reward is {reward:g}, but reward_range is {task.reward_range}")
            raise InputError(f"the learner rejected the next state {output}")
        # On the host a new plan reuses the first one's code, so a live plant does not wait for it to compile.
        model = dataclasses.replace(self.model, learner=learner)
        return _after(
            self, model, self.planner if predicted.known else planned(self.planner, model), predicted
        ), predicted

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a checkpoint: one .npz file, atomically and with no pickle."""
        checkpoint.save(self, self._fingerprint(), path, overwrite)

    def resume(self, path: str | os.PathLike[str]) -> "Agent":
        """Return the saved agent. A file holds no code, so call this on an agent made as that one was."""
        return checkpoint.restore(self, self._fingerprint(), path)

    def checked(self, value: ArrayInput | None, name: str, rows: Array) -> Array:
        """Give a value the shape and dtype of one of `rows`."""
        self._require_single()
        value = as_array(value, name)
        if value.size != rows.size // len(rows):
            raise InputError(f"{name} has shape {value.shape}, but must have {rows.shape[1:]}")
        if is_traced(value):
            return value.reshape(rows.shape[1:]).astype(rows.dtype)
        value = np.reshape(np.asarray(value), rows.shape[1:])
        require_finite(as_float(value), name)
        cast = value.astype(rows.dtype)
        if rows.dtype.kind != "f" and (cast != value).any():
            raise InputError(f"{name} is {value}, but the agent's {name}s are whole numbers")
        return cast

    def _require_single(self) -> None:
        if self.steps.ndim:
            raise InputError("this is a batch of agents: use jax.vmap, or pick one with jax.tree.map")

    def _fingerprint(self) -> dict[str, Array]:
        """Return what the user's functions give on a spread of pairs, to tell them from other functions."""
        self._require_single()
        if is_traced(self):
            raise InputError("save and resume run on the host: call them outside jit and vmap")
        return _probe(self.model.settings)


def require_pairs(model: Model, states: Array, actions: Array) -> None:
    """Raise, naming the pair, if the learner refuses the features of one or its reward is not finite."""
    inputs, reward = jax.device_get(_inputs_and_rewards(model, states, actions))
    for row in np.flatnonzero(~np.isfinite(reward))[:1]:
        pair, norm = f"state {states[row]} and action {actions[row]}", np.linalg.norm(inputs[row])
        given = model.settings.reward
        if given is not None and not np.isfinite(given(states[row], actions[row])):
            raise InputError(f"the reward of {pair} is not finite")
        raise InputError(f"the features of {pair} have norm {norm:.7g}, which is not within feature_bound")


@jax.jit
def _inputs_and_rewards(model: Model, states: jax.Array, actions: jax.Array) -> tuple[jax.Array, jax.Array]:
    return model.settings.inputs(states, actions), model.transitions(states, actions).reward


@jax.jit
def _probe(task: Task) -> dict[str, jax.Array]:
    # Steps of the golden ratio, since an even stride could meet the same action every time.
    spread = np.arange(256) * (5**0.5 - 1) / 2 % 1
    states, actions = (rows[(spread * len(rows)).astype(np.int32)] for rows in task.pairs())
    probes = {"features": task.inputs(states, actions)}
    if task.reward is not None:
        probes["reward"] = jax.vmap(task.reward)(states, actions)
    if task.terminal is not None:
        probes["terminal"] = jax.vmap(task.terminal)(task.states)
    return jax.tree.map(as_float, probes)


@jax.jit
def _act(agent: Agent, state: jax.Array) -> Decision:
    return lookahead(agent, state, jax.random.fold_in(jax.random.wrap_key_data(agent.key), agent.steps))


def lookahead(agent: Agent, state: jax.Array, key: jax.Array) -> Decision:
    """Line 7.

    The learner tests the very pair that is taken, so an unknown pair that attracts the agent is then learned.
    """
    task = agent.model.settings

    def best_of(actions: jax.Array) -> Decision:
        data, optimistic = agent.model.optimistic_transitions(
            jnp.broadcast_to(state, (len(actions), len(state))), actions
        )
        q = backed_up(data, agent.planner.value, task.discount)
        # Nothing is worth more than v_max, so rounding must not let a known pair beat an unknown one.
        best, usable = jnp.where(optimistic, jnp.inf, q).argmax(), jnp.isfinite(q).all()
        return Decision(action_if_usable(actions, best, usable), usable, actions)

    # The first of equals wins, so the list starts at a random index.
    if task.action_range is None:
        return best_of(jnp.roll(task.actions, jax.random.randint(key, (), 0, len(task.actions)), axis=0))

    low, high = task.action_range[:, None]
    shape = 1 + len(SEARCH_RADII), RANDOM_ACTIONS + len(task.actions), *task.actions.shape[1:]
    draws = jax.random.uniform(key, shape)
    steps = jnp.stack(
        [radius * (high - low) * (2 * draw - 1) for radius, draw in zip(SEARCH_RADII, draws[1:], strict=True)]
    )
    first = (low + (high - low) * draws[0]).at[RANDOM_ACTIONS:].set(task.actions)

    def search(number: jax.Array, found: Decision) -> Decision:
        near = jnp.clip(found.action[None] + steps[jnp.maximum(number - 1, 0)].at[0].set(0), low, high)
        return best_of(jnp.where(found.usable, jnp.where(number == 0, first, near), found.tried))

    return lax.fori_loop(
        0, len(draws), search, varying_like(Decision(first[0], jnp.bool_(True), first), (agent, state, key))
    )


@jax.jit
def observed(
    agent: Agent, state: jax.Array, action: jax.Array, reward: jax.Array | None, next_state: jax.Array
) -> tuple[Agent, Prediction]:
    """Lines 9 to 12."""
    learner, predicted = _learn(agent.model, state, action, reward, next_state)
    model = dataclasses.replace(agent.model, learner=learner)
    planner = varying_like(agent.planner, (agent, predicted))
    planner = lax.cond(predicted.known | predicted.rejected, lambda: planner, lambda: planner.plan(model))
    return _after(agent, model, planner, predicted), predicted


@jax.jit
def _learn(
    model: Model, state: jax.Array, action: jax.Array, reward: jax.Array | None, next_state: jax.Array
) -> tuple[ModelLearner, Prediction]:
    task, output = model.settings, next_state
    good = jnp.isfinite(state).all() & jnp.isfinite(action).all() & jnp.isfinite(next_state).all()
    if task.reward is None:
        assert reward is not None
        output, good = jnp.append(next_state, reward), good & in_range(task, reward)
    input = jnp.where(good, task.inputs(state[None], action[None])[0], jnp.nan)  # a learner rejects NaN
    return model.learner.update(input, output)


@jax.jit
def planned(planner: Planner, model: Model) -> Planner:
    return planner.plan(model)


def _after(agent: Agent, model: Model, planner: Planner, predicted: Prediction) -> Agent:
    steps, unknowns = _counted(agent.steps, agent.unknowns, predicted.known, predicted.rejected)
    return Agent(model=model, planner=planner, key=agent.key, steps=steps, unknowns=unknowns)


@jax.jit
def _counted(
    steps: jax.Array, unknowns: jax.Array, known: jax.Array, rejected: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jnp.where(rejected, steps, steps + 1), jnp.where(known | rejected, unknowns, unknowns + 1)


def in_range(task: Task, reward: Array) -> jax.Array:
    low, high = task.reward_range
    slack = REWARD_DEVIATIONS * task.reward_noise + 1e-5 * (abs(low) + abs(high))
    return (reward >= low - slack) & (reward <= high + slack)
