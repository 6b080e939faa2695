"""Imports run down the layers of docs/architecture.md, and never in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import torchvf

ROOT = Path(torchvf.__file__).parent
LAYERS = "numerics data systems model inference fields estimators analysis plot neural cli".split()  # noqa: SIM905
FILES = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.rglob("*.py")}


def imported(path):
    nodes = (node for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    found = (node for node in nodes if isinstance(node, ast.ImportFrom))
    names = (f"{n.module}{end}" for n in found for a in n.names for end in ("", f".{a.name}"))
    return {name.removeprefix("torchvf.") for name in names if name.startswith("torchvf.")} & set(
        FILES
    )


IMPORTS = {name: imported(path) for name, path in FILES.items() if not name.startswith("__")}


def test_imports_run_down():
    def layer(name):
        return LAYERS.index(name.split(".")[0])

    assert [(a, b) for a, uses in IMPORTS.items() for b in uses if layer(b) > layer(a)] == []


def test_imports_form_no_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(IMPORTS)
