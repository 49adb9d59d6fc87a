"""Gymnasium episodes that run side by side, with their observations as flat states."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from npalp_jax._util.checks import positive_count
from npalp_jax._util.interrupts import cleaning_up
from npalp_jax.data.transitions import component_names
from npalp_jax.errors import InputError

DEFAULT_STEP_CAP = 10_000  # for an environment with no time limit of its own
COPIES_AT_ONCE = 128
TIME_LIMIT = "_max_episode_steps"  # where the TimeLimit wrapper keeps it, with or without a spec

Outcome = tuple[Any, float, bool, bool]  # observation, reward, terminated, truncated
# From the state and the episode in each running lane, and the time they share, to an action per lane.
Chooser = Callable[[dict[int, np.ndarray], dict[int, int], int], Any]


class LaneStep(NamedTuple):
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
        self._describe(copies[0].observation_space, copies[0].action_space)
        self.time_limit = _time_limit(copies[0])

    def _describe(self, observations: Any, actions: Any) -> None:
        if actions.shape is None:
            raise InputError(f"the environment's actions are {actions}, but must be numbers or arrays")
        self.observation_space, self.action_space = observations, actions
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

    def run(self, choose: Chooser, episodes: int, seed: int, steps: int | None) -> Iterator[LaneStep]:
        """Run episodes from i on after `reset(seed + i)`. A lane that has finished waits for the others."""
        if seed < 0:
            raise InputError(f"seed must be at least 0, not {seed}")
        steps = positive_count((self.time_limit or DEFAULT_STEP_CAP) if steps is None else steps, "steps")
        for first in range(0, episodes, self.count):
            running = {lane: first + lane for lane in range(min(self.count, episodes - first))}
            states = dict(enumerate(map(self.state, self.reset(seed + first, len(running)))))
            for time in range(steps):
                chosen = choose(states, running, time)
                actions = {lane: self._as_action(chosen[lane]) for lane in running}
                for lane, (observation, reward, terminated, truncated) in self.step(actions).items():
                    state, states[lane] = states[lane], self.state(observation)
                    ended = bool(terminated or truncated)
                    capped = time == steps - 1 and not ended
                    outcome = float(reward), states[lane], bool(terminated), ended or capped, capped
                    yield LaneStep(running[lane], time, state, actions[lane], *outcome)
                    if ended or capped:
                        del running[lane], states[lane]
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
        self._describe(env.single_observation_space, env.single_action_space)
        self.time_limit = _vector_time_limit(env)
        # Gymnasium writes the mode into metadata that a whole class shares, so the last one made wins there.
        mode = getattr(_unwrapped(env), "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = getattr(mode, "name", "NEXT_STEP")

    def _split(self, observations: Any) -> list[Any]:
        from gymnasium.vector.utils import iterate

        return list(iterate(self.env.observation_space, observations))

    def reset(self, seed: int, count: int) -> list[Any]:
        return self._split(self.env.reset(seed=seed)[0])[:count]

    def step(self, actions: dict[int, Any]) -> dict[int, Outcome]:
        idle = next(iter(actions.values()))  # not a random one, since the lanes may share a generator
        every = np.stack([actions.get(lane, idle) for lane in range(self.count)])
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
            new = _make(env)
            stack.enter_context(cleaning_up(new.close))
            return new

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


def _unwrapped(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _time_limit(env: Any) -> int | None:
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(TIME_LIMIT):
        return env.get_wrapper_attr(TIME_LIMIT)
    return getattr(env.spec, "max_episode_steps", None)


def _vector_time_limit(env: Any) -> int | None:
    """`make_vec` leaves the registered limit in the spec, and the one it was given in the spec's kwargs."""
    inner = _unwrapped(env)
    if hasattr(inner, "call") and all(inner.call("has_wrapper_attr", TIME_LIMIT)):
        return max(inner.call(TIME_LIMIT))
    given = getattr(env.spec, "kwargs", {}).get("max_episode_steps")
    return None if given == -1 else given or _time_limit(env)  # -1 is Gymnasium's word for no limit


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
