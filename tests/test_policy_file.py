import dataclasses
import json
import math
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax._util import storage
from tests.problems import assert_close, log_of, random_log

QUERIES = np.random.default_rng(1).normal(size=(200, 2))


@pytest.fixture
def saved(fitted, tmp_path):
    fitted[1].save(tmp_path / "policy.npz")
    return tmp_path / "policy.npz"


def rewrite(path, header=None, **arrays):
    with np.load(path) as file:
        content = dict(file)
    content["header"] = json.dumps(json.loads(str(content["header"])) | (header or {}))
    np.savez(path, **content | arrays)


@pytest.mark.core
def test_a_policy_comes_back_whole(tmp_path):
    notes = npalp.Notes(state_names=["x", "ü"], action_labels=["left", "stay", "right"])
    data = dataclasses.replace(random_log(0), notes=notes)
    policy = npalp.fit(data, 0.9, lipschitz=2.0, metric=npalp.Metric.pca(data.state, 2, norm=math.inf))
    policy.save(tmp_path / "no-ending")
    loaded = npalp.load(tmp_path / "no-ending")
    chex.assert_trees_all_equal(loaded, policy)
    assert loaded.notes == notes


def test_a_padded_solution_saves(tmp_path):
    policy = npalp.solve(random_log(0).padded(48), 2.0, 0.9).policy
    policy.save(tmp_path / "policy.npz")
    chex.assert_trees_all_close(npalp.load(tmp_path / "policy.npz").explain(QUERIES), policy.explain(QUERIES))


def test_scaling_survives_in_a_new_process(tmp_path):
    data = log_of(([0, 0], 0, 1, [0, 0], True), ([1, 1000], 1, 1, [0, 0], True))
    policy = npalp.fit(data, 0.9, lipschitz=100)
    assert policy.act([1, 400]) == 1
    policy.save(tmp_path / "policy.npz")
    script = "import npalp_jax as npalp; print(npalp.load('policy.npz').act([1, 400]))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "1"


def test_a_float64_policy_with_offset_states_loads_in_float32(tmp_path):
    data = random_log(0)
    data = dataclasses.replace(data, state=data.state + 1e6, next_state=data.next_state + 1e6)
    with jax.enable_x64():
        policy = npalp.fit(data, 0.9, lipschitz=2.0, solver=npalp.PolicyIteration())
        expected = np.asarray(policy.value(QUERIES + 1e6))
        policy.save(tmp_path / "policy.npz")
    assert_close(npalp.load(tmp_path / "policy.npz").value(QUERIES + 1e6), expected, 1e-5)


def test_a_metric_function_is_passed_again_and_checked(tmp_path):
    metric = npalp.Metric.from_function(lambda scale, state: jnp.tanh(scale * state), 0.5)
    policy, path = npalp.fit(random_log(0), 0.9, lipschitz=2.0, metric=metric), tmp_path / "policy.npz"
    policy.save(path)
    np.testing.assert_array_equal(npalp.load(path, metric=metric).value(QUERIES), policy.value(QUERIES))
    with pytest.raises(npalp.InputError, match="pass it again"):
        npalp.load(path)
    with pytest.raises(npalp.InputError, match="not the one"):
        npalp.load(path, metric=dataclasses.replace(metric, params=0.6))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "damaged"),
        (lambda path: path.write_bytes(b""), "not an npalp policy"),
        (lambda path: np.savez(path, other=np.zeros(3)), "not an npalp policy"),
        (lambda path: rewrite(path, {"version": 3}), "version 3.*upgrade"),
        (lambda path: rewrite(path, {"norm": "3"}), "damaged"),
        (lambda path: rewrite(path, height=np.zeros(1)), "do not fit"),
        (lambda path: rewrite(path, offset=np.nan), "offset is nan"),
        (lambda path: rewrite(path, action=np.array([print], object)), "allow_pickle=False"),
    ],
)
def test_a_bad_file_names_the_cause(saved, damage, message):
    damage(saved)
    with pytest.raises(npalp.InputError, match=message):
        npalp.load(saved)


def test_an_archive_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(storage, "MAX_ARCHIVE_BYTES", 100)
    with pytest.raises(npalp.InputError, match="limit"):
        npalp.load(saved)


def test_python_objects_are_never_written(tmp_path):
    with pytest.raises(npalp.InputError, match="Python objects"):
        storage.write_archive(tmp_path / "file.npz", "policy", 1, {}, {"action": np.array([{}])})
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_old_file(fitted, saved, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError("no space")

    before = saved.read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        fitted[1].save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
