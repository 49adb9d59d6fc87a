import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.image
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import npalp_jax as npalp
from npalp_jax.cli import main
from tests.plant_logs import spelled, tank
from tests.problems import random_log, write_log


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_log("log.h5", random_log(0, width=3))

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return ending.value.code, *capsys.readouterr()

    return run


def report(result):
    status, out, err = result
    assert (status, err) == (0, "")
    return json.loads(out)


def test_fit_shows_what_reading_assumed_and_dropped(run):
    table = spelled(tank(40, start="2025-03-04 23:40"), "%d/%m/%Y %H:%M")
    table[:20].to_csv("a.csv", index=False)
    table[20:].assign(Temp=table.Temp.mask(table.index == 30)).to_csv("b.csv", index=False)
    words = ["--state", "temp,inflow", "--action", "heater", "--reward", "-temp", "--lipschitz", 2]
    status, out, _ = run("fit", "a.csv", "b.csv", *words)
    assert (status, "start with the day" in out, "2: with a bad cell" in out) == (0, True, True)
    found = report(run("fit", "*.csv", *words, "--month-first", "--json"))
    assert (found["dropped_rows"], sum(found["dropped"].values())) == (4, 4)
    assert any("b.csv, row 11 (line 12), column 'Temp'" in text for text in found["assumptions"])
    assert "would replace the input" in run("fit", "*.csv", *words, "-o", "a.csv")[2]


def test_act_carries_a_policys_history_down_a_table(run):
    path = Path(__file__).parent / "stored" / "version-2" / "policy.npz"
    table = pd.DataFrame({"set": [8, 8, 8, 8], "ph": [7, 7.2, 7.6, 20], "base": [50, 52, 55, None]})
    for columns, applied in ((["set", "ph"], [None] * 4), (list(table), [50, 50, 52, 55])):
        table[columns].to_csv("steps.csv", index=False)
        control, found = npalp.load(path).controller(), report(run("act", path, "steps.csv", "--json"))
        expected = [control([ph, 8], applied=last) for ph, last in zip(table.ph, applied, strict=True)]
        assert (found["action"], found["outside"]) == (expected, [False, False, False, True])
    assert "give a table" in run("act", path, "7", "8")[2]
    assert "such as 0:100" in run("fit", "log.h5", "--bounds", "steam=5")[2]


def test_fit_act_and_eval_match_the_library(run):
    fitted = report(run("fit", "log.h5", "--lipschitz", 2, "--discount", 0.9, "-o", "out.npz", "--json"))
    policy = npalp.fit(npalp.read("log.h5"), 0.9, lipschitz=2)
    assert (fitted["transitions"], fitted["basic_samples"]) == (40, len(policy.row))
    for words in (["-1,0.5,-2e-1"], ["-1", "0.5", "-2e-1"]):
        acted = report(run("act", "out.npz", *words, "--json"))
        assert acted["action"] == policy.act([-1, 0.5, -0.2])
        assert acted["value"] == pytest.approx(float(policy.value([-1, 0.5, -0.2])))
    evaluated = report(
        run("eval", "out.npz", "--env", "Pendulum-v1", "--episodes", 2, "--steps", 5, "--json")
    )
    expected = npalp.domains.evaluate_gymnasium(policy, "Pendulum-v1", 2, steps=5)
    assert evaluated["mean_return"] == pytest.approx(expected.returns.mean())
    assert evaluated["episodes_stopped_at_cap"] == 2


@pytest.mark.core
def test_a_plant_log_goes_to_a_deployed_policy(run, tmp_path):
    log = random_log(0)
    valve = np.array(["=open", "shut", "half"])[log.action]
    plant = pd.DataFrame({"time": np.arange(40), "Heading": 90 * log.state[:, 0], "level": log.state[:, 1]})
    plant.assign(valve=valve).to_csv("plant.csv", sep=";", decimal=",", index=False)
    reading = (
        "--state heading,level --action valve --reward -abs(level) --angles heading=360 --terminal False"
    )
    found = report(run("inspect", "plant.csv", *reading.split(), "--json"))
    assert (found["transitions"], found["angles"]) == (39, {"Heading": 360})
    assert "the decimal mark is a comma" in run("inspect", "plant.csv", *reading.split())[1]
    assert (
        report(run("fit", "plant.csv", *reading.split(), "--lipschitz", 2, "--json"))["policy"]
        == "policy.npz"
    )

    policy, states = npalp.load("policy.npz"), plant[["Heading", "level"]].to_numpy()
    expected = [policy.notes.action_labels[action] for action in policy.act(states)]
    pd.DataFrame({"LEVEL": states[:, 1], "id": 3, "heading": states[:, 0] + 720}).to_parquet("states.parquet")
    assert report(run("act", "policy.npz", "states.parquet", "--json"))["label"] == expected
    assert run("act", "policy.npz", "states.parquet", "-o", "actions.csv") == (0, "", "")
    assert "=open" in expected
    assert pd.read_csv("actions.csv").valve.tolist() == [label.replace("=", "'=") for label in expected]
    one = report(run("act", "policy.npz", f"level={states[5, 1]}", f"heading={states[5, 0]}", "--json"))
    assert one["label"] == expected[5]
    session = onnxruntime.InferenceSession(report(run("export", "policy.npz", "--json"))["model"])
    assert session.run(["label"], {"state": states.astype(np.float32)})[0].tolist() == expected


def test_eval_runs_a_built_in_domain(run, fitted):
    fitted[1].save("policy.npz")
    result = report(run("eval", "policy.npz", "--env", "pendulum", "--episodes", 3, "--seed", 2, "--json"))
    expected = npalp.domains.evaluate(npalp.domains.InvertedPendulum(), fitted[1], jax.random.key(2), 3)
    assert result["mean_return"] == pytest.approx(float(expected.returns.mean()))


def test_the_demo_balances_draws_and_overwrites_nothing(run, tmp_path):
    (tmp_path / "npalp-demo.png").write_text("mine")
    result = report(run("demo", "--json"))
    assert result["mean_return"] > 2850
    assert np.std(matplotlib.image.imread(result["picture"])) > 0
    assert (tmp_path / "npalp-demo.png").read_text() == "mine"


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize(
    ("arguments", "field", "name"),
    [("fit log.h5 --lipschitz 1", "policy", "policy.npz"), ("export old.npz", "model", "policy.onnx")],
)
def test_a_default_name_taken_meanwhile_is_not_replaced(
    run, fitted, tmp_path, monkeypatch, arguments, field, name, has_links
):
    fitted[1].save("old.npz")
    taken, free, link = tmp_path / name, name.replace(".", "-2."), os.link

    def link_too_late(source, target):
        if not taken.exists():
            taken.write_text("another run's")
        if not has_links:
            raise PermissionError
        link(source, target)

    monkeypatch.setattr(os, "link", link_too_late)
    assert report(run(*arguments.split(), "--json"))[field] == free
    assert taken.read_text() == "another run's"
    assert (tmp_path / free).stat().st_size
    assert {path.name for path in tmp_path.iterdir()} == {"log.h5", "old.npz", name, free}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit missing.h5 --lipschitz 1 -o old.npz", "missing.h5: No such file"),
        ("fit old.npz --lipschitz 1", "--reward"),
        ("fit log.h5 --lipschitz -1 -o old.npz", "lipschitz must be"),
        ("fit log.h5 --lipschitz 1 --discount 1 -o old.npz", "discount must be"),
        ("fit log.h5 --lipschitz 1 -o log.h5", "would replace the input"),
        ("fit log.h5 --lipschitz 1 -o nowhere/policy.npz", "folder does not exist"),
        ("fit log.h5 --plot scores.txt -o old.npz", "picture format"),
        ("fit log.h5 --lipschitz 1 --refine -o old.npz", "refine changes the metric"),
        ("eval old.npz", "either --env"),
        ("eval old.npz --env car --time-limit 5", "--time-limit goes with --data"),
        ("eval old.npz --data log.h5 --steps 5", "go with --env"),
        ("eval old.npz --data log.h5", "the log's states have shape (3,)"),
        ("fit log.h5 --lipschitz 1 --angles state=wide", "heading=360"),
        ("inspect log.h5 --state speed", "no column 'speed'"),
        ("export log.h5", "not an npalp policy"),
        ("export old.npz -o old.npz", "would replace the input"),
        ("act old.npz log.h5 -o log.h5", "would replace the input"),
        ("act old.npz log.h5", "have 2 numbers, not 3"),
        ("act old.npz missing.csv", "missing.csv: No such file"),
        ("eval old.npz --env bicycle", "one state has shape"),
        ("act log.h5 1 2 3", "not an npalp policy"),
        ("act old.npz 1 2 3", "have 2 numbers, not 3"),
        ("act old.npz 1 x", "only numbers"),
        ("act old.npz 1 nan", "nan"),
        ("eval old.npz --env Nothing-v0", "cannot make"),
        ("demo -o old.npz", "picture format"),
    ],
)
def test_a_failure_is_one_line_and_damages_nothing(run, fitted, tmp_path, arguments, message):
    fitted[1].save("old.npz")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, out, err = run(*arguments.split())
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_users_text_stays_text(run, fitted, tmp_path):
    text = "[red]$\\x$\x1b[2J"
    notes = npalp.Notes(state_names=[text[:-4]] * 2, action_labels=[text] * 3)
    policy = dataclasses.replace(fitted[1], notes=notes)
    policy.save("policy.npz")
    assert "[red]$\\x$\\x1b[2J" in run("act", "policy.npz", 0, 0)[1]
    assert "\x1b" not in run("act", text, 0, 0)[2]
    npalp.plot.save(npalp.plot.value_and_action(policy), "picture.svg")
    assert text[:-4] in (tmp_path / "picture.svg").read_text()


def test_the_command_keeps_compiled_code_in_its_own_folder(fitted, tmp_path, monkeypatch):
    fitted[1].save(tmp_path / "policy.npz")
    monkeypatch.setenv("NPALP_CACHE_DIR", str(tmp_path / "cache"))
    command = [sys.executable, "-m", "npalp_jax", "act", tmp_path / "policy.npz", "0", "0"]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    assert list((tmp_path / "cache").glob("jit_*"))


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "npalp_jax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "demo" in result.stdout
    assert "jaxlib" not in result.stderr
    assert "pandas" not in result.stderr


def test_the_real_pendulum_log_gives_a_good_policy(run, outside_data):
    whole = npalp.read(outside_data / "logs" / "d3rlpy_pendulum_random.h5")
    write_log("start.h5", jax.tree.map(lambda column: column[:10_000], whole))
    fitted = report(run("fit", "start.h5", "--lipschitz", 100, "-o", "policy.npz", "--json"))
    assert fitted["handover_residual"] <= 1e-3
    assert fitted["error_bound"] < 1e-3 * abs(npalp.load("policy.npz").cones.height).max()
    assert report(run("eval", "policy.npz", "--env", "Pendulum-v1", "--json"))["mean_return"] >= -200
