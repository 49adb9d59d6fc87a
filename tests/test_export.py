import dataclasses
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import npalp_jax as npalp
from tests.problems import assert_close, random_log

DATA = random_log(0)
QUERIES = 2 * np.random.default_rng(1).normal(size=(200, 2))
MATRIX = np.random.default_rng(2).normal(size=(4, 2))
METRICS = {
    "standardized": npalp.Metric.standardized(DATA.state),
    "no weight, 1-norm": npalp.Metric.euclidean(norm=1),
    "pca, max-norm": npalp.Metric.pca(DATA.state, 2, norm=math.inf),
    "an angle": npalp.Metric.standardized(DATA.state, angles={0: 3.0}),
    "angles and a matrix": npalp.Metric.standardized(DATA.state, angles={1: 2.0, 0: 5.0}).followed_by(MATRIX),
}


def with_metric(policy, metric):
    """Move a solved policy's cones into another metric, which costs no solve."""
    apex = metric.embed(DATA.state[np.asarray(policy.row)])
    cones = dataclasses.replace(policy.cones, apex=apex, norm=metric.norm)
    return dataclasses.replace(policy, metric=metric, cones=cones, centered_state=metric.centered(DATA.state))


def exported(policy, path, states, **options):
    dtype = npalp.export_onnx(policy, path, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs() if output.name != "outside"]
    return session.run(names, {"state": np.asarray(states, dtype)}), session


@pytest.fixture(scope="module")
def numpy_lines():
    page = (Path(__file__).parents[1] / "docs" / "deploy.md").read_text(encoding="utf-8")
    return next(
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "def load_act" in block
    )


@pytest.mark.parametrize("name", METRICS)
def test_onnx_and_the_documented_numpy_pick_the_same_actions(fitted, tmp_path, numpy_lines, name):
    policy = with_metric(fitted[1], METRICS[name])
    policy = dataclasses.replace(policy, action=np.arange(len(policy.row), dtype=np.int32))
    expected = policy.explain(QUERIES)
    (action, value), _ = exported(policy, tmp_path / "policy.onnx", QUERIES)
    np.testing.assert_array_equal(action, expected.action, strict=True)
    assert_close(value, expected.value, 1e-5)
    policy.save(tmp_path / "policy.npz")
    exec(numpy_lines, names := {})
    assert list(map(names["load_act"](tmp_path / "policy.npz"), QUERIES)) == action.tolist()
    np.testing.assert_array_equal(npalp.load(tmp_path / "policy.npz").act(QUERIES), action)


def test_the_documented_numpy_needs_no_jax(fitted, tmp_path, numpy_lines):
    fitted[1].save(tmp_path / "policy.npz")
    script = numpy_lines + "import sys; print(load_act('policy.npz')([0.5, 1]), 'jax' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split() == [str(fitted[1].act([0.5, 1])), "False"]


def test_labels_and_names_travel_and_a_bad_state_gets_no_action(fitted, tmp_path):
    notes = npalp.Notes(state_names=["x", "ü"], action_labels=["left", "stay", "right"])
    policy = dataclasses.replace(fitted[1], notes=notes)
    states = [[0.5, 1], [np.nan, 0], [0, np.inf], [1e30, 0]]
    (action, value, label), session = exported(policy, tmp_path / "policy.onnx", states)
    assert label.tolist() == [notes.action_labels[policy.act([0.5, 1])], "", "", ""]
    assert (action[1:] < 0).all()
    assert np.isnan(value[1:]).all()
    assert json.loads(session.get_modelmeta().custom_metadata_map["state_names"]) == ["x", "ü"]


def test_offset_states_get_a_float64_input_and_vector_actions_keep_their_shape(fitted, tmp_path):
    policy = fitted[1]
    metric = dataclasses.replace(policy.metric, center=np.float32([1e7, 0]))
    action = np.random.default_rng(0).normal(size=(len(policy.row), 2))
    policy, states = dataclasses.replace(policy, metric=metric, action=action), QUERIES + np.array([1e7, 0])
    (action, value), _ = exported(policy, tmp_path / "policy.onnx", states)
    np.testing.assert_array_equal(action, policy.act(states), strict=True)
    assert value.dtype == np.float64
    assert exported(policy, tmp_path / "policy.onnx", states, dtype="float32")[0][1].dtype == np.float32


def test_a_metric_function_is_refused(fitted, tmp_path):
    policy = dataclasses.replace(
        fitted[1], metric=npalp.Metric.from_function(lambda _, state: jnp.tanh(state))
    )
    with pytest.raises(npalp.InputError, match="cannot be exported"):
        npalp.export_onnx(policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
