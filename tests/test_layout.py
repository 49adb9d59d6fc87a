"""Imports point one way, and an embedding's fields stay inside the metric package."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "npalp_jax"
# A package imports only from the lines below its own.
LAYERS = [
    ("__main__",),
    ("cli",),
    ("plot",),
    ("tuning", "sweeps"),
    ("rmax", "parametric", "bounds"),
    ("model",),
    ("domains",),
    ("lp",),
    ("policy",),
    ("logs", "envelope", "kwik"),
    ("metric",),
    ("data",),
    ("_util",),
    ("errors",),
]
DEPTH = {package: depth for depth, packages in enumerate(LAYERS) for package in packages}
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imported_by(node):
    """Yield the project's modules that this code imports when it runs, inside functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in FILES)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "use absolute imports"
        for alias in node.names:
            yield from [name for name in (f"{node.module}.{alias.name}", node.module) if name in FILES][:1]
    for child in ast.iter_child_nodes(node):
        yield from imported_by(child)


IMPORTS = {name: set(imported_by(ast.parse(path.read_text("utf-8")))) for name, path in FILES.items()}


def package(module):
    return module.split(".")[1]


def test_packages_import_downwards_only():
    def is_allowed(module, target):
        if target == "npalp_jax":  # which loads any name on first use
            return package(module) == "cli"
        return package(module) == package(target) or DEPTH[package(module)] < DEPTH[package(target)]

    modules = IMPORTS.keys() - {"npalp_jax"}
    assert set(map(package, modules)) == DEPTH.keys()
    edges = [(module, target) for module in modules for target in IMPORTS[module]]
    assert ("npalp_jax.tuning.cones", "npalp_jax.tuning.choice") in edges  # made inside a function
    assert [edge for edge in edges if not is_allowed(*edge)] == []


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("kwik.regression", r"npalp_jax\.(rmax|lp|domains)"),
        ("lp.problem", r"npalp_jax\.(lp\.(optimize|phases|pdhg|crossover)|policy)"),
        ("tuning.fit", r"scipy$|pandas$|onnx$|npalp_jax\.(model|logs)"),
    ],
)
def test_a_module_loads_without(module, unwanted):
    code = f"import sys, npalp_jax.{module}; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], cwd=SOURCE.parent, capture_output=True, text=True)
    assert f"npalp_jax.{module}" in run.stdout.split(), run.stderr
    assert [name for name in run.stdout.split() if re.match(unwanted, name)] == []


def test_only_the_metric_package_reads_an_embeddings_fields():
    field = re.compile(r"(metric|Metric\.\w+\(.*\))\.(center|weight|params|function|angles)\b")
    readers = {package(name) for name, path in FILES.items() if field.search(path.read_text("utf-8"))}
    assert readers == {"metric"}
