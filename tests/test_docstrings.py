"""Every public name has a docstring with an example, and every example in the package runs."""

import doctest
import importlib
import inspect

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from tests.test_layout import FILES


def public_names(module, prefix):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_names(member, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", member


PUBLIC = dict(public_names(npalp, "npalp"))
EXAMPLES = {
    test.name: test
    for name, path in FILES.items()
    if ">>>" in path.read_text("utf-8")
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_words_and_an_example(name):
    words, prompt, _ = (PUBLIC[name].__doc__ or "").partition(">>>")
    assert words.strip()
    assert prompt


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    test, failures = EXAMPLES[name], []
    if "import gymnax" in test.docstring:
        pytest.importorskip("gymnax")
    monkeypatch.chdir(tmp_path)
    test.globs = {"npalp": npalp, "np": np, "jax": jax}
    doctest.DocTestRunner(verbose=False).run(test, out=failures.append)
    assert not failures, "".join(failures)
