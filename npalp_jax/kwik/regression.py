"""KWIK linear regression (Strehl and Littman's Algorithm 1) on a state of fixed size.

Axis letters: n features, k outputs. The learner keeps X'X and X'y for inputs scaled to norm 1.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from npalp_jax._util.arrays import Array, ArrayInput, SameArray, as_array, as_float, is_traced, working_dtype
from npalp_jax._util.checks import positive_count, require_finite
from npalp_jax._util.padding import pad_rows
from npalp_jax._util.pytrees import pytree, static
from npalp_jax._util.xla import varying_like
from npalp_jax.data.transitions import require_flags
from npalp_jax.errors import InputError
from npalp_jax.kwik.settings import Options, Settings, checked_settings

MAX_FEATURES = 8192  # the state holds three n-by-n matrices
MAX_OUTPUT = 1e18  # sums of larger outputs could overflow float32
NORM_TOLERANCE = 1e-5  # lets inputs through that were normalised in float32
ROUNDINGS = 8  # an eigenvalue is trusted to this many roundings of the largest one
MAX_NEWTON_STEPS = 100
ROWS_PER_SUM = 64  # few enough for a plain sum to stay within those roundings


@pytree
class Prediction:
    """A learner's answer. Each field leads with the batch axes of the inputs.

    prediction: [...] or [..., k]; only a guess where it is not `known`.
    known: `q_norm` and `v_norm` are within the thresholds. rejected: a NaN, or a value past its bound.

    >>> learner = npalp.kwik.fit([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5)
    >>> seen = npalp.kwik.predict(learner, np.eye(2))
    >>> seen.known.tolist(), seen.v_norm.tolist()
    ([True, False], [0.0, 1.0])
    """

    prediction: jax.Array  # [...] or [..., k]. Where not `known`, the fit's guess, with no guarantee
    known: jax.Array
    q_norm: jax.Array  # |q|: the noise that reaches the prediction through directions seen often
    v_norm: jax.Array  # |v|: the part of the input in directions seen too little
    rejected: jax.Array  # a NaN, or a value past its bound. Then prediction is 0 and both norms are 1


@pytree
class Learner:
    """Algorithm 1's state. `start` and `fit` make one.

    theta: the fitted parameters, [n] or [n, k]. count: the rows stored. thresholds: alpha1 and alpha2.

    >>> learner = npalp.kwik.fit([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5)
    >>> int(learner.count), np.allclose(learner.theta, [0.5, 0])
    (4, True)
    """

    settings: Settings
    count: jax.Array  # rows stored: in a stream, the unknowns so far
    sums: jax.Array  # [n, n + k]: X'X beside X'y
    excess: jax.Array  # [n, n + k]: what rounding has added to `sums`
    eigenvalues: jax.Array  # [n]: of X'X; those at rounding level are 0
    eigenvectors: jax.Array  # [n, n]: in columns
    weights: Array  # [n, k]: the fit, for scaled inputs
    output_shape: tuple[int, ...] = static()

    @property
    def theta(self) -> Array:
        """The fitted parameters, [n] or [n, k]."""
        theta = self.weights / self.settings.input_bound[..., None, None]
        return theta if self.output_shape else theta[..., 0]

    @property
    def thresholds(self) -> tuple[Array, Array]:
        """alpha1 and alpha2 for the next input."""
        return self.settings.thresholds(len(self.weights), as_float(self.count))

    def predict(self, inputs: ArrayInput) -> Prediction:
        """See `kwik.predict`."""
        return predict(self, inputs)

    def update(self, input: ArrayInput, output: ArrayInput) -> tuple["Learner", Prediction]:
        """See `kwik.update`."""
        return update(self, input, output)


def start(features: int, outputs: int | None = None, **options: Unpack[Options]) -> Learner:
    """Make a learner that has seen nothing. Outputs are single numbers, or vectors of length `outputs`.

    Args:
        features: n, the length of an input.
        alpha1, alpha2: the most that |q| and |v| may be at a known input.
        epsilon, delta: in their place. Known predictions are within epsilon, with probability 1 - delta.
        noise: the noise's sub-Gaussian scale, for use with epsilon.
        input_bound, parameter_bound, output_bound: the most that |x|, |theta| and |y| may be.

    >>> learner = npalp.kwik.start(2, alpha1=0.6, alpha2=0.5)
    >>> bool(learner.predict([1.0, 0.0]).known)
    False
    """
    n, k = positive_count(features, "features"), 1 if outputs is None else positive_count(outputs, "outputs")
    if n > MAX_FEATURES:
        raise InputError(f"{n:,} features are past the limit of {MAX_FEATURES:,}")
    dtype = working_dtype()
    blank = {
        "count": np.int32(0),
        "sums": np.zeros((n, n + k), dtype),
        "excess": np.zeros((n, n + k), dtype),
        "eigenvalues": np.zeros(n, dtype),
        "eigenvectors": np.eye(n, dtype=dtype),
        "weights": np.zeros((n, k), dtype),
    }
    shape = () if outputs is None else (k,)
    return Learner(settings=checked_settings(options, k), output_shape=shape, **blank)  # type: ignore[arg-type]


def predict(learner: Learner, inputs: ArrayInput) -> Prediction:
    """Predict at one input [n], or at inputs with any leading batch axes.

    A NaN or an input past `input_bound` raises; if it is traced, it is marked `rejected`.

    >>> learner = npalp.kwik.fit([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5)
    >>> npalp.kwik.predict(learner, np.eye(2)).known.tolist()
    [True, False]
    """
    return _predict(learner, checked_inputs(learner, inputs))


def update(learner: Learner, input: ArrayInput, output: ArrayInput) -> tuple[Learner, Prediction]:
    """Take one step of Algorithm 1: predict, and store the pair if the input was unknown.

    Returns the new learner and the prediction made before the output was seen. A rejected pair is not stored.

    >>> learner, before = npalp.kwik.update(npalp.kwik.start(2, alpha1=0.6, alpha2=0.5), [1.0, 0.0], 0.5)
    >>> bool(before.known), int(learner.count)
    (False, 1)
    """
    input = checked_inputs(learner, input)
    if input.ndim != 1:
        raise InputError(f"update takes one input, not shape {input.shape}; kwik.regress takes a stream")
    output = checked_outputs(learner, output, ())
    if not is_traced(learner, input, output):
        # Most inputs are known, and handing a whole learner back costs more than predicting.
        before = _predict(learner, input)
        if not is_traced(before) and before.known:
            return learner, before
    return _update(learner, input, output)


def fit(
    inputs: ArrayInput, outputs: ArrayInput, *, valid: ArrayInput | None = None, **options: Unpack[Options]
) -> Learner:
    """Store every valid row of inputs [rows, n] and outputs [rows] or [rows, k], with one decomposition.

    Rows that are not `valid` may hold anything. A bad valid row raises; if it is traced, it is left out,
    which shows as a `count` below the number of valid rows.

    options: as for `start`.

    >>> learner = npalp.kwik.fit([[1.0, 0.0]] * 4, [0.5] * 4, alpha1=0.6, alpha2=0.5)
    >>> round(float(learner.predict([0.5, 0.0]).prediction), 3)
    0.25
    """
    return _fit(*checked_rows(None, inputs, outputs, valid, options))


def unknown_bound(features: int, outputs: int = 1, **options: Unpack[Options]) -> Array:
    """Return the most unknowns that any stream, however long or hostile, can draw from such a learner.

    The arguments are those of `start`.

    >>> int(npalp.kwik.unknown_bound(2, alpha1=1.0, alpha2=1.0))
    7
    """
    settings = checked_settings(options, positive_count(outputs, "outputs"))
    return settings.unknown_bound(positive_count(features, "features"))


def checked_rows(
    learner: Learner | None,
    inputs: ArrayInput,
    outputs: ArrayInput,
    valid: ArrayInput | None,
    options: Options,
) -> tuple[Learner, Array, Array, Array]:
    """Return the learner, a new one if None, with inputs [rows, n], outputs [rows, k] and `valid` [rows]."""
    inputs, outputs = as_array(inputs, "inputs"), as_array(outputs, "outputs")
    if inputs.ndim != 2 or outputs.ndim not in (1, 2):
        raise InputError(
            f"inputs must have shape (rows, features) and outputs (rows,) or (rows, outputs), not "
            f"{inputs.shape} and {outputs.shape}; use jax.vmap for several streams"
        )
    if learner is None:
        learner = start(inputs.shape[1], *outputs.shape[1:], **options)
    elif options:
        raise InputError(f"a learner keeps the settings it started with: leave out {', '.join(options)}")
    valid = np.ones(len(inputs), bool) if valid is None else as_array(valid, "valid")
    if valid.shape != (len(inputs),):
        raise InputError(f"valid has shape {valid.shape}, but there are {len(inputs)} inputs")
    if not is_traced(valid) and valid.dtype != bool and valid.size:
        require_flags(np.asarray(valid), "valid")
    valid = valid.astype(bool)
    inputs = checked_inputs(learner, inputs, valid)
    return learner, inputs, checked_outputs(learner, outputs, valid.shape, valid), valid


def checked_inputs(learner: Learner, inputs: ArrayInput, valid: ArrayInput = True) -> Array:
    if not isinstance(learner, Learner):
        raise InputError(f"learner must come from kwik.start or kwik.fit, not be a {type(learner).__name__}")
    if learner.weights.ndim != 2:
        raise InputError("this is a batch of learners: use jax.vmap, or pick one with jax.tree.map")
    inputs, features = as_float(as_array(inputs, "inputs")), len(learner.weights)
    if inputs.shape[-1:] != (features,):
        raise InputError(f"inputs have shape {inputs.shape}, but the learner has {features} features")
    if not is_traced(inputs, valid, learner.settings.input_bound):
        host = np.asarray(inputs)
        norm = np.sqrt(np.einsum("...i,...i", host, host))
        _require_within(host, norm, learner.settings.input_bound, valid, "input", "norm")
    return inputs


def checked_outputs(
    learner: Learner, outputs: ArrayInput, batch: tuple[int, ...], valid: ArrayInput = True
) -> Array:
    """Return outputs with their axis of k."""
    outputs = as_float(as_array(outputs, "outputs"))
    if outputs.shape != batch + learner.output_shape:
        raise InputError(f"outputs have shape {outputs.shape}, but must have {batch + learner.output_shape}")
    bound = _output_limit(learner.settings)
    if not is_traced(outputs, valid, bound):
        host = np.asarray(outputs)
        bound = np.reshape(bound, learner.output_shape if np.ndim(bound) else ())
        _require_within(host, abs(host), bound, valid, "output", "size")
    return outputs.reshape(*batch, learner.weights.shape[1])


def _require_within(
    values: np.ndarray, size: np.ndarray, bound: ArrayLike, valid: ArrayInput, name: str, measure: str
) -> None:
    bound, valid = np.asarray(bound), np.asarray(valid)
    bad = (~_within(size, bound).T & valid).T
    if bad.any():
        require_finite(values, f"the {name}", valid)
        index = np.unravel_index(bad.argmax(), bad.shape)
        row = f" in row {index[0]}" if valid.ndim or (name == "input" and index) else ""
        raise InputError(
            f"the {name}{row} has {measure} {size[index]:.7g}, but {name}_bound is "
            f"{np.broadcast_to(bound, size.shape)[index]:g}: raise the bound, or scale the {name}s"
        )


def _within(size: SameArray, bound: Array | float) -> Any:
    return size <= bound * (1 + NORM_TOLERANCE)


def _output_limit(settings: Settings) -> Array | float:
    return MAX_OUTPUT if settings.output_bound is None else settings.output_bound


def screened(
    settings: Settings, inputs: jax.Array, outputs: jax.Array | None = None, valid: ArrayLike = True
) -> tuple[jax.Array, jax.Array]:
    """Return the inputs [rows, n] scaled to norm 1, or zeroed if unfit, and which rows are fit to use."""
    scaled = inputs / settings.input_bound
    fit = valid & settings.usable & _within(jnp.linalg.norm(scaled, axis=1), 1)
    if outputs is not None:
        fit &= _within(abs(outputs), jnp.reshape(_output_limit(settings), (1, -1))).all(axis=1)
    return jnp.where(fit[:, None], scaled, 0), fit


def rounding() -> float:
    return ROUNDINGS * float(np.finfo(working_dtype()).eps)


def inverse_eigenvalues(learner: Learner) -> jax.Array:
    """Return 1 / eigenvalue where that is at least 1, and 0 elsewhere. One unit input lands exactly on 1."""
    eigenvalues = learner.eigenvalues
    return jnp.where(eigenvalues >= 1 - jnp.minimum(rounding() * eigenvalues[-1], 1e-2), 1 / eigenvalues, 0)


def is_known(learner: Learner, q_norm: jax.Array, v_norm: jax.Array) -> jax.Array:
    """Line 5. Repeats of a unit input land exactly on a round threshold."""
    alpha1, alpha2 = learner.thresholds
    return (q_norm <= alpha1 * (1 + rounding())) & (v_norm <= alpha2 * (1 + rounding()))


def assess(learner: Learner, scaled: jax.Array, fit: jax.Array) -> Prediction:
    """Lines 4 to 9 of Algorithm 1, for screened inputs [rows, n]. The prediction is [rows, k]."""
    inverse = inverse_eigenvalues(learner)
    scales = jnp.stack([inverse, (inverse == 0).astype(inverse.dtype)], axis=1)
    q_norm, v_norm = jnp.sqrt(product(product(scaled, learner.eigenvectors) ** 2, scales)).T
    prediction, bound = product(scaled, learner.weights), learner.settings.output_bound
    if bound is not None:
        prediction = jnp.clip(prediction, -bound[None], bound[None])
    return Prediction(
        prediction=jnp.where(fit[:, None], prediction, 0),
        known=fit & is_known(learner, q_norm, v_norm),
        q_norm=jnp.where(fit, q_norm, 1),
        v_norm=jnp.where(fit, v_norm, 1),
        rejected=~fit,
    )


def shaped(result: Prediction, batch: tuple[int, ...], output_shape: tuple[int, ...]) -> Prediction:
    """Turn `assess`'s rows into the caller's batch axes and shape of output."""
    flags = {name: field.reshape(batch) for name, field in vars(result).items() if name != "prediction"}
    return Prediction(prediction=result.prediction.reshape(batch + output_shape), **flags)


def stored(learner: Learner, scaled: jax.Array, output: jax.Array) -> Learner:
    """Lines 11 and 12: append one screened input [n] and its output [k]. `refitted` must follow."""
    return _added(learner, scaled[:, None] * jnp.concatenate([scaled, output])[None], 1)


def product(left: ArrayLike, right: ArrayLike) -> jax.Array:
    # Lower precision, the default on GPUs and TPUs, would swamp the small eigenvalues.
    return jnp.matmul(left, right, precision="highest")


@jax.jit
def _predict(learner: Learner, inputs: jax.Array) -> Prediction:
    batch = inputs.shape[:-1]
    rows = inputs.reshape(math.prod(batch), inputs.shape[-1])
    return shaped(assess(learner, *screened(learner.settings, rows)), batch, learner.output_shape)


@jax.jit
def _update(learner: Learner, input: jax.Array, output: jax.Array) -> tuple[Learner, Prediction]:
    scaled, fit = screened(learner.settings, input[None], output[None])
    before = shaped(assess(learner, scaled, fit), (), learner.output_shape)
    learner = varying_like(learner, (learner, input, output))
    learner = lax.cond(
        before.known | before.rejected, lambda: learner, lambda: refitted(stored(learner, scaled[0], output))
    )
    return learner, before


@jax.jit
def _fit(learner: Learner, inputs: jax.Array, outputs: jax.Array, valid: jax.Array) -> Learner:
    scaled, fit = screened(learner.settings, inputs, outputs, valid)
    rows = jnp.concatenate([scaled, jnp.where(fit[:, None], outputs, 0)], axis=1)

    def add_block(learner: Learner, block: tuple[jax.Array, jax.Array]) -> tuple[Learner, None]:
        rows, used = block
        return _added(learner, product(rows[:, : inputs.shape[1]].T, rows), used.sum(dtype=jnp.int32)), None

    blocks = in_blocks(rows, ROWS_PER_SUM), in_blocks(fit, ROWS_PER_SUM)
    return refitted(lax.scan(add_block, varying_like(learner, rows), blocks)[0])


def in_blocks(rows: jax.Array, size: int) -> jax.Array:
    """Pad with zeros to whole blocks, and lead with the axes [blocks, size]."""
    blocks = -(-len(rows) // size)
    return pad_rows(rows, blocks * size).reshape(blocks, size, *rows.shape[1:])


def _added(learner: Learner, term: jax.Array, rows: ArrayLike) -> Learner:
    """Kahan's sum. A plain float32 one drifts, and gives unseen directions eigenvalues above 1."""
    term = term - learner.excess
    sums = learner.sums + term
    return dataclasses.replace(
        learner, count=learner.count + rows, sums=sums, excess=(sums - learner.sums) - term
    )


def refitted(learner: Learner) -> Learner:
    """Bring the decomposition and the fit up to date with the sums."""
    gram, moment = jnp.split(learner.sums, [len(learner.sums)], axis=1)
    vectors, values = lax.linalg.eigh(gram, symmetrize_input=False)
    values = jnp.where(values > rounding() * values[-1], values, 0)
    weight_bound = learner.settings.weight_bound[None]
    weights = weight_bound * product(
        vectors, _within_unit_ball(values, product(vectors.T, moment) / weight_bound)
    )
    return dataclasses.replace(learner, eigenvalues=values, eigenvectors=vectors, weights=weights)


class _Newton(NamedTuple):
    nu: jax.Array  # [k]
    unfinished: jax.Array
    steps: jax.Array


def _within_unit_ball(eigenvalues: jax.Array, moment: jax.Array) -> jax.Array:
    """Line 6 in the eigenbasis: moment [n, k] / (eigenvalue + nu), for the least nu >= 0 with norm <= 1.

    1 / norm is concave in nu, so Newton's method climbs from below to the root and never passes it.
    """
    present = eigenvalues[:, None] > 0
    moment, eigenvalues = jnp.where(present, moment, 0), jnp.where(present, eigenvalues[:, None], 1)

    def newton(now: _Newton) -> _Newton:
        nu, _, steps = now
        shifted = eigenvalues + nu[None]
        squares = (moment / shifted) ** 2
        square = squares.sum(axis=0)
        over = jnp.sqrt(square) - 1
        step = jnp.where(over > 0, over * square / (squares / shifted).sum(axis=0), 0)
        return _Newton(nu + step, (over > rounding()).any() & (steps < MAX_NEWTON_STEPS), steps + 1)

    least = jnp.maximum((abs(moment) - eigenvalues).max(axis=0), 0)  # no single coordinate may pass 1
    first = varying_like(_Newton(least, jnp.bool_(True), jnp.int32(0)), least)
    nu = lax.while_loop(lambda now: now.unfinished, newton, first).nu
    return moment / (eigenvalues + nu[None])
