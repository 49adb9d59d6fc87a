"""A gymnax environment as a domain. Nothing here imports gymnax, which pins its own range of JAX."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from npalp_jax._util.checks import positive_count
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.data.transitions import Transitions
from npalp_jax.domains.domain import TimeLimited
from npalp_jax.errors import InputError
from npalp_jax.metric import Metric


@pytree
class GymnaxDomain(TimeLimited):
    """Made by `from_gymnax`. A state is the pair of an observation and the environment's own state.

    params: the environment's, which may be traced. steps: the cap on an episode.

    >>> import gymnax
    >>> domain = npalp.domains.from_gymnax(*gymnax.make("CartPole-v1"))
    >>> domain.observe(domain.start(jax.random.key(0))).shape
    (4,)
    """

    params: Any  # traced, so that they can be swept
    env: Any = static()
    steps: int = static()
    discount: float = static(0.99)  # type: ignore[misc]

    def start(self, key: jax.Array) -> Any:
        with _usual_promotion():
            state = self.env.reset_env(key, self.params)
            # gymnax starts some fields as Python numbers, but a loop's carry must keep its types.
            after = jax.eval_shape(
                lambda: self.env.step_env(key, state[1], self.random_action(key), self.params)
            )
        return _cast_like(state, after[:2])

    def step(self, key: jax.Array, state: Any, action: Any) -> Any:
        if not isinstance(state, tuple):
            raise InputError("a gymnax domain steps from the states that `start` and `step` return")
        with _usual_promotion():
            like = jax.eval_shape(self.random_action, key)
            if jnp.size(action) != like.size:
                raise InputError(f"one action has {like.size} numbers, not shape {jnp.shape(action)}")
            # Unlike `step`, `step_env` neither resets nor folds the time limit into its flag.
            *after, reward, terminal, _ = self.env.step_env(
                key, state[1], _cast_like(action, like), self.params
            )
            return (
                _cast_like(tuple(after), state),
                jnp.asarray(reward, float).reshape(()),
                jnp.asarray(terminal, bool).reshape(()),
            )

    def observe(self, state: Any) -> jax.Array:
        return jnp.concatenate([jnp.ravel(part).astype(float) for part in jax.tree.leaves(state[0])])

    def random_action(self, key: jax.Array) -> jax.Array:
        with _usual_promotion():
            return self.env.action_space(self.params).sample(key)

    def metric(self, data: Transitions) -> Metric:
        return Metric.standardized(data.state, valid=data.valid)


def from_gymnax(
    env: Any, params: Any = None, *, discount: float = 0.99, steps: int | None = None
) -> GymnaxDomain:
    """Wrap what `gymnax.make` returns. Episodes last at most `steps`, by default the environment's limit.

    >>> import gymnax
    >>> npalp.domains.from_gymnax(*gymnax.make("CartPole-v1"), discount=0.95).steps
    500
    """
    if not all(hasattr(type(env), name) for name in ("step_env", "reset_env", "is_truncated")):
        raise InputError(f"from_gymnax takes an unwrapped environment of gymnax 1.0 or later, not {env!r}")
    params = env.default_params if params is None else params
    if steps is None:
        if isinstance(params.max_steps_in_episode, jax.core.Tracer):
            raise InputError("the time limit in these parameters is traced: pass steps=")
        steps = int(params.max_steps_in_episode)
    return GymnaxDomain(env=env, params=params, steps=positive_count(steps, "steps"), discount=discount)


@contextlib.contextmanager
def _usual_promotion() -> Iterator[None]:
    """gymnax mixes dtypes and ranks, which a caller may have forbidden for their own code."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda leaf, model: jnp.asarray(leaf).astype(model.dtype).reshape(model.shape), tree, like
    )
