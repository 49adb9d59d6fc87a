"""Ctrl-C ends the command with status 130 and one line, and leaves no file behind."""

import subprocess
import sys

import pytest

from tests.problems import random_log, write_log

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

COMMAND = """
import os, signal
from npalp_jax.cli import main

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background ignores it

def press(*_, **__):
    signal.raise_signal(signal.SIGINT)

{}
main()
"""
MOMENTS = {
    "compiling": """
import threading
from jax._src import compiler
compile = compiler.backend_compile_and_load
def compile_and_press(*arguments, **options):
    threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGINT)).start()
    return compile(*arguments, **options)
compiler.backend_compile_and_load = compile_and_press
""",
    "collecting garbage, where Python ignores exceptions": """
import gc, sys
gc.callbacks.append(lambda *_: "jax" in sys.modules and press())
""",
    "saving": "os.fsync = press",
}


def interrupted(folder, moment, *arguments):
    before = set(folder.iterdir())
    command = [sys.executable, "-c", COMMAND.format(moment), *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "npalp: interrupted\n")
    return {path.name for path in set(folder.iterdir()) - before}


@pytest.mark.parametrize("moment", MOMENTS)
def test_fit_stops_cleanly(tmp_path, moment):
    write_log(tmp_path / "log.h5", random_log(0))
    assert not interrupted(tmp_path, MOMENTS[moment], "fit", "log.h5", "--lipschitz", "2")


def test_the_environments_are_closed(tmp_path, fitted):
    fitted[1].save(tmp_path / "policy.npz")
    moment = """
from gymnasium.envs.classic_control import MountainCarEnv
MountainCarEnv.step, MountainCarEnv.close = press, lambda _: open("closed", "w").close()
"""
    arguments = "eval", "policy.npz", "--env", "MountainCar-v0", "--episodes", "2"
    assert interrupted(tmp_path, moment, *arguments) == {"closed"}
