import ast
import dataclasses
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import jaxlogreg as jlr
from examples.linear_probe import probe
from jaxlogreg.inputs.request import Request, keywords_of
from jaxlogreg.interface import types
from tests.cases import logistic

ROOT = Path(__file__).parent.parent
LAYERS = [
    "interface", "runtime", "matrix", "data", "objective", "pure", "scores", "solvers", "training", "inputs",
    "inference", "model", "checkpoints", "fitting", "sweeps",
    "api", "__init__", "sklearn", "plots", "cli", "__main__",
]  # fmt: skip
PART_OF_THE_RUNTIME = {"arrays": "runtime", "members": "runtime"}  # at the top level, since the manual imports them


def test_each_layer_imports_only_from_those_before_it():
    for path in (ROOT / "jaxlogreg").rglob("*.py"):
        layer = path.relative_to(ROOT).with_suffix("").parts[1]
        layer = PART_OF_THE_RUNTIME.get(layer, layer)
        imports = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        used = {module.split(".")[1] for module in imports if module.startswith("jaxlogreg.")}
        assert used - PART_OF_THE_RUNTIME.keys() <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_no_modules_import_each_other_in_a_circle():
    """An import inside a function counts too."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "jaxlogreg").rglob("*.py")
    }

    def imported(path):
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        return {name for node in nodes for each in node.names for name in (node.module, f"{node.module}.{each.name}")}

    graph = {name: imported(path) & modules.keys() for name, path in modules.items()}
    assert "jaxlogreg.solvers.methods.newton" in graph["jaxlogreg.solvers.methods.proximal"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_typed_keywords_are_those_of_a_request():
    assert {*types.Keywords.__annotations__} == {field.name for field in dataclasses.fields(Request)}
    assert {*types.FitKeywords.__annotations__, "l2", "l1"} == keywords_of("fit").keys()
    assert {*types.SolveKeywords.__annotations__, "l2", "l1"} == keywords_of("solve").keys()


def test_importing_loads_no_extras():
    script = (
        "import sys, jaxlogreg; jaxlogreg.fit; print({'sklearn', 'matplotlib', "
        "'typer', 'pyarrow', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.filterwarnings("ignore:The best setting is on the edge")
def test_the_linear_probe_runs_without_its_encoder(tmp_path):
    X, y = logistic(1000, 6, classes=6)
    assert min(probe(X, y, tmp_path).values()) > 2 / 6
    assert jlr.load(tmp_path / "trained.safetensors").best_setting["seed"] == 0
