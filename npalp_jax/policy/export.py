"""A policy as an ONNX model, which runs with no Python. docs/deploy.md gives its inputs and outputs."""

import json
import math
import os
from typing import Any

import numpy as np

from npalp_jax._util.storage import atomic_write
from npalp_jax.errors import InputError
from npalp_jax.policy import onnx_law
from npalp_jax.policy.policy import Policy

try:
    import onnx
    from onnx import helper, numpy_helper
except ImportError as error:
    raise InputError("ONNX is not installed: install it, or this package's onnx extra") from error

OPSET, IR_VERSION = 17, 8  # old enough for runtimes from 2022
MAX_BYTES = 2**31 - 2**20  # of one protocol buffer
MOST_ROUNDING = 1e-5  # of the states' spread, that float32 may cost before the input becomes float64


def export_onnx(policy: Policy, path: str | os.PathLike[str], *, dtype: Any = None) -> np.dtype:
    """Write a policy as an ONNX model from `state` to `action`, `value` and `outside`.

    Args:
        policy: one with history also gets the input `memory` and the output `next_memory`.
        path: the file, which is written atomically.
        dtype: of the inputs. By default float32, or float64 if the policy is or if its states have an offset
            too large for float32.

    Returns:
        The inputs' dtype.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> npalp.export_onnx(npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1), "policy.onnx")
    dtype('float32')
    """
    policy.require_solved()
    if dtype not in (None, "float32", "float64", np.float32, np.float64):
        raise InputError(f"dtype must be float32 or float64, not {dtype!r}")
    dtype = _needed_dtype(policy) if dtype is None else np.dtype(dtype)
    model = _model(policy, dtype)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    return dtype


def _needed_dtype(policy: Policy) -> np.dtype:
    states = np.asarray(policy.centered_state)[np.asarray(policy.valid)]
    spread = np.ptp(states.reshape(len(states), -1), axis=0)
    center = policy.metric.host_center(len(spread))
    coarse = (spread > 0) & (np.finfo(np.float32).eps * abs(center) > MOST_ROUNDING * spread)
    return np.dtype(np.float64 if coarse.any() else states.dtype)


class _Graph:
    """Collects nodes. An operand is the name of an earlier result, or an array to keep as a constant."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, kind: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"{self.prefix}{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, list(map(self._named, operands)), [name], **attributes))
        return name

    def _named(self, operand: Any) -> str:
        if isinstance(operand, str):
            return operand
        name = f"{self.prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(operand), name))
        return name

    def finish(self, inputs: list[Any], outputs: list[Any]) -> onnx.GraphProto:
        return helper.make_graph(self.nodes, self.prefix + "policy", inputs, outputs, self.constants)


def _tensor(name: str, dtype: Any, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _model(policy: Policy, dtype: np.dtype) -> onnx.ModelProto:
    present = np.asarray(policy.cones.height) > -np.inf
    cones = policy.cones.apex, policy.cones.height, policy.cones.slope
    apex, height, slope = (np.asarray(field, dtype)[present] for field in cones)
    action = np.asarray(policy.action)[present]
    action = action if action.dtype.kind in "biuf" else action.astype(np.float32)
    if apex.nbytes + 2 * height.nbytes + action.nbytes > MAX_BYTES:
        raise InputError("the policy is over ONNX's limit of 2 GiB: sparsify it, or fit fewer rows")

    graph, width = _Graph(""), math.prod(policy.state_shape)
    window, law, inputs, windows = (
        policy.window,
        policy.law,
        [_tensor("state", dtype, "batch", width)],
        "state",
    )
    if window is not None and window.steps:
        inputs.append(_tensor("memory", dtype, "batch", window.memory_size))
        memory = onnx_law.started_memory(graph, window, dtype)
        windows = graph("Concat", "state", memory, axis=1)
    cone_width = policy.centered_state[0].size
    points = policy.metric.to_onnx(graph, "state" if law else windows, cone_width, dtype)
    # One state at a time, so that memory does not grow with the batch.
    body = _best_cone(apex, height, slope, policy.metric.norm)
    scan = helper.make_node("Scan", [points], ["winner", "top"], body=body, num_scan_inputs=1)
    graph.nodes.append(scan)
    value = graph("Add", "top", np.asarray(policy.offset, dtype))
    # As `Policy.act` does in a trace, answer a state that is not finite with no logged action.
    total = graph("ReduceSum", graph("Sub", "state", "state"), np.array([1]), keepdims=0)
    value = graph("Add", value, graph("Add", total, graph("Sub", value, value)), name="value")
    winner = graph("Where", graph("IsNaN", value), np.int64(len(action)), "winner")
    remote, shape = onnx_law.remoteness(graph, policy.calibrated_guard, dtype), action.shape[1:]
    if law is None:
        table = np.concatenate([action, np.full_like(action[:1], _no_action(action.dtype))])
        graph("Gather", table, winner, name="action")
    else:
        last = graph("Gather", memory, np.arange(action[0].size), axis=1) if policy.history else None
        numbers = onnx_law.law_action(graph, law, windows, last, remote, dtype)
        numbers = graph("Add", numbers, graph("Unsqueeze", graph("Sub", value, value), np.array([1])))
        graph("Reshape", numbers, np.array([-1, *shape]), name="action")
    action_dtype = action.dtype if law is None else dtype
    outputs = [_tensor("action", action_dtype, "batch", *shape), _tensor("value", dtype, "batch")]
    notes = policy.notes
    if notes.action_labels and action.dtype.kind in "iu" and action.size == len(action):
        labels = dict(enumerate(notes.action_labels))
        texts = np.array([labels.get(id, "") for id in [*action.reshape(-1).tolist(), -1]], object)
        outputs.append(_tensor(graph("Gather", texts, winner, name="label"), object, "batch"))
    inside = graph(
        "LessOrEqual", graph("Add", graph("Squeeze", remote, np.array([1])), total), np.asarray(1, dtype)
    )
    outputs.append(_tensor(graph("Not", inside, name="outside"), bool, "batch"))
    if window is not None and window.steps:
        flat = graph("Reshape", "action", np.array([-1, action[0].size]))
        numbers = graph("Cast", flat, to=helper.np_dtype_to_tensor_dtype(dtype))
        outputs.append(
            _tensor(onnx_law.next_memory(graph, window, windows, numbers), dtype, "batch", window.memory_size)
        )

    model = helper.make_model(
        graph.finish(inputs, outputs),
        producer_name="npalp_jax",
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    described = ("state_names", "action_names", "action_labels")
    helper.set_model_props(model, {name: json.dumps(getattr(notes, name)) for name in described})
    return model


def _no_action(dtype: np.dtype) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return np.nan if dtype.kind == "f" else True


def _best_cone(apex: np.ndarray, height: np.ndarray, slope: np.ndarray, norm: float) -> onnx.GraphProto:
    """Return the graph from one embedded state to its highest cone and that cone's height there."""
    graph = _Graph("cone_")
    gap = graph("Sub", np.ascontiguousarray(apex.T), graph("Unsqueeze", "point", np.array([1])))
    if norm == math.inf:
        distance = graph("ReduceMax", graph("Abs", gap), axes=[0], keepdims=0)
    else:
        terms = graph("Mul", gap, gap) if norm == 2 else graph("Abs", gap)
        distance = graph("ReduceSum", terms, np.array([0]), keepdims=0)
        distance = graph("Sqrt", distance) if norm == 2 else distance
    score = graph("Sub", height, graph("Mul", slope, distance))
    best = graph("ArgMax", score, keepdims=0)
    outputs = [_tensor(best, np.int64), _tensor(graph("Gather", score, best), apex.dtype)]
    return graph.finish([_tensor("point", apex.dtype, apex.shape[1])], outputs)
