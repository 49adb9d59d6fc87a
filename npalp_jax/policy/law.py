"""A linear law on the window, with corrections at cones, inside the inputs' limits."""

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.window import Window

FADE = 0.25  # the corrections fade over this last share of the guard's radius


@pytree
class Corrections:
    """A linear correction for each of c cones, blended by the softmax of their heights: gain scheduling."""

    scale: Array  # [d]: with the cones' common slope in it
    apex: Array  # [c, d]
    height: Array  # [c]
    gain: Array  # [c, w + 1, m]: the last row is the constant

    def __call__(self, inputs: Array) -> Array:
        """Take centred windows that end in a 1, [n, w + 1]."""
        xp = namespace(self, inputs)
        point = inputs[:, : len(self.scale)] * self.scale[None]
        score = self.height[None] - xp.sqrt(((point[:, None] - self.apex[None]) ** 2).sum(axis=2) + 1e-6)
        weight = xp.exp(score - score.max(axis=1, keepdims=True))
        each = xp.einsum("nw,cwm->ncm", inputs, self.gain)
        return (weight[:, :, None] * each).sum(axis=1) / weight.sum(axis=1, keepdims=True)


@pytree
class Limits:
    """[m] each. Where a move and a bound disagree, as after a start outside the bounds, the bound wins."""

    low: Array
    high: Array
    max_move: Array  # infinite for none


@pytree
class Law:
    """action = limit((window - center, 1) gain + corrections), in the log's units."""

    center: Array  # [w]
    gain: Array  # [w + 1, m]
    limits: Limits
    corrections: Corrections | None = None

    def step(
        self, window: Window, guard: Guard | None, memory: Array, observation: Array
    ) -> tuple[Array, Array]:
        """Return the actions [n, m] and the next memory. Outside the guard there are no corrections."""
        xp, limits = namespace(self, memory, observation), self.limits
        centered = xp.concatenate([observation, memory], 1) - self.center[None]
        inputs = xp.concatenate([centered, xp.ones_like(centered[:, :1])], 1)
        action = inputs @ xp.asarray(self.gain)
        if self.corrections is not None:
            trust = 1 if guard is None else xp.clip((1 - guard.remoteness(observation)[:, None]) / FADE, 0, 1)
            action += trust * self.corrections(inputs)
        if window.steps:
            last = memory[:, : action.shape[1]]
            action = xp.clip(action, last - limits.max_move[None], last + limits.max_move[None])
        action = xp.clip(action, limits.low[None], limits.high[None])
        return action, window.advanced(memory, observation, action)
