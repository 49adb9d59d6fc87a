"""Algorithm 1 over a whole stream."""

import dataclasses
import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.arrays import ArrayInput, trailing
from npalp_jax._util.batching import sequential_vmap
from npalp_jax._util.pytrees import pytree
from npalp_jax._util.xla import varying_like
from npalp_jax.kwik import regression
from npalp_jax.kwik.regression import Learner, Prediction
from npalp_jax.kwik.settings import Options

BLOCK = 128  # inputs tested at once


@pytree
class Trace(Prediction):
    """What the learner predicted at each input, before it saw that output, and the learner at the end.

    Here `prediction` is 0 wherever the input was not `known`.

    >>> trace = npalp.kwik.regress([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5)
    >>> np.allclose(trace.prediction, [0, 0, 0, 0.5]), int(trace.learner.count)
    (True, 3)
    """

    learner: Learner


def regress(
    inputs: ArrayInput,
    outputs: ArrayInput,
    *,
    learner: Learner | None = None,
    valid: ArrayInput | None = None,
    **options: Unpack[Options],
) -> Trace:
    """Run Algorithm 1 over inputs [rows, n] and outputs [rows] or [rows, k]. Composes with jit and vmap.

    Give the settings of a new learner, or a `learner` to go on from. A NaN or a value past its bound raises;
    if it is traced, its row is skipped and marked `rejected`, as are rows that are not `valid`.

    >>> npalp.kwik.regress([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5).known.tolist()
    [False, False, False, True]
    """
    return _regress(*regression.checked_rows(learner, inputs, outputs, valid, options))


@jax.jit
def _regress(*arguments: Any) -> Trace:
    return sequential_vmap(_stream)(*arguments)


def _stream(learner: Learner, inputs: jax.Array, outputs: jax.Array, valid: jax.Array) -> Trace:
    scaled, fit = regression.screened(learner.settings, inputs, outputs, valid)
    blocks = jax.tree.map(functools.partial(regression.in_blocks, size=BLOCK), (scaled, outputs, fit))
    learner, predicted = lax.scan(_block, varying_like(learner, (learner, blocks)), blocks)
    predicted = jax.tree.map(lambda field: lax.collapse(field, 0, 2)[: len(inputs)], predicted)
    predicted = dataclasses.replace(
        predicted, prediction=jnp.where(predicted.known[:, None], predicted.prediction, 0)
    )
    return Trace(learner=learner, **vars(regression.shaped(predicted, valid.shape, learner.output_shape)))


class _Block(NamedTuple):
    learner: Learner
    predicted: Prediction  # for the whole block
    unknown: jax.Array  # the index of the next unknown input


class _Run(NamedTuple):
    totals: dict[str, Any]  # the learner's fields that storing changes
    whitened: jax.Array
    q_norm: jax.Array
    row_number: jax.Array
    more: jax.Array


def _block(learner: Learner, block: tuple[jax.Array, ...]) -> tuple[Learner, Prediction]:
    """Only an unknown input changes the learner: test the whole block, skip to the first one, and repeat."""
    scaled, outputs, fit = block
    row_numbers = jnp.arange(len(fit), dtype=jnp.int32)

    def next_unknown(predicted: Prediction, after: ArrayLike) -> jax.Array:
        return jnp.where(fit & ~predicted.known & (row_numbers > after), row_numbers, len(fit)).min()

    def learn(now: _Block) -> _Block:
        learner, predicted, row_number = now
        learner, q_norm, row_number = _store_run(learner, predicted, row_number, scaled, outputs)
        learner, predicted = regression.refitted(learner), dataclasses.replace(predicted, q_norm=q_norm)
        predicted = jax.tree.map(
            lambda new, old: jnp.where(trailing(row_numbers > row_number, new.ndim), new, old),
            regression.assess(learner, scaled, fit),
            predicted,
        )
        return _Block(learner, predicted, next_unknown(predicted, row_number))

    predicted = regression.assess(learner, scaled, fit)
    end = lax.while_loop(
        lambda now: now.unknown < len(fit), learn, _Block(learner, predicted, next_unknown(predicted, -1))
    )
    return end.learner, end.predicted


def _store_run(
    learner: Learner, predicted: Prediction, first: jax.Array, scaled: jax.Array, outputs: jax.Array
) -> tuple[Learner, jax.Array, jax.Array]:
    """Store the unknown input at `first`, and the unknown ones straight after it, with no decomposition.

    An input with v = 0 leaves every other v alone, and changes |q|^2 by Sherman and Morrison's formula.
    Returns the learner, the block's |q|, and the last row stored.
    """
    root = jnp.sqrt(regression.inverse_eigenvalues(learner))
    whitened = regression.product(scaled, learner.eigenvectors) * root[None]
    unknown = ~(predicted.known | predicted.rejected)
    may_follow = jnp.append(unknown[1:] & (predicted.v_norm[:-1] <= regression.rounding()), False)

    def store(run: _Run) -> _Run:
        totals, whitened, q_norm, row_number, _ = run
        now = regression.stored(
            dataclasses.replace(learner, **totals), scaled[row_number], outputs[row_number]
        )
        row, after = whitened[row_number], jnp.minimum(row_number + 1, len(scaled) - 1)
        stretch = jnp.sqrt(1 + (row**2).sum())
        overlap = (whitened * row[None]).sum(axis=1) / (stretch * (stretch + 1))
        whitened -= overlap[:, None] * row[None]
        norm = jnp.linalg.norm(whitened[after])
        more = may_follow[row_number] & ~regression.is_known(now, norm, predicted.v_norm[after])
        q_norm = q_norm.at[after].set(jnp.where(more, norm, q_norm[after]))
        return _Run(_totals(now), whitened, q_norm, row_number + 1, more)

    start = varying_like(
        _Run(_totals(learner), whitened, predicted.q_norm, first, jnp.bool_(True)), predicted
    )
    end = lax.while_loop(lambda run: run.more, store, start)
    return dataclasses.replace(learner, **end.totals), end.q_norm, end.row_number - 1


def _totals(learner: Learner) -> dict[str, Any]:
    return {"count": learner.count, "sums": learner.sums, "excess": learner.excess}
