"""Calls point one way: no folder of sql/ calls one that comes after it."""

import re
from collections import Counter

import pytest

from tests.support.paths import ROOT
from undodb.admin.scripts import LAYERS

pytestmark = pytest.mark.any_postgres

FILES = {
    path: re.sub(r"--.*", "", path.read_text(encoding="utf-8"))
    for layer in LAYERS
    for path in (ROOT / "sql" / layer).rglob("*.sql")
}


def layer(path):
    return LAYERS.index(path.relative_to(ROOT / "sql").parts[0])


def called(source):
    """A private name inside a string is dynamic SQL. A public one there is advice in a message."""
    code = re.sub(r"'[^']*'", "", source)
    return {*re.findall(r"undodb\.(_\w+)\(", source), *re.findall(r"undodb\.(\w+)\(", code)}


def test_every_folder_is_a_layer():
    assert {path.name for path in (ROOT / "sql").iterdir()} == {*LAYERS, "install", "cluster"}


def test_no_private_function_is_defined_twice():
    """The later one would silently replace the other."""
    names = Counter(re.findall(r"CREATE OR REPLACE FUNCTION undodb\.(_\w+)", "".join(FILES.values())))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_layer_calls_one_above_it():
    defined = {
        name: path
        for path, source in FILES.items()
        for name in re.findall(r"CREATE OR REPLACE FUNCTION undodb\.(\w+)", source)
    }
    calls = {(path, name) for path, source in FILES.items() for name in called(source) & defined.keys()}
    assert any(layer(defined[name]) < layer(path) for path, name in calls)
    assert {(path.name, name) for path, name in calls if layer(defined[name]) > layer(path)} == set()
