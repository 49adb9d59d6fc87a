"""Run a policy in a domain."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array
from npalp_jax._util.batching import in_any_lane
from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.domains.domain import Domain
from npalp_jax.policy import Policy
from npalp_jax.policy.acting import Actor, Memory, Memoryless, require_no_controller
from npalp_jax.policy.compact import compacted

STEPS_PER_CHECK = 25  # of whether any episode still runs


@pytree
class Evaluation:
    """returns, discounted_returns, lengths: [episodes]. capped: marks those that the step cap ended.

    >>> pendulum = npalp.domains.InvertedPendulum()
    >>> result = npalp.domains.evaluate(pendulum, lambda state: 0.0, jax.random.key(0), steps=3)
    >>> result.lengths.tolist(), result.capped.tolist()
    ([3], [True])
    """

    returns: Array
    discounted_returns: Array
    lengths: Array
    capped: Array


def evaluate(
    domain: Domain,
    policy: Policy | Callable[[jax.Array], jax.Array],
    key: jax.Array,
    episodes: int = 1,
    *,
    steps: int | None = None,
) -> Evaluation:
    """Run a policy, or a function from one state to an action, from the domain's evaluation starts.

    The policy of a failed solve earns NaN. Returns are differentiable in the domain's constants.

    Args:
        episodes: how many run side by side.
        steps: the cap on each, by default the domain's `evaluation_steps`.

    Returns:
        An `Evaluation`, whose fields are [episodes].

    >>> pendulum = npalp.domains.InvertedPendulum()
    >>> npalp.domains.evaluate(pendulum, lambda state: 0.0, jax.random.key(0), 2, steps=3).returns.tolist()
    [3.0, 3.0]
    """
    steps = positive_count(domain.evaluation_steps if steps is None else steps, "steps")
    episodes = positive_count(episodes, "episodes")
    require_no_controller(policy)
    if isinstance(policy, Policy):
        return _evaluate(domain, compacted(policy, episodes * steps), policy.offset, key, episodes, steps)
    function = policy if isinstance(policy, Partial) else Partial(policy)
    return _evaluate(domain, Memoryless(function=function), 0.0, key, episodes, steps)


class _Episode(NamedTuple):
    state: Any
    memory: Memory
    weight: jax.Array  # the discount so far
    total: Evaluation


@functools.partial(jax.jit, static_argnames=("episodes", "steps"))
def _evaluate(
    domain: Domain,
    actor: Actor,
    offset: ArrayLike,
    key: jax.Array,
    episodes: int,
    steps: int,
) -> Evaluation:
    """A NaN `offset` marks a failed solve, which integer actions cannot show."""

    def first_memory(state: Any) -> Memory:
        def start(state: Any) -> Memory:
            return actor.start(domain.observe(state))

        # Observing for an empty memory would add dead code, which a sweep takes for another experiment.
        shapes = jax.eval_shape(start, state)
        return start(state) if jax.tree.leaves(shapes) else shapes

    def episode(number: jax.Array) -> Evaluation:
        start_key, step_key = jax.random.split(jax.random.fold_in(key, number))

        def advance(time: jax.Array, now: _Episode) -> _Episode:
            state, memory, weight, total = now
            action, memory = actor.step(memory, domain.observe(state))
            next_state, reward, terminal = domain.step(jax.random.fold_in(step_key, time), state, action)
            reward = jnp.where(jnp.isnan(action).any() | jnp.isnan(offset), jnp.nan, reward)
            reward = jnp.where(total.capped, reward, 0)
            running = total.capped & ~terminal & ~jnp.isnan(reward)
            total = Evaluation(
                returns=total.returns + reward,
                discounted_returns=total.discounted_returns + weight * reward,
                lengths=total.lengths + total.capped.astype(jnp.int32),
                capped=running,
            )
            state = jax.tree.map(functools.partial(jnp.where, running), next_state, state)
            return _Episode(state, memory, weight * domain.discount, total)

        zero = jnp.zeros(())
        total = Evaluation(
            returns=zero, discounted_returns=zero, lengths=jnp.int32(0), capped=jnp.bool_(True)
        )
        state = domain.evaluation_start(start_key)
        start = _Episode(state, first_memory(state), zero + 1, total)
        block = max(size for size in range(1, STEPS_PER_CHECK + 1) if steps % size == 0)

        # Skipped blocks, and not a while loop, so that reverse-mode derivatives work.
        def advance_block(number: jax.Array, now: _Episode) -> _Episode:
            def run(now: _Episode) -> _Episode:
                return lax.fori_loop(0, block, lambda time, now: advance(number * block + time, now), now)

            return lax.cond(in_any_lane(now.total.capped), run, lambda now: now, now)

        return lax.fori_loop(
            0, steps // block, advance_block, varying_like(start, (domain, actor, key))
        ).total

    return jax.vmap(episode)(jnp.arange(episodes))
