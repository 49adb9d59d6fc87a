"""A whole run of KWIK-RMAX in a domain, as one compiled scan."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax._util.arrays import ArrayInput, as_float, is_traced
from npalp_jax._util.batching import sequential_vmap
from npalp_jax._util.checks import Rule, checked_number, positive_count
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.data.transitions import Transitions
from npalp_jax.domains.domain import Domain
from npalp_jax.errors import InputError
from npalp_jax.rmax.agent import Agent, lookahead, observed

_SHARE: Rule = "from 0 to 1", lambda value: (value >= 0) & (value <= 1)


@pytree
class Run:
    """What `run` returns.

    data: a row for each step. known, rejected: [steps]. agent: the agent after the last step.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> run = npalp.kwik.run(agent, domain, jax.random.key(0), steps=3)
    >>> bool(run.known[0]), int(run.agent.steps)
    (False, 3)
    """

    data: Transitions  # one row a step, with episode numbers
    known: jax.Array  # [steps]: whether the pair taken was known
    rejected: jax.Array  # [steps]: the agent could not act, or refused the transition. The reward is then NaN
    agent: Agent  # after the last step


def run(
    agent: Agent,
    domain: Domain,
    key: jax.Array,
    steps: int,
    *,
    episode_steps: int | None = None,
    state: ArrayInput | None = None,
    random_share: ArrayInput = 0.0,
) -> Run:
    """Act, observe and replan for `steps` steps. Composes with jit, vmap and `sweep`.

    An episode ends at a terminal state or after `episode_steps`, by default the domain's `training_steps`.
    The first starts at `state`, if given. random_share, one number or one a step, is the chance of a random
    action. A rejected step raises; in a trace it is marked, and its reward is NaN.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> npalp.kwik.run(agent, domain, jax.random.key(0), steps=3).data.state.shape
    (3, 2)
    """
    if not isinstance(agent, Agent):
        raise InputError(
            f"agent must come from kwik.rmax or kwik.for_domain, not be a {type(agent).__name__}"
        )
    length = positive_count(
        domain.training_steps if episode_steps is None else episode_steps, "episode_steps"
    )
    share = checked_number(random_share, "random_share", _SHARE, positive_count(steps, "steps"))
    states, first = agent.model.settings.states, jax.eval_shape(domain.start, key)
    agent.checked(np.zeros(jax.eval_shape(domain.observe, first).shape), "the domain's state", states)
    if state is not None and isinstance(first, jax.ShapeDtypeStruct):
        state = agent.checked(state, "state", states).reshape(first.shape)
    result = _run(agent, domain, key, share, length, state)
    if not is_traced(result) and (rejected := np.asarray(result.rejected)).any():
        raise InputError(
            f"step {rejected.argmax()}, from state {result.data.state[rejected.argmax()]}, was rejected: "
            "a value is not finite, the features are past feature_bound, or the reward is out of range"
        )
    return result


@jax.jit
def _run(*arguments: Any) -> Run:
    return sequential_vmap(_scan)(*arguments)


class _Progress(NamedTuple):
    agent: Agent
    hidden: Any  # the domain's own state, of which the agent sees `observe`
    restarts: jax.Array  # the next step begins an episode
    age: jax.Array  # steps into the episode
    episode: jax.Array


def _scan(
    agent: Agent,
    domain: Domain,
    key: jax.Array,
    share: jax.Array,
    length: jax.Array,
    state: ArrayInput | None,
) -> Run:
    def step(now: _Progress, schedule: tuple[jax.Array, jax.Array]) -> tuple[_Progress, tuple]:
        (agent, hidden, restarts, age, episode), (time, random_share) = now, schedule
        start_key, search_key, coin_key, action_key, step_key = jax.random.split(
            jax.random.fold_in(key, time), 5
        )
        hidden = jax.tree.map(functools.partial(jnp.where, restarts), domain.start(start_key), hidden)
        state = as_float(domain.observe(hidden)).reshape(-1)
        action, usable, _ = lookahead(agent, state, search_key)
        random = domain.random_action(action_key).reshape(action.shape).astype(action.dtype)
        action = jnp.where(jax.random.uniform(coin_key) < random_share, random, action)
        hidden, reward, terminal = domain.step(step_key, hidden, action)
        next_state, reward = jnp.where(usable, domain.observe(hidden).reshape(-1), jnp.nan), as_float(reward)
        agent, predicted = observed(agent, state, action, reward, next_state)
        row = Transitions(
            state=state,
            action=action,
            reward=jnp.where(predicted.rejected, jnp.nan, reward),
            next_state=next_state,
            terminal=terminal,
            valid=~predicted.rejected,
            episode=episode,
        )
        ends = terminal | predicted.rejected | (age + 1 >= length)
        after = _Progress(agent, hidden, ends, jnp.where(ends, 0, age + 1), episode + ends.astype(jnp.int32))
        return after, (row, predicted.known, predicted.rejected)

    zero = jnp.int32(0)
    start = _Progress(
        agent, domain.start(key) if state is None else state, jnp.bool_(state is None), zero, zero
    )
    # Time counts on from the agent's own, so that a run in pieces draws what an unbroken one does.
    times = agent.steps + jnp.arange(len(share), dtype=jnp.int32), share
    end, (data, known, rejected) = lax.scan(step, varying_like(start, (start, domain, key, share)), times)
    data = dataclasses.replace(data, notes=domain.notes)
    return Run(data=data, known=known, rejected=rejected, agent=end.agent)
