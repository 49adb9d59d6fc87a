"""From a user's description of a task to a KWIK-RMAX agent."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, as_array, as_float, is_traced, namespace
from npalp_jax._util.checks import (
    AT_LEAST_ZERO,
    POSITIVE,
    Rule,
    checked_number,
    positive_count,
    require_finite,
)
from npalp_jax.domains.linear import Box, LinearlyParameterized
from npalp_jax.errors import InputError
from npalp_jax.kwik import regression
from npalp_jax.lp.problem import checked_discount
from npalp_jax.rmax.agent import Agent, in_range, planned, require_pairs
from npalp_jax.rmax.model import MarginLearner, Model, ModelLearner, Task, split_epsilon
from npalp_jax.rmax.planner import LipschitzPlanner, Planner, lipschitz_planner

MAX_SUCCESSORS = 20_000_000  # states times actions times noise points; a plan holds them all
MARGIN = 2.0
_AT_LEAST_ONE: Rule = "finite and at least 1", lambda value: (value >= 1) & (value < np.inf)

PairFunction = Callable[[jax.Array, jax.Array], jax.Array]


def rmax(
    *,
    features: PairFunction,
    states: ArrayInput,
    discount: ArrayLike,
    noise: ArrayInput,
    actions: ArrayInput | None = None,
    action_range: Box | None = None,
    reward: PairFunction | None = None,
    reward_range: Box = (0.0, 1.0),
    reward_noise: ArrayLike = 0.0,
    terminal: Callable[[jax.Array], jax.Array] | None = None,
    alpha1: ArrayLike | None = None,
    alpha2: ArrayLike | None = None,
    epsilon: ArrayInput | None = None,
    delta: ArrayLike | None = None,
    margin: ArrayLike | None = None,
    feature_bound: ArrayLike | None = None,
    parameter_bound: ArrayInput | None = None,
    learner: ModelLearner | None = None,
    lipschitz: ArrayInput | None = None,
    planner: Planner | None = None,
    noise_points: ArrayInput | None = None,
    optimistic: ArrayLike = True,
    seed: ArrayLike = 0,
) -> Agent:
    """Make a KWIK-RMAX agent for next state = M features(state, action) + Gaussian noise, with M unknown.

    features, reward: JAX functions of one state [d] and action. Without `reward`, it is learned.
    states [S, d]: where the planner computes values. noise: the deviation, one or [d].
    actions [A, ...]: the choices. With `action_range` (low, high), any action in that box may be taken, and
    `actions`, by default three values a coordinate, are those that the planner uses.
    terminal: a function of one state, true where an episode ends.
    The learner is Algorithm 1, given `parameter_bound` (on the norm of M's rows) and either thresholds or the
    policy's `epsilon` and `delta`; or `learner`. The planner is NP-ALP, given `lipschitz`; or `planner`.
    margin: Algorithm 1 stores a pair unless it would be known at thresholds this much tighter; by default 2.
    noise_points [K, d]: standard normal points for the expectation. By default 2 d, exact for cubics.

    >>> agent = npalp.kwik.rmax(
    ...     features=lambda state, action: jax.numpy.append(state, action) / 2,
    ...     reward=lambda state, action: 1 - abs(state[0]),
    ...     states=npalp.kwik.grid(([-1.0], [1.0]), 5),
    ...     actions=[-0.5, 0.5],
    ...     discount=0.9,
    ...     noise=0.0,
    ...     alpha1=0.5,
    ...     alpha2=0.5,
    ...     parameter_bound=3.0,
    ...     lipschitz=5.0,
    ... )
    >>> abs(float(agent.act([0.5])))
    0.5
    """
    states = _rows(as_float(as_array(states, "states")), "states")
    if states.ndim != 2:
        raise InputError(f"states must have shape (rows, coordinates), not {states.shape}")
    size = states.shape[1]
    noise = checked_number(noise, "noise", AT_LEAST_ZERO, size)
    actions, limits = _checked_actions(actions, action_range)
    rewards = _checked_box(reward_range, "reward_range")
    if rewards.shape != (2,):
        raise InputError(f"reward_range must be two numbers, not shape {rewards.shape}")
    if terminal is not None:  # an episode that has ended earns 0 for ever
        rewards = namespace(rewards).clip(rewards, as_float([-np.inf, 0]), as_float([0, np.inf]))
    task = Task(
        features=_as_pytree(features, "features"),
        reward=None if reward is None else _as_pytree(reward, "reward"),
        terminal=None if terminal is None else _as_pytree(terminal, "terminal"),
        states=states,
        actions=actions,
        action_range=limits,
        discount=checked_discount(discount),
        offsets=_standard_points(noise_points, noise) * noise[None],
        reward_range=rewards,
        reward_noise=checked_number(reward_noise, "reward_noise", AT_LEAST_ZERO),
        optimistic=checked_number(optimistic, "optimistic", AT_LEAST_ZERO) > 0,
    )
    _require_plannable(len(states) * len(actions) * len(task.offsets))
    inputs = jax.eval_shape(lambda task: task.inputs(*task.pairs()), task)
    if inputs.ndim != 2:
        raise InputError(f"features must return one vector, not shape {inputs.shape[1:]}")

    options = {"alpha1": alpha1, "alpha2": alpha2, "epsilon": epsilon, "delta": delta}
    options |= {"input_bound": feature_bound, "parameter_bound": parameter_bound, "margin": margin}
    if learner is None:
        learner = _default_learner(task, inputs.shape[1], noise, options)
    elif any(value is not None for value in options.values()):
        raise InputError("a learner brings its own thresholds and bounds: leave them out")
    shape = jax.eval_shape(lambda learner, rows: learner.predict(rows), learner, inputs).prediction.shape[1:]
    if shape != (size + (reward is None),):
        raise InputError(
            f"the learner's outputs have shape {shape}, but it needs one for each of the {size} state "
            f"coordinates{' and one for the reward' * (reward is None)}"
        )
    if planner is None and lipschitz is not None:
        planner = lipschitz_planner(lipschitz)
    elif planner is None or lipschitz is not None:
        raise InputError("give either lipschitz, for the NP-ALP planner, or a planner")
    model = Model(settings=task, learner=learner)
    _require_planner_pairs(model)
    return _first_plan(model, planner, seed)


def for_domain(domain: LinearlyParameterized, *, learn_reward: bool = False, **arguments: Any) -> Agent:
    """Call `rmax` with what the paper lets an agent know of a domain, and a grid of states.

    Of M it is told only a bound on the rows' norms: twice the largest. `arguments` replace any of this.

    domain: a `LinearlyParameterized` one. learn_reward: do not tell the agent the reward function.

    >>> domain = npalp.domains.LinearQuadratic()
    >>> states = npalp.kwik.grid(domain.state_range, 3)
    >>> agent = npalp.kwik.for_domain(domain, states=states, alpha1=0.5, alpha2=0.5)
    >>> agent.act([0.5, 0.0]).shape
    (1,)
    """
    if not isinstance(domain, LinearlyParameterized):
        raise InputError(f"{type(domain).__name__} has no features: give your own to kwik.rmax")
    described: Any = domain
    defaults = {
        "features": Partial(type(domain).features, domain),
        "reward": None if learn_reward else Partial(type(domain).reward, domain),
        "discount": domain.discount,
        "noise": described.noise,
    }
    if "states" not in arguments:
        defaults["states"] = grid(described.state_range, domain.planning_points)
    if "actions" not in arguments:
        defaults["action_range"] = described.action_range
    if "learner" not in arguments:
        defaults["parameter_bound"] = 2 * jnp.linalg.norm(as_float(described.matrix), axis=1).max()
    if "planner" not in arguments:
        defaults["lipschitz"] = domain.lipschitz
    return rmax(**defaults | arguments)


def grid(box: Box | Array, points: int) -> Array:
    """Return the rows [points^d, d] of an even grid over a box (low, high).

    >>> npalp.kwik.grid(([0.0, 0.0], [1.0, 2.0]), 2).tolist()
    [[0.0, 0.0], [0.0, 2.0], [1.0, 0.0], [1.0, 2.0]]
    """
    low, high = _checked_box(box, "the grid's box").reshape(2, 1, -1)
    _require_plannable(positive_count(points, "points") ** low.size)
    shares = np.meshgrid(*[np.linspace(0, 1, points)] * low.size, indexing="ij")
    share = as_float(np.stack(shares, axis=-1).reshape(-1, low.size))
    return namespace(low).clip(low + share * (high - low), low, high)


def _first_plan(model: Model, planner: Planner, seed: ArrayLike) -> Agent:
    model, planner = jax.device_put((model, planner))
    if isinstance(planner, LipschitzPlanner):
        planner = planner.blank(model)
    key, zero = jax.random.key_data(jax.random.key(seed)), jnp.int32(0)
    return Agent(model=model, planner=planned(planner, model), key=key, steps=zero, unknowns=zero)


def _default_learner(task: Task, features: int, noise: Array, options: Any) -> MarginLearner:
    if options["parameter_bound"] is None:
        raise InputError(
            "give parameter_bound, the most that the norm of a row of M, or of the reward's weights, may be"
        )
    learn_reward = task.reward is None
    if options["epsilon"] is not None:
        if not is_traced(noise) and not np.all(noise):
            raise InputError(
                "epsilon needs noise above 0 in every coordinate: give alpha1 and alpha2 instead"
            )
        epsilon = checked_number(options["epsilon"], "epsilon", POSITIVE)
        span = task.reward_range[1] - task.reward_range[0]
        every_noise = namespace(noise, task.reward_noise).append(noise, task.reward_noise)
        options = options | {
            "epsilon": split_epsilon(epsilon, task.discount, noise, span, learn_reward),
            "noise": every_noise if learn_reward else noise,
        }
    margin = options.pop("margin")
    margin = checked_number(MARGIN if margin is None else margin, "margin", _AT_LEAST_ONE)
    learner = regression.start(features, len(noise) + learn_reward, **options)
    tighter = {
        name: value / margin
        for name in ("alpha1", "alpha2", "epsilon")  # both thresholds are proportional to epsilon
        if (value := getattr(learner.settings, name)) is not None
    }
    settings = dataclasses.replace(learner.settings, **tighter)
    return MarginLearner(settings=margin, inner=dataclasses.replace(learner, settings=settings))


def _checked_actions(actions: ArrayInput | None, action_range: Box | None) -> tuple[Array, Array | None]:
    if action_range is None:
        if actions is None:
            raise InputError("give actions, action_range, or both")
        actions = _rows(as_array(actions, "actions"), "actions")
        return actions.astype(jax.dtypes.canonicalize_dtype(actions.dtype)), None
    limits = _checked_box(action_range, "action_range")
    if actions is None:
        return grid(limits, 3).reshape(-1, *limits.shape[1:]), limits
    actions = _rows(as_float(as_array(actions, "actions")), "actions")
    if actions.shape[1:] != limits.shape[1:]:
        raise InputError(
            f"an action has shape {actions.shape[1:]}, but action_range's have {limits.shape[1:]}"
        )
    if not is_traced(actions, limits) and ((actions < limits[:1]) | (actions > limits[1:])).any():
        raise InputError("some of the actions lie outside action_range")
    return actions, limits


def _checked_box(box: Box | Array, name: str) -> Array:
    limits = as_float(as_array(box, name))
    if limits.shape[:1] != (2,) or not limits.size:
        raise InputError(f"{name} must be a pair (low, high), not shape {limits.shape}")
    if not is_traced(limits) and not (np.isfinite(limits).all() and np.all(np.diff(limits, axis=0) >= 0)):
        raise InputError(f"{name} must be finite, with low at most high, not {limits.tolist()}")
    return limits


def _rows(array: Array, name: str) -> Array:
    if not array.ndim or not array.size:
        raise InputError(f"{name} must have at least one row, not shape {array.shape}")
    if not is_traced(array):
        require_finite(array, name)
    return array


def _standard_points(points: ArrayInput | None, noise: Array) -> Array:
    size = len(noise)
    if points is not None:
        points = _rows(as_float(as_array(points, "noise_points")), "noise_points")
        if points.shape[1:] != (size,):
            raise InputError(f"noise_points must have shape (points, {size}), not {points.shape}")
        return points
    if not is_traced(noise) and not np.any(noise):
        return as_float(np.zeros((1, size)))
    return as_float(math.sqrt(size) * np.concatenate([np.eye(size), -np.eye(size)]))


def _as_pytree(function: Any, name: str) -> Partial:
    if not callable(function):
        raise InputError(f"{name} must be a function, not {type(function).__name__}")
    return function if isinstance(function, Partial) else Partial(function)


def _require_plannable(successors: int) -> None:
    if successors > MAX_SUCCESSORS:
        raise InputError(
            f"{successors:,} points are past the planner's limit of {MAX_SUCCESSORS:,}: give it a random "
            "sample of states and actions in place of a grid"
        )


def _require_planner_pairs(model: Model) -> None:
    """Raise now if the bounds fail on the planner's own pairs. In a trace the plan fails instead."""
    task = model.settings
    states, actions, reward = _planner_pairs(task)
    if is_traced(model, states):
        return
    require_pairs(model, states, actions)
    if reward is not None and not (within := np.asarray(in_range(task, reward))).all():
        row = within.argmin()
        raise InputError(
            f"the reward of state {states[row]} and action {actions[row]} is {reward[row]:g}, but "
            f"reward_range is {task.reward_range}"
        )


@jax.jit
def _planner_pairs(task: Task) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    states, actions = task.pairs()
    return states, actions, None if task.reward is None else as_float(jax.vmap(task.reward)(states, actions))
