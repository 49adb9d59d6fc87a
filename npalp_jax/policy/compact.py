"""Make a policy that was solved inside a trace as cheap to act with as a sparsified one."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from npalp_jax._util.arrays import Array, is_traced
from npalp_jax._util.batching import in_any_lane
from npalp_jax._util.pytrees import pytree
from npalp_jax.policy.acting import Actor, Memory, Observation
from npalp_jax.policy.policy import Policy

# A trace fixes shapes, so the basic samples get room for this share of the rows.
ROOM, MIN_ROOM = 1 / 12, 64


@pytree
class _Compact:
    overflows: jax.Array  # the basic samples did not fit in `packed`
    whole: Policy
    packed: Policy

    def start(self, observation: Observation) -> Memory:
        return self.whole.start(observation)

    def step(self, memory: Memory, observation: Observation) -> tuple[Array, Memory]:
        return lax.cond(self.overflows, self.whole.step, self.packed.step, memory, observation)


def compacted(policy: Policy, queries: int) -> Actor:
    """Return what acts as the policy does, made ready for this many steps."""
    rows = policy.row.shape[-1]
    room = max(MIN_ROOM, 16 * round(rows * ROOM / 16))
    # Finding the basic samples costs about one query per row.
    if not is_traced(policy.cones) or policy.row.ndim > 1 or not 4 * room <= rows <= queries:
        return policy
    basic = policy.basic()
    cones = policy.cones.with_height(jnp.where(basic, policy.cones.height, -jnp.inf))
    (kept,) = jnp.nonzero(basic, size=room, fill_value=basic.argmax())
    few, row, action = jax.tree.map(
        lambda field: jnp.asarray(field)[kept], (cones, policy.row, policy.action)
    )
    return _Compact(
        overflows=in_any_lane(basic.sum() > room),
        whole=dataclasses.replace(policy, cones=cones),
        packed=dataclasses.replace(policy, cones=few, row=row, action=action),
    )
