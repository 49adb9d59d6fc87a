"""From a caller's arguments to the program: checks on the host, then assembly on the device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.typing import ArrayLike

from npalp_jax._util.arrays import (
    Array,
    ArrayInput,
    as_array,
    as_float,
    is_traced,
    namespace,
    subtract_then_cast,
    trailing,
    working_dtype,
)
from npalp_jax._util.checks import require_finite
from npalp_jax._util.pytrees import pytree, static
from npalp_jax._util.xla import any_true
from npalp_jax.data.transitions import Transitions, is_distribution
from npalp_jax.envelope import Cones, reusable_layout
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors, averaged, checked_neighbors
from npalp_jax.lp.program import Program
from npalp_jax.lp.status import Status
from npalp_jax.metric import Metric, checked_metric


@pytree
class Problem:
    """Checked arguments, in the working precision."""

    data: Transitions  # states less the metric's centre, rewards less `base_reward`
    base_reward: Array
    action_id: Array | None  # [n] or None: equal for equal actions
    lipschitz: Array
    discount: Array
    metric: Metric
    neighbors: Neighbors
    mesh: Mesh | None = static(None)


def make_problem(
    data: Transitions,
    lipschitz: ArrayInput,
    discount: ArrayLike,
    metric: Metric | None,
    neighbors: int | Neighbors,
    mesh: Mesh | None = None,
) -> Problem:
    """Check the settings of a checked log, and remove large offsets while host data has all its digits."""
    metric = checked_metric(Metric() if metric is None else metric, data.state, data.valid, data.notes.angles)
    neighbors = checked_neighbors(neighbors, data.action)
    successors = metric.centered(data.next_state.reshape(-1, *data.state.shape[1:]))
    base_reward = _base_reward(data)
    centered = Transitions(
        state=metric.centered(data.state),
        action=data.action,
        reward=subtract_then_cast(data.reward, base_reward),
        next_state=successors.reshape(data.next_state.shape),
        terminal=data.terminal,
        valid=data.valid,
        probability=as_float(data.probability),
    )
    if not is_traced(centered):
        for name, rows in (("state", data.valid), ("reward", data.valid), ("next_state", _continues(data))):
            require_finite(getattr(centered, name), f"in {working_dtype()}, {name}", rows)
    return Problem(
        data=centered,
        base_reward=base_reward,
        action_id=action_ids(data) if neighbors.count > 1 and neighbors.discrete else None,
        lipschitz=checked_lipschitz(lipschitz, data),
        discount=checked_discount(discount),
        metric=metric,
        neighbors=neighbors,
        mesh=checked_mesh(mesh),
    )


def checked_mesh(mesh: Mesh | None) -> Mesh | None:
    """Return the mesh with automatic axes, which keep shardings out of the arrays' types."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise InputError(f"mesh must be a jax.sharding.Mesh of devices, as from jax.make_mesh, not {mesh!r}")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def checked_lipschitz(lipschitz: ArrayInput, data: Transitions) -> Array:
    lipschitz = as_float(as_array(lipschitz, "lipschitz"))
    if lipschitz.ndim:
        has_ids = jnp.issubdtype(data.action.dtype, jnp.integer) and data.action.size == len(data.action)
        if lipschitz.ndim > 1 or not lipschitz.size or not has_ids:
            raise InputError(
                f"lipschitz has shape {lipschitz.shape}: give one number, or one per action id if "
                "actions are integers; use jax.vmap to try several"
            )
        if not is_traced(data) and (unknown := _lacks_constant(lipschitz, data)).any():
            row = unknown.argmax()
            action = data.action.flat[row]
            raise InputError(f"lipschitz has {len(lipschitz)} entries, but row {row} has action {action}")
    if not is_traced(lipschitz) and not is_lipschitz(np.asarray(lipschitz)):
        raise InputError(f"lipschitz must be finite and at least 0, not {lipschitz}")
    return lipschitz


def checked_discount(discount: ArrayLike) -> Array:
    discount = as_float(as_array(discount, "discount"))
    if discount.ndim:
        raise InputError(
            f"discount must be one number, not shape {discount.shape}; use jax.vmap to try several"
        )
    if not is_traced(discount) and not _is_discount(np.asarray(discount)):
        raise InputError(f"discount must be in [0, 1), not {discount:g}")
    return discount


def action_ids(data: Transitions) -> Array:
    """Number the distinct actions in sorted order, and return each row's number."""
    action = data.action.reshape(len(data.action), -1)
    xp = namespace(action, data.valid)
    action = xp.where(data.valid[:, None], action, xp.asarray(action)[data.valid.argmax()][None])
    if xp is np:
        return np.unique(action, axis=0, return_inverse=True)[1].reshape(-1).astype(np.int32)
    ids = jnp.unique(lax.stop_gradient(action), axis=0, return_inverse=True, size=len(action))[1]
    return ids.reshape(-1).astype(jnp.int32)


def action_coordinates(problem: Problem) -> jax.Array:
    """Return the actions as neighbour search takes them: ids [n] if discrete, or else scaled, [n, a]."""
    if problem.neighbors.discrete:
        return jnp.asarray(problem.action_id)
    assert problem.neighbors.action_scale is not None
    action = as_float(problem.data.action).reshape(len(problem.data.valid), -1)
    action = jnp.where(problem.data.valid[:, None] & jnp.isfinite(action), action, 0)
    return action * problem.neighbors.action_scale[None]


def is_lipschitz(lipschitz: Array) -> jax.Array | np.bool_:
    return ((lipschitz >= 0) & (lipschitz < np.inf)).all()


def _lacks_constant(lipschitz: Array, data: Transitions) -> Array:
    """Mark the valid rows whose action id has no entry in a list of constants."""
    action = data.action.reshape(-1)
    return data.valid & ((action < 0) | (action >= len(lipschitz)))


def _is_discount(discount: Array) -> Array:
    return (discount >= 0) & (discount < 1)


def _continues(data: Transitions) -> Array:
    return data.valid[:, None] & ~data.terminal & (data.probability > 0)


def _base_reward(data: Transitions) -> Array:
    """Return the part of the reward that every step earns for ever. It shifts all values alike."""
    xp = namespace(data.reward, data.valid, data.terminal)
    reward = as_float(data.reward if xp is np else lax.stop_gradient(data.reward))
    low, high = xp.where(data.valid, reward, np.inf).min(), xp.where(data.valid, reward, -np.inf).max()
    base = xp.maximum(low, 0) + xp.minimum(high, 0)
    return xp.where((data.terminal & data.valid[:, None]).any() | ~xp.isfinite(base), 0, base)


@jax.jit
def assemble(problem: Problem) -> tuple[Program, jax.Array]:
    """Return the program, and a failed status if an argument is unusable. The program is then all zeros."""
    if problem.mesh is not None:
        # Only the searches are split. The rest is linear in the data, and split sums would round differently.
        problem = lax.with_sharding_constraint(problem, jax.NamedSharding(problem.mesh, jax.P()))
    data, metric, neighbors = problem.data, problem.metric, problem.neighbors
    assert neighbors.action_scale is not None
    size, valid, continues = len(data.state), data.valid, _continues(data)

    def only(rows: Array, array: Array, other: ArrayLike = 0) -> jax.Array:
        return jnp.where(trailing(rows, array.ndim), array, other)

    fields = data.state, data.action, data.reward, only(continues, data.next_state)
    sound = [jnp.isfinite(field).reshape(size, -1).all(axis=1) for field in fields]
    sound_row = functools.reduce(jnp.logical_and, sound, is_distribution(data.probability))
    good_data = valid[valid.argmax()] & ~any_true(valid & ~sound_row)
    good_lipschitz = is_lipschitz(problem.lipschitz)
    if problem.lipschitz.ndim:
        good_lipschitz &= ~_lacks_constant(problem.lipschitz, data).any()
        slope = jnp.asarray(problem.lipschitz).at[data.action.reshape(-1)].get(mode="clip")
    else:
        slope = jnp.broadcast_to(problem.lipschitz, size)

    # Unused rows stand on a valid state, where the metric and its derivative are sure to be defined.
    states = jnp.concatenate([data.state, data.next_state.swapaxes(0, 1).reshape(-1, *data.state.shape[1:])])
    used = jnp.concatenate([valid, continues.T.reshape(-1)]) & good_data
    # One call embeds both, so that a successor equal to a sample is at distance exactly 0.
    points = metric.embed_centered(only(used, states, only(good_data, data.state[valid.argmax()][None])))
    good_metric = ~any_true(~jnp.isfinite(points)) & jnp.isfinite(neighbors.action_scale).all()

    checks = {
        Status.INVALID_DATA: good_data,
        Status.INVALID_LIPSCHITZ: good_lipschitz,
        Status.INVALID_DISCOUNT: _is_discount(problem.discount),
        Status.INVALID_METRIC: good_metric,
    }
    status = jnp.int32(Status.CONVERGED)
    for failure, passed in reversed(checks.items()):
        status = jnp.where(passed, status, failure.value)
    good = status == Status.CONVERGED.value

    points, discount, continues = only(good, points), only(good, problem.discount), continues & good
    probability = only(valid & good, data.probability, 1)
    probability /= probability.sum(axis=1, keepdims=True)
    cones = Cones(
        apex=points[:size],
        height=jnp.where(good, only(valid, data.reward, -jnp.inf), 0),
        slope=only(good, slope),
        norm=metric.norm,
    )
    program = Program(
        cones=cones,
        point=points[size:],
        live=continues.T.reshape(-1),
        weight=discount * only(continues, probability).T,
        successor=None,
        discount=discount,
        layout=reusable_layout(cones.apex, points[size:]),
        mesh=problem.mesh,
    )
    if neighbors.count > 1:
        program = averaged(program, only(good, action_coordinates(problem)), neighbors)
    return program, status
