"""Gymnasium episodes that run side by side, with their observations as flat states."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from npalp_jax.arrays import positive_count
from npalp_jax.data.transitions import component_names
from npalp_jax.errors import InputError

DEFAULT_STEP_CAP = 10_000  # for an environment with no time limit of its own
COPIES_AT_ONCE = 128

Outcome = tuple[Any, float, bool, bool]  # observation, reward, terminated, truncated
# From the states of all lanes, and the episode in each running lane, to an action per lane.
Chooser = Callable[[np.ndarray, dict[int, int]], Any]


class Step(NamedTuple):
    episode: int
    time: int
    state: np.ndarray
    action: Any
    reward: float
    next_state: np.ndarray
    terminated: bool
    is_last: bool
    capped: bool


class Lanes:
    """Copies of one environment, each of which runs one episode at a time."""

    def __init__(self, copies: list[Any]) -> None:
        self.copies, self.count = copies, len(copies)
        self._describe(copies[0].observation_space, copies[0].action_space, copies[0].spec)

    def _describe(self, observations: Any, actions: Any, spec: Any) -> None:
        if actions.shape is None:
            raise InputError(f"the environment's actions are {actions}, but must be numbers or arrays")
        self.observation_space, self.action_space = observations, actions
        self.time_limit = getattr(spec, "max_episode_steps", None)
        self.leaves = dict(_leaves(observations, ()))
        self.state_names = [
            part
            for keys, shape in self.leaves.items()
            for part in component_names(".".join(map(str, ("observations", *keys))), shape)
        ]
        self.state_shape = self.leaves.get((), (len(self.state_names),))

    def state(self, observation: Any) -> np.ndarray:
        """Copy an observation, since an environment may write the next one into the same array."""
        if () in self.leaves:
            return np.array(observation).reshape(self.state_shape)
        return np.concatenate([np.ravel(_at(observation, keys)) for keys in self.leaves])

    def reset(self, seed: int, count: int) -> list[Any]:
        return [env.reset(seed=seed + lane)[0] for lane, env in enumerate(self.copies[:count])]

    def step(self, actions: dict[int, Any]) -> dict[int, Outcome]:
        return {lane: self.copies[lane].step(action)[:4] for lane, action in actions.items()}

    def run(self, choose: Chooser, episodes: int, seed: int, steps: int | None) -> Iterator[Step]:
        """Run episode i from `reset(seed=seed + i)`. A lane that has finished waits for the others."""
        if seed < 0:
            raise InputError(f"seed must be at least 0, not {seed}")
        steps = positive_count((self.time_limit or DEFAULT_STEP_CAP) if steps is None else steps, "steps")
        for first in range(0, episodes, self.count):
            running = {lane: first + lane for lane in range(min(self.count, episodes - first))}
            current = [self.state(observation) for observation in self.reset(seed + first, len(running))]
            # Finished lanes keep their row, so that a policy compiles for one shape.
            states = np.zeros((self.count, *self.state_shape))
            states[: len(current)] = current
            for time in range(steps):
                chosen = choose(states, running)
                actions = {lane: self._as_action(chosen[lane]) for lane in running}
                for lane, (observation, reward, terminated, truncated) in self.step(actions).items():
                    state, current[lane] = current[lane], self.state(observation)
                    ended = bool(terminated or truncated)
                    capped = time == steps - 1 and not ended
                    outcome = float(reward), current[lane], bool(terminated), ended or capped, capped
                    yield Step(running[lane], time, state, actions[lane], *outcome)
                    if ended or capped:
                        del running[lane]
                    else:
                        states[lane] = current[lane]
                if not running:
                    break

    def _as_action(self, action: Any) -> Any:
        space = self.action_space
        shaped = np.reshape(action, space.shape)
        cast = shaped.astype(space.dtype)[()]
        if space.dtype.kind in "iu" and not (np.all(cast == shaped) and space.contains(cast)):
            raise InputError(f"the policy's action {action} is not in the environment's {space}")
        return cast


class VectorLanes(Lanes):
    """A vector environment. What a lane does after its episode has ended, a reset included, is ignored."""

    def __init__(self, env: Any) -> None:
        self.env, self.count = env, env.num_envs
        self._describe(env.single_observation_space, env.single_action_space, env.spec)
        self._idle = self.action_space.sample()
        self._mode = getattr(env.metadata.get("autoreset_mode"), "name", "NEXT_STEP")

    def _split(self, observations: Any) -> list[Any]:
        from gymnasium.vector.utils import iterate

        return list(iterate(self.env.observation_space, observations))

    def reset(self, seed: int, count: int) -> list[Any]:
        return self._split(self.env.reset(seed=seed)[0])[:count]

    def step(self, actions: dict[int, Any]) -> dict[int, Outcome]:
        every = np.stack([actions.get(lane, self._idle) for lane in range(self.count)])
        observations, reward, terminated, truncated, info = self.env.step(every)
        observations, ended = self._split(observations), terminated | truncated
        if self._mode == "SAME_STEP":
            for lane in np.flatnonzero(ended):
                observations[lane] = info["final_obs"][lane]
        elif self._mode == "DISABLED" and ended.any():
            observations = copy.deepcopy(observations)
            self.env.reset(options={"reset_mask": ended})
        return {
            lane: (observations[lane], reward[lane], terminated[lane], truncated[lane]) for lane in actions
        }


@contextlib.contextmanager
def lanes_of(env: Any, episodes: int) -> Iterator[Lanes]:
    """Take a registered name, a function that makes an environment, an environment or a vector of them."""
    with contextlib.ExitStack() as stack:

        def made() -> Any:
            return stack.enter_context(contextlib.closing(_make(env)))

        is_made = hasattr(env, "observation_space") and not isinstance(env, type)
        first = env if is_made else made()
        if hasattr(first, "single_observation_space"):
            yield VectorLanes(first)
        else:
            yield Lanes(
                [first] + [made() for _ in range(0 if is_made else min(episodes, COPIES_AT_ONCE) - 1)]
            )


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


def _leaves(space: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], tuple[int, ...]]]:
    """Yield the keys down to each array of a space, in its order, and its shape. Text is left out."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if kinds & {"Dict", "Tuple"}:
        inner = space.spaces
        for key, part in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
            yield from _leaves(part, (*keys, key))
    elif space.shape is not None:
        yield keys, space.shape
    elif "Text" not in kinds or not keys:
        raise InputError(f"the environment's observations hold {space}, which has no fixed shape")


def _at(observation: Any, keys: tuple[Any, ...]) -> Any:
    for key in keys:
        observation = observation[key]
    return observation
