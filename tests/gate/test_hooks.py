"""The gate knows no driver, and the psycopg driver notices when psycopg has changed under it."""

import re
import sys

import pytest
from psycopg._cursor_base import BaseCursor

from tests.support.paths import ROOT
from undodb.drivers.psycopg import hooks

pytestmark = pytest.mark.any_postgres


def test_the_gate_imports_no_driver():
    sources = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("undodb/gate/*.py")}
    assert "guard.py" in sources
    driver = re.compile(r"^\s*(from|import) (psycopg|undodb\.drivers)|pgconn", re.MULTILINE)
    assert [name for name, source in sources.items() if driver.search(source)] == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda patch: patch.delattr(BaseCursor, "_start_query"), "BaseCursor._start_query is missing"),
        (
            lambda patch: patch.setattr(BaseCursor, "_convert_query", lambda self, query, params, more: None),
            "_convert_query takes other arguments",
        ),
        (lambda patch: patch.setitem(sys.modules, "psycopg._preparing", None), "PrepareManager is missing"),
    ],
)
def test_a_changed_hook_is_named(monkeypatch, change, fault):
    hooks.check()
    change(monkeypatch)
    with pytest.raises(ImportError, match=f"{fault}.*pip install"):
        hooks.check()
