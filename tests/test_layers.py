"""Imports point one way: from the ways in, through the tasks and the gate, to the models."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

from tests.support.paths import ROOT

# A part may import only from the rows above its own.
LAYERS = [
    {"models"},
    {"errors", "_postgres"},
    {"classify", "admin"},
    {"gate"},
    {"drivers"},
    {"tasks"},
    {"connections", "rules", "files", "judge"},
    {"shell"},
    {"_shared"},
    {"sqlalchemy", "mcp", "console", "notify"},
    {"cli"},
    {"__main__"},
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("undodb/**/*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            below = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in below)


GRAPH = {name: set(imported(path)) & MODULES.keys() for name, path in MODULES.items()}


def layer(module):
    """The package's own __init__ gathers the public names, for the ways in."""
    part = "_shared" if module == "undodb" else module.split(".")[1]
    [number] = [number for number, parts in enumerate(LAYERS) if part in parts]
    return number, part


def test_no_part_imports_from_its_own_layer_or_one_above():
    pairs = {(layer(name), layer(other)) for name, others in GRAPH.items() for other in others}
    assert {(user[1], used[1]) for user, used in pairs if user != used and user[0] <= used[0]} == set()


def test_no_import_goes_in_a_circle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_the_core_imports_no_extra():
    extras = "openai mcp sqlalchemy starlette jinja2 uvicorn psycopg_pool apprise prometheus_client"
    program = f"import sys, undodb.cli.app; print(*set('{extras}'.split()) & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "\n"
