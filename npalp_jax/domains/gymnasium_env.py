"""Run a policy in a Gymnasium environment."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from npalp_jax.arrays import positive_count
from npalp_jax.domains.evaluation import Evaluation
from npalp_jax.errors import InputError
from npalp_jax.policy import Policy

DEFAULT_STEP_CAP = 10_000  # for an environment with no time limit of its own
COPIES_AT_ONCE = 128


def evaluate_gymnasium(
    policy: Policy,
    env: Any,
    episodes: int = 100,
    *,
    seed: int = 0,
    steps: int | None = None,
    on_episode: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Run episode i from `reset(seed=seed + i)`, for at most `steps` steps.

    `env` is a registered name, a function that makes an environment, or an environment.
    The first two are faster: copies then run side by side and share each call of the policy.
    """
    episodes = positive_count(episodes, "episodes")
    if seed < 0:
        raise InputError(f"seed must be at least 0, not {seed}")
    with contextlib.ExitStack() as stack:
        if hasattr(env, "observation_space") and not isinstance(env, type):
            copies = [env]
        else:
            copies = [
                stack.enter_context(contextlib.closing(_make(env)))
                for _ in range(min(episodes, COPIES_AT_ONCE))
            ]
        _check_spaces(policy, copies[0])
        if steps is None:
            steps = getattr(copies[0].spec, "max_episode_steps", None) or DEFAULT_STEP_CAP
        steps = positive_count(steps, "steps")
        totals = Evaluation(
            returns=np.zeros(episodes),
            discounted_returns=np.zeros(episodes),
            lengths=np.zeros(episodes, int),
            capped=np.zeros(episodes, bool),
        )
        discount = float(policy.discount)
        for first in range(0, episodes, len(copies)):
            running = dict(enumerate(copies[: episodes - first]))
            # Finished copies keep their row, so that the policy compiles for one shape.
            states = np.zeros((len(copies), *policy.state_shape))
            for place, copy in running.items():
                states[place] = np.reshape(copy.reset(seed=seed + first + place)[0], policy.state_shape)
            for time in range(steps):
                actions = np.asarray(policy.act(states))
                for place, copy in list(running.items()):
                    state, reward, terminated, truncated, _ = copy.step(_as_action(actions[place], copy))
                    totals.returns[first + place] += reward
                    totals.discounted_returns[first + place] += discount**time * reward
                    totals.lengths[first + place] += 1
                    if terminated or truncated or time == steps - 1:
                        totals.capped[first + place] = not (terminated or truncated)
                        del running[place]
                        on_episode()
                    else:
                        states[place] = np.reshape(state, policy.state_shape)
                if not running:
                    break
    return totals


def _make(env: str | Callable[[], Any]) -> Any:
    if not isinstance(env, str):
        return env()
    try:
        import gymnasium
    except ImportError as error:
        raise InputError(
            "Gymnasium is not installed: install it, or this package's gymnasium extra"
        ) from error
    try:
        return gymnasium.make(env)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make the environment {env!r}: {error}") from error


def _check_spaces(policy: Policy, env: Any) -> None:
    for name, space, shape in (
        ("observations", env.observation_space, policy.state_shape),
        ("actions", env.action_space, policy.action.shape[1:]),
    ):
        if space.shape is None or np.prod(space.shape) != np.prod(shape):
            raise InputError(f"the environment's {name} are {space}, but the policy's have shape {shape}")


def _as_action(action: np.ndarray, env: Any) -> Any:
    space = env.action_space
    cast = np.reshape(action, space.shape).astype(space.dtype)[()]
    if np.issubdtype(space.dtype, np.integer) and not (np.all(cast == action) and space.contains(cast)):
        raise InputError(f"the policy's action {action} is not in the environment's {space}")
    return cast
