"""Equations that every logged state obeys, such as cos^2 + sin^2 = 1, and a step back onto them.

A regression learns nothing about states that break them, so a rollout that drifts off soon means nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import Array, namespace
from npalp_jax._util.pytrees import pytree
from npalp_jax.model.encoding import MAX_WIDTH

EXACT = 1e-7  # the most variance that an equation may leave
ROWS_PER_TERM = 10  # with fewer rows, some equation would hold by chance
DESCENTS = 2  # a step drifts little, so two take out nearly all of it
TINY = 1e-30  # a state that is already on the equations has no curvature to divide by


@pytree
class Invariants:
    """(terms(z) - mean) @ normals = 0, where z is the state over `scale` and the terms are z and z^2."""

    scale: Array  # [d]
    mean: Array  # [2 d]
    normals: Array  # [2 d, equations]

    @classmethod
    def of(cls, centered: Array) -> "Invariants | None":
        states = centered.reshape(len(centered), -1).astype(float)
        if states.shape[1] > MAX_WIDTH or len(states) < 2 * ROWS_PER_TERM * states.shape[1]:
            return None
        deviation = states.std(axis=0)
        scale = np.where(deviation > 0, deviation, 1)
        terms, varies = _terms(states / scale), np.tile(deviation > 0, 2)
        values, vectors = np.linalg.eigh(np.cov(terms.T) + np.diag(1.0 - varies))
        if values[0] > EXACT:
            return None
        return cls(scale=scale, mean=terms.mean(axis=0), normals=vectors[:, values <= EXACT])

    def project(self, centered: jax.Array) -> jax.Array:
        """Move states [n, ...] most of the way back, by steepest descent on the equations' errors."""

        def errors(z: jax.Array) -> jax.Array:
            return (_terms(z) - self.mean[None]) @ self.normals

        z = centered.reshape(len(centered), -1) / self.scale[None]
        for _ in range(DESCENTS):
            error, pull_back = jax.vjp(errors, z)
            (gradient,) = pull_back(error)
            along, curvature = (
                jnp.square(x).sum(axis=1) for x in (gradient, jax.jvp(errors, (z,), (gradient,))[1])
            )
            z -= (along / jnp.maximum(curvature, TINY))[:, None] * gradient
        return (z * self.scale[None]).reshape(centered.shape)


def _terms(z: Array) -> Array:
    return namespace(z).concatenate([z, z**2], axis=1)
