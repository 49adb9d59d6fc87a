"""The examples in the README and the docs run as written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from npalp_jax.cli import main
from tests.problems import random_log, write_log

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


@pytest.fixture(autouse=True)
def folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_log("log.h5", random_log(0, width=3))


@pytest.mark.parametrize("page", sorted(page for page in PAGES if "npalp" in blocks(page, "python")))
def test_python_examples(page):
    names = {}
    exec(compile(blocks(page, "python"), page, "exec"), names)
    assert "npalp" in names


def run_commands(text):
    commands = text.splitlines()
    assert commands
    for command in commands:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(shlex.split(command)[1:])


def test_command_examples():
    run_commands(blocks("command.md", "sh"))


def test_the_plant_guide_ends_with_a_controller(capsys):
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGES["plant.md"], re.DOTALL):
        exec(code, names) if language == "python" else run_commands(code.replace("\\\n", ""))
    assert capsys.readouterr().out.count("Verdict: better") == 3
    assert abs(np.mean(names["temperatures"][-100:]) - 65) < 0.2
    assert Path("tank.png").stat().st_size > 10_000
