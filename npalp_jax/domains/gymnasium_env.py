"""Collect from a Gymnasium environment, and run a policy in one."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npalp_jax._util.checks import positive_count
from npalp_jax.data.transitions import Notes, Transitions, component_names
from npalp_jax.domains.evaluation import Evaluation
from npalp_jax.domains.gymnasium_lanes import Chooser, Lanes, lanes_of
from npalp_jax.errors import InputError
from npalp_jax.policy import Policy
from npalp_jax.policy.acting import require_no_controller

FUNCTION_DISCOUNT = 0.99  # as `fit` assumes


def evaluate_gymnasium(
    policy: Policy | Callable[[np.ndarray], Any],
    env: Any,
    episodes: int = 100,
    *,
    seed: int = 0,
    steps: int | None = None,
    discount: float | None = None,
    on_episode: Callable[[], None] = lambda: None,
) -> Evaluation:
    """Run a policy, or a function of one state: episode i from `reset(seed=seed + i)`, for at most `steps`.

    `env` is a registered name, a function that makes an environment, an environment or a vector of them.
    A lone environment is the slowest: otherwise copies run side by side and share each call of the policy.
    A vector environment with one generator for all lanes, such as CartPole's own, takes one seed per batch.
    `discount` is by default the policy's, or 0.99 for a function.

    Returns:
        An `Evaluation`, whose fields are [episodes].

    >>> npalp.domains.evaluate_gymnasium(lambda state: 0, "CartPole-v1", episodes=2, steps=3).returns.tolist()
    [3.0, 3.0]
    """
    episodes = positive_count(episodes, "episodes")
    if discount is None:
        discount = float(policy.discount) if isinstance(policy, Policy) else FUNCTION_DISCOUNT
    elif not 0 <= discount <= 1:
        raise InputError(f"discount must be from 0 to 1, not {discount}")
    totals = Evaluation(
        returns=np.zeros(episodes),
        discounted_returns=np.zeros(episodes),
        lengths=np.zeros(episodes, int),
        capped=np.zeros(episodes, bool),
    )
    with lanes_of(env, episodes) as lanes:
        for step in lanes.run(_chooser(policy, lanes), episodes, seed, steps):
            totals.returns[step.episode] += step.reward
            totals.discounted_returns[step.episode] += discount**step.time * step.reward
            if step.is_last:
                totals.lengths[step.episode], totals.capped[step.episode] = step.time + 1, step.capped
                on_episode()
    return totals


def collect_gymnasium(
    env: Any,
    episodes: int,
    *,
    policy: Policy | Callable[[np.ndarray], Any] | None = None,
    seed: int = 0,
    steps: int | None = None,
) -> Transitions:
    """Log episodes as `evaluate_gymnasium` runs them, one after another in the result.

    `policy` may be a function of one state. Without it, actions are samples of the action space, and
    depend only on seed + i. A dictionary's arrays lie side by side in the state, in the order of its space.

    >>> data = npalp.domains.collect_gymnasium("CartPole-v1", episodes=2, steps=3)
    >>> data.state.shape, data.episode.tolist()
    ((6, 4), [0, 0, 0, 1, 1, 1])
    """
    episodes = positive_count(episodes, "episodes")
    with lanes_of(env, episodes) as lanes:
        choose = _at_random(lanes, seed) if policy is None else _chooser(policy, lanes)
        log = sorted(lanes.run(choose, episodes, seed, steps), key=lambda step: step.episode)
    fields = "state", "action", "reward", "next_state", "episode"
    return Transitions(
        **{name: np.array([getattr(step, name) for step in log]) for name in fields},
        terminal=np.array([step.terminated for step in log]),
        notes=Notes(
            state_names=tuple(lanes.state_names),
            action_names=tuple(component_names("actions", lanes.action_space.shape)),
        ),
    )


def _at_random(lanes: Lanes, seed: int) -> Chooser:
    # `reset` does not seed the action space, and seeding the caller's own would change it.
    spaces = [copy.deepcopy(lanes.action_space) for _ in range(lanes.count)]

    def choose(_: dict[int, np.ndarray], running: dict[int, int], time: int) -> dict[int, Any]:
        if time == 0:
            for lane, episode in running.items():
                # Not the reset's own seed, or the first action would follow from the first state.
                spaces[lane].seed(int(np.random.SeedSequence([seed + episode, 1]).generate_state(1)[0]))
        return {lane: spaces[lane].sample() for lane in running}

    return choose


def _chooser(policy: Policy | Callable[[np.ndarray], Any], lanes: Lanes) -> Chooser:
    require_no_controller(policy)
    if isinstance(policy, Policy):
        return _by_policy(policy, lanes)
    if not callable(policy):
        raise InputError(f"policy must be a Policy or a function of one state, not {type(policy).__name__}")
    # A discrete state is handed over as a scalar, which can index a table or key a dictionary.
    return lambda states, _, time: {lane: policy(state.copy()[()]) for lane, state in states.items()}


def _by_policy(policy: Policy, lanes: Lanes) -> Chooser:
    for name, space, theirs, ours in (
        ("observations", lanes.observation_space, lanes.state_shape, policy.state_shape),
        ("actions", lanes.action_space, lanes.action_space.shape, policy.action.shape[1:]),
    ):
        if math.prod(theirs) != math.prod(ours):
            raise InputError(f"the environment's {name} are {space}, but the policy's have shape {ours}")
    columns, control = _columns_for(policy, lanes), policy.controller()

    def choose(states: dict[int, np.ndarray], _: dict[int, int], time: int) -> np.ndarray:
        if time == 0:
            control.reset()
        # Finished lanes keep a row, so that the policy compiles for one shape.
        idle = next(iter(states.values()))
        every = np.array([states.get(lane, idle) for lane in range(lanes.count)], np.float64)
        ordered = every.reshape(lanes.count, -1)[:, columns]
        return np.asarray(control(ordered.reshape(lanes.count, *policy.state_shape)))

    return choose


def _columns_for(policy: Policy, lanes: Lanes) -> list[int] | slice:
    """Match a dictionary's keys to the policy's column names, since a log may hold them in another order."""
    if () in lanes.leaves:
        return slice(None)
    keys = [name.removeprefix("observations.").removesuffix("[0]") for name in lanes.state_names]
    indices = {key: index for index, key in enumerate(keys)}
    names = [name.removesuffix("[0]") for name in policy.notes.state_names]
    found = [indices.get(name.partition(".")[2], indices.get(name, -1)) for name in names]
    return found if sorted(found) == list(range(len(keys))) else slice(None)
