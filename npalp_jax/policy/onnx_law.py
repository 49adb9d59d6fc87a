"""The ONNX nodes of a policy's window, guard and linear law. Each mirrors the class that it is named for."""

import numpy as np

from npalp_jax.metric import Metric
from npalp_jax.metric.embeddings import AddNode
from npalp_jax.policy.guard import Guard
from npalp_jax.policy.law import FADE, Corrections, Law
from npalp_jax.policy.window import Window, window_columns

_ROWS, _LAST = np.array([1]), np.array([2])  # axes


def started_memory(add: AddNode, window: Window, dtype: np.dtype) -> str:
    """Fill the NaN in `memory` as `Window.start` would, from its latest action if that is a number."""
    (d, m), usual = window.widths, np.asarray(window.usual_action, dtype)
    latest = add("Gather", "memory", np.arange(m), axis=1)
    guess = add("Add", add("MatMul", "state", usual[:-1]), usual[-1])
    rest = add("Concat", add("Where", add("IsNaN", latest), guess, latest), "state", axis=1)
    places = np.r_[np.tile(np.arange(m), window.steps), np.tile(m + np.arange(d), window.steps)]
    return add("Where", add("IsNaN", "memory"), add("Gather", rest, places, axis=1), "memory")


def next_memory(add: AddNode, window: Window, windows: str, action: str) -> str:
    seen, acted = window_columns(*window.widths, window.steps)
    places = np.r_[
        seen.size + acted.size + np.arange(window.widths[1]), acted[:-1].ravel(), seen[:-1].ravel()
    ]
    return add("Gather", add("Concat", windows, action, axis=1), places, axis=1, name="next_memory")


def remoteness(add: AddNode, guard: Guard, dtype: np.dtype) -> str:
    """Return [batch, 1]."""
    points = np.asarray(guard.points, dtype)
    metric = Metric(center=guard.center, weight=guard.scale, angles=guard.angles)
    point = metric.to_onnx(add, "state", len(guard.center), dtype)
    apart = add("Sub", (points**2).sum(axis=1), add("MatMul", point, np.ascontiguousarray(2 * points.T)))
    squared = add("Add", add("ReduceMin", apart, axes=[1]), add("ReduceSumSquare", point, axes=[1]))
    return add("Div", add("Sqrt", add("Abs", squared)), np.asarray(guard.radius, dtype))


def law_action(add: AddNode, law: Law, windows: str, last: str | None, remote: str, dtype: np.dtype) -> str:
    """Return [batch, m]. `last` is the action before, if the policy remembers it."""
    centered, gain = add("Sub", windows, np.asarray(law.center, dtype)), np.asarray(law.gain, dtype)
    action = add("Add", add("MatMul", centered, gain[:-1]), gain[-1])
    low, high, move = (np.asarray(field, dtype) for field in vars(law.limits).values())
    if law.corrections is not None:
        zero, one, fade = (np.asarray(number, dtype) for number in (0, 1, FADE))
        trust = _clipped(add, add("Div", add("Sub", one, remote), fade), zero, one)
        action = add("Add", action, add("Mul", trust, _corrections(add, law.corrections, centered, dtype)))
    if last is not None:
        action = _clipped(add, action, add("Sub", last, move), add("Add", last, move))
    return _clipped(add, action, low, high)


def _clipped(add: AddNode, values: str, low: str | np.ndarray, high: str | np.ndarray) -> str:
    return add("Min", add("Max", values, low), high)


def _corrections(add: AddNode, corrections: Corrections, centered: str, dtype: np.dtype) -> str:
    scale, apex, height, gain = (np.asarray(field, dtype) for field in vars(corrections).values())
    cones, _, m = gain.shape
    point = add("Unsqueeze", add("Mul", add("Gather", centered, np.arange(len(scale)), axis=1), scale), _ROWS)
    squared = add("ReduceSumSquare", add("Sub", point, apex), axes=[2], keepdims=0)
    weight = add(
        "Softmax", add("Sub", height, add("Sqrt", add("Add", squared, np.asarray(1e-6, dtype)))), axis=1
    )
    flat = gain.transpose(1, 0, 2).reshape(-1, cones * m)
    each = add("Reshape", add("Add", add("MatMul", centered, flat[:-1]), flat[-1]), np.array([-1, cones, m]))
    return add("ReduceSum", add("Mul", add("Unsqueeze", weight, _LAST), each), _ROWS, keepdims=0)
