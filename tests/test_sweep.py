import functools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import npalp_jax as npalp
from experiments import numpy_pendulum
from npalp_jax import envelope
from npalp_jax._util import storage
from npalp_jax.cli import main
from npalp_jax.sweeps import chunks
from npalp_jax.sweeps.folder import MANIFEST
from npalp_jax.sweeps.program import TracedExperiment
from npalp_jax.sweeps.statistics import estimates

GRID = {"scale": [1, 2.5], "size": [2, 3]}


def draw(key, scale=1.0, size=2):
    walk = scale * jax.random.normal(key, (size,))
    return {"total": walk.sum(), "walk": walk}


def plain(key, **settings):
    """Compiles in no time."""
    return jax.random.key_data(key)[-1].astype(float) * sum(settings.values(), 1.0)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def runs():
    return npalp.sweep(draw, 9, GRID, chunk=6)


@pytest.mark.core
def test_the_table_has_every_seed_at_every_point_in_order(runs):
    assert list(runs.table) == ["seed", "scale", "size", "total", "walk", "failed"]
    points = [(seed, scale, size) for scale in GRID["scale"] for size in GRID["size"] for seed in range(9)]
    assert list(runs.table[["seed", "scale", "size"]].itertuples(index=False, name=None)) == points
    for (seed, *settings), walk in zip(points, runs.table["walk"], strict=True):
        np.testing.assert_allclose(walk, draw(jax.random.key(seed), *settings)["walk"], rtol=1e-6)


def test_only_floats_share_a_trace():
    seen = []

    def experiment(key, rate, method, cut):
        seen.append((method, cut))
        return rate * method(cut)

    grid = {"rate": [1, 0.5], "method": {"up": np.ceil, "down": np.floor}, "cut": [1.5]}
    table = npalp.sweep(experiment, [7], grid, static="cut").table
    assert seen == [(np.ceil, 1.5), (np.floor, 1.5)]
    assert table["method"].tolist() == ["up", "down"] * 2
    assert table["result"].tolist() == [2, 1, 1, 0.5]


@pytest.mark.parametrize("count", [2, 5, 8, 101])
def test_estimates_match_scipy(count):
    samples = np.random.default_rng(count).lognormal(size=count)
    found = estimates(samples)
    assert [found["mean_low"], found["mean_high"]] == pytest.approx(
        stats.ttest_1samp(samples, 0).confidence_interval()
    )
    assert found["iqm"] == pytest.approx(stats.trim_mean(samples, 0.25))


def test_the_interquartile_means_interval_covers_95_percent():
    found = estimates(np.random.default_rng(0).standard_t(3, size=(100, 4000)))
    assert ((found["iqm_low"] < 0) & (found["iqm_high"] > 0)).mean() == pytest.approx(0.95, abs=0.012)


def test_summaries_of_numbers_and_arrays(runs):
    expected = runs.table.groupby(list(GRID))["total"].mean()
    np.testing.assert_allclose(runs.summary()["mean"], expected, rtol=1e-5)
    walks = runs.summary("walk")
    assert walks["entry"].tolist() == [0, 1, 0, 1, 2] * 2
    np.testing.assert_allclose(walks["mean"][:2], np.mean(list(runs.table["walk"][:9]), axis=0), rtol=1e-5)


def test_failed_runs_are_counted_shown_and_not_averaged():
    def experiment(key, mean):
        seed = plain(key)
        score = jnp.where(seed == 0, jnp.nan, jnp.where(seed == 1, jnp.inf, seed * mean))
        return {"score": score, "failed": seed == 2, "solve": {"converged": seed != 3}}

    with pytest.warns(RuntimeWarning, match="10 of 12 runs failed"):
        runs = npalp.sweep(experiment, 6, {"mean": [1.0, np.inf]})
    summary = runs.summary("score")
    assert summary[["mean_setting", "runs", "failed"]].to_numpy().tolist() == [[1, 2, 4], [np.inf, 0, 6]]
    np.testing.assert_array_equal(summary["mean"], [4.5, np.nan])
    assert runs.failures["seed"].tolist() == [0, 1, 2, 3, *range(6)]
    assert "10 failed" in repr(runs)
    assert "10 of 12 runs failed" in npalp.plot.sweep(runs).axes[0].get_legend().get_texts()[0].get_text()


def test_resuming_does_only_what_is_missing_and_equals_an_unbroken_sweep(runs, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    npalp.sweep(draw, 9, GRID, out=tmp_path, chunk=6)
    lost, damaged, *kept = sorted(tmp_path.glob("chunk-*"))
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes()[:100])
    written = [path.stat().st_ino for path in kept]
    with pytest.warns(RuntimeWarning, match="damaged"):
        resumed = npalp.sweep(draw, 9, GRID, out=tmp_path, chunk=6)
    for table in (resumed.table, npalp.sweeps.load(tmp_path).table):
        pd.testing.assert_frame_equal(table, runs.table, check_exact=True)
    assert [path.stat().st_ino for path in kept] == written
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "change", "shows_without_the_experiment"),
    [
        ("output_0", lambda array: array[:1], True),
        ("output_0", lambda array: array[0], True),
        ("output_0", lambda array: array.astype(int), False),
        ("output_1", lambda array: array[:, :1], False),
        ("output_1", None, True),
        ("places", lambda array: array[:-1], True),
        ("places", lambda array: array - 1, True),
        ("places", lambda array: array + 1000, True),
        ("places", lambda array: array * 0, True),
    ],
)
def test_a_chunk_that_does_not_fit_is_done_again(runs, tmp_path, name, change, shows_without_the_experiment):
    npalp.sweep(draw, 9, GRID, out=tmp_path, chunk=6)
    path = min(tmp_path.glob("chunk-*"))
    header, arrays = storage.read_archive(path, "sweep chunk", 1)
    array = arrays.pop(name)
    storage.write_archive(path, "sweep chunk", 1, header, arrays | ({name: change(array)} if change else {}))
    if shows_without_the_experiment:
        with pytest.warns(RuntimeWarning, match="damaged"), pytest.raises(npalp.InputError, match="30 of 36"):
            npalp.sweeps.load(tmp_path)
    with pytest.warns(RuntimeWarning, match="damaged"):
        resumed = npalp.sweep(draw, 9, GRID, out=tmp_path, chunk=6)
    for table in (resumed.table, npalp.sweeps.load(tmp_path).table):
        pd.testing.assert_frame_equal(table, runs.table, check_exact=True)


def with_data(table, power=2, named=None):
    inner = jax.jit(lambda x: x + jnp.asarray(table)[x.astype(int)] ** power)
    return lambda key, rate: {named or "score": inner(plain(key)) * rate}


def with_callback(table):
    def look_up(seed):
        return table[np.asarray(seed, int)]

    like = jax.ShapeDtypeStruct((), np.float32)
    return lambda key, rate: jax.pure_callback(look_up, like, plain(key), vmap_method="sequential")


@pytest.mark.core
@pytest.mark.parametrize("build", [with_data, with_callback])
def test_a_folder_tells_a_different_sweep_from_the_same(build, tmp_path):
    table = np.arange(5000, dtype=np.float32)
    same = {"experiment": build(table), "seeds": 2, "grid": {"rate": [1.0]}, "out": tmp_path}
    first = npalp.sweep(**same).table
    before = contents(tmp_path)
    pd.testing.assert_frame_equal(npalp.sweep(**same | {"experiment": build(table.copy())}).table, first)
    for change, cause in [
        ({"seeds": [0, 2]}, "other seeds"),
        ({"grid": {"rate": [1.0 + 1e-12]}}, "another grid"),
        ({"experiment": build(np.where(table == 2500, 0, table))}, "closed-over data"),
        ({"experiment": with_data(table, power=3)}, "other code"),
        ({"experiment": with_data(table, named="cost")}, "other code"),
    ]:
        with pytest.raises(npalp.InputError, match=f"different sweep, with .*{cause}"):
            npalp.sweep(**same | change)
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        with pytest.raises(npalp.InputError, match="another precision"):
            npalp.sweep(**same)
        assert contents(tmp_path) == before


def test_changed_data_is_not_served_from_an_earlier_compilation():
    data = np.zeros(3, np.float32)
    for value in (1, 2):
        data[:] = value
        assert npalp.sweep(lambda key: jnp.sum(plain(key) + data), 1).table["result"][0] == 3 * value


def test_a_sweep_is_the_same_on_a_machine_with_other_cores(monkeypatch):
    def experiment(key):
        points = jax.random.normal(key, (9001, 2))
        layout = envelope.reusable_layout(points, points)
        return envelope.nearest(points, jnp.ones(9001, bool), points, 8, 2).sum(), layout.tiles.sum()

    digest = TracedExperiment(experiment, {}, []).fingerprint.digest
    monkeypatch.setattr(os, "cpu_count", lambda: 7)
    # Another setting of JAX's keeps the traces above from being reused.
    with jax.numpy_rank_promotion("warn"):
        assert TracedExperiment(experiment, {}, []).fingerprint.digest == digest


def test_a_users_files_are_never_replaced(tmp_path):
    (tmp_path / MANIFEST).write_text("mine")
    with pytest.raises(npalp.InputError, match="not an npalp sweep file"):
        npalp.sweep(plain, 2, out=tmp_path)
    with pytest.raises(npalp.InputError, match="not a folder"):
        npalp.sweep(plain, 2, out=tmp_path / MANIFEST)
    assert contents(tmp_path) == {MANIFEST: b"mine"}


def test_chunks_fit_in_memory_however_many_seeds():
    program = TracedExperiment(lambda key: plain(key) + jnp.arange(25_000.0), {}, [])
    fitted = functools.partial(chunks.fitted, program, jax.sharding.Mesh(jax.devices(), ("runs",)))
    assert fitted(10**4, None, None)[0].size == fitted(10**7, None, None)[0].size
    chunk, threads = fitted(10**4, None, 10**6)
    assert 500_000 < chunk.size // 2 * 100_000 * threads <= 10**6
    with pytest.raises(npalp.InputError, match="one run needs"):
        fitted(10**4, None, 50_000)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": 0}, "at least 1"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"seeds": [-1]}, "from 0 to"),
        ({"seeds": [0.5]}, "whole numbers"),
        ({"seeds": 10**12}, "the limit is"),
        ({"grid": {"a": 1.0}}, "list of values"),
        ({"grid": {"a": []}}, "empty"),
        ({"grid": {"a": [1, 1.0]}}, "are equal"),
        ({"grid": {"seed": [1]}}, "cannot be named"),
        ({"grid": {"a": range(5000)}}, "compilations"),
        ({"static": ["a"]}, "not in the grid"),
        ({"devices": 2}, "must be a list"),
        ({"experiment": draw, "grid": {"scael": [1.0]}}, "scael"),
        ({"experiment": lambda key, a: 1 if a > 0 else 2, "grid": {"a": [1.0]}}, "static="),
        ({"experiment": lambda key: None}, "returns nothing"),
        ({"experiment": lambda key: {"name": "text"}}, "real numbers"),
        ({"experiment": lambda key: {"seed": 1}}, "another column"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(arguments, message, tmp_path):
    with pytest.raises(npalp.InputError, match=message):
        npalp.sweep(**{"experiment": plain, "seeds": 2, "out": tmp_path / "runs"} | arguments)
    assert not (tmp_path / "runs").exists()


def test_plots_draw_the_summary_and_keep_text_as_text(runs, tmp_path):
    axes = npalp.plot.sweep(runs, "total", statistic="iqm").axes[0]
    (line,) = (line for line in axes.lines if line.get_label() == "size = 3")
    np.testing.assert_allclose(line.get_ydata(), runs.summary().query("size == 3")["iqm"])
    assert len(npalp.plot.sweep(runs, "walk").axes[0].lines) == 4
    bad = r"_$\unknown{$"
    odd = npalp.sweep(lambda key, **_: {bad: plain(key)}, 2, {bad + "x": {bad: 1}})
    npalp.plot.save(npalp.plot.sweep(odd, label=bad), tmp_path / "plot.svg")


def test_the_command_sweeps_resumes_and_refuses(tmp_path, capsys):
    def command(*extra):
        fixed = ["sweep", "pendulum", "--seeds", "4", "--episodes", "30", "--solver", "policy-iteration"]
        with pytest.raises(SystemExit) as exit:
            main([*fixed, "--out", str(tmp_path / "runs"), *map(str, extra)])
        return exit.value.code, "".join(capsys.readouterr())

    csv, picture = tmp_path / "runs" / "table.csv", tmp_path / "plot.svg"
    status, printed = command("--lipschitz", "0,10", "--csv", csv, "--plot", picture, "--json")
    blind, balanced = json.loads(printed)["summary"]
    assert (status, balanced["failed"]) == (0, 0)
    assert blind["mean"] < 100 < 2500 < balanced["iqm"]
    assert pd.read_csv(csv)["return"][4:].mean() == pytest.approx(balanced["mean"])
    assert picture.stat().st_size
    assert f"{balanced['mean']:.5g}" in command("--lipschitz", "0", "--lipschitz", "10")[1]
    assert "different sweep" in command("--lipschitz", "0,10", "--steps", 100)[1]
    for usage in (["--lipschitz", "-1"], ["--episodes", "2.5"], ["--processes", "2"]):
        assert command(*usage)[0] == 2


def test_the_benchmarks_rival_does_the_same_experiment():
    state, action, reward, next_state, terminal = (
        column[:40] for column in numpy_pendulum.collect(np.random.default_rng(0), 2)[1]
    )
    step = jax.jit(jax.vmap(npalp.domains.InvertedPendulum().step, (None, 0, 0)))
    for found, expected in zip((next_state, reward, terminal), step(None, state, action), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    axis = numpy_pendulum.principal_axis(state)
    sample, successor = state @ axis, next_state @ axis
    q = np.zeros(40)
    for _ in range(1000):
        q = reward + 0.98 * ~terminal * (q - 10 * abs(successor[:, None] - sample)).max(axis=1)
    found = numpy_pendulum.solve(sample, reward, successor, terminal, numpy_pendulum.TUNED)
    np.testing.assert_allclose(found, q, atol=1e-3)
