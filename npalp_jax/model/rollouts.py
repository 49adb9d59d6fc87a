"""A policy's expected return in a learned model.

Where the model as a domain draws whether a step ends or leaves the data, these rollouts weight by the
probability, which has less variance.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax._util.arrays import Array, as_float, trailing
from npalp_jax.data.transitions import Notes
from npalp_jax.model.domain import NOISE_SEEDS, LearnedModel, WorstCase
from npalp_jax.model.dynamics import Dynamics
from npalp_jax.policy import Policy
from npalp_jax.policy.acting import Memory

LANES = 64  # rollouts at once; one size, so that all batches share their compiled code
NEGLIGIBLE = 1e-3  # a rollout stops when its probability of still running is below this


class Returns(NamedTuple):
    """[lanes]"""

    total: Array
    discounted: Array
    unknown: Array  # the probability of having left the data
    ended: Array  # the probability of having reached a terminal state
    length: Array  # the expected number of steps inside the data


class _Rollout(NamedTuple):
    time: jax.Array
    state: jax.Array
    memory: Memory
    running: jax.Array  # the probability that the episode goes on
    returns: Returns


def roll_out(
    model: LearnedModel, policy: Policy, starts: np.ndarray, steps: int, random: np.random.Generator
) -> Returns:
    """Run one episode from each of `starts` [LANES, ...], and return float64 arrays on the host."""
    encoding = model.dynamics.encoding
    # The policy sees the model's centred states. With no notes, all policies of one size compile once.
    metric = policy.metric.relative_to(encoding.state, encoding.state_size)
    returns = _roll_out(
        model.dynamics,
        model.worst_case,
        dataclasses.replace(policy, metric=metric, notes=Notes()),
        encoding.state.centered(starts),
        random.integers(NOISE_SEEDS, size=LANES, dtype=np.int32),
        as_float(model.discount),
        np.int32(steps),
    )
    return jax.tree.map(lambda field: np.asarray(field, float), returns)


@jax.jit
def _roll_out(
    dynamics: Dynamics,
    worst_case: WorstCase,
    policy: Policy,
    starts: jax.Array,
    noise_seed: jax.Array,
    discount: jax.Array,
    steps: jax.Array,
) -> Returns:
    def advance(now: _Rollout) -> _Rollout:
        with jax.default_matmul_precision("highest"):
            action, memory = policy.step(now.memory, now.state)
            step = dynamics.step(now.state, jnp.asarray(action), now.time, noise_seed)
        lost, running = now.running * step.unknown, now.running * (1 - step.unknown)
        earned, left = jnp.where(running > 0, running * step.reward, 0), as_float(steps - now.time)
        discounted = earned + lost * worst_case.charge((1 - discount**left) / (1 - discount))
        returns = Returns(
            total=now.returns.total + (earned + lost * worst_case.charge(left)),
            discounted=now.returns.discounted + discount ** as_float(now.time) * discounted,
            unknown=now.returns.unknown + lost,
            ended=now.returns.ended + jnp.where(running > 0, running * step.termination, 0),
            length=now.returns.length + running,
        )
        running *= 1 - step.termination
        goes_on = running > NEGLIGIBLE
        state = jnp.where(trailing(goes_on, now.state.ndim), step.state, now.state)
        return _Rollout(now.time + 1, state, memory, jnp.where(goes_on, running, 0), returns)

    zero = jnp.zeros(len(starts))
    first = _Rollout(
        jnp.int32(0), starts, policy.start(starts), zero + 1, Returns(*[zero] * len(Returns._fields))
    )
    return lax.while_loop(lambda now: (now.time < steps) & (now.running > 0).any(), advance, first).returns
