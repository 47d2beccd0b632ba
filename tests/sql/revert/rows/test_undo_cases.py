"""Every case in cases/undo.toml, against a twin database that ran everything but the action."""

import tomllib

import pytest

from tests.support.harness import act, run, snapshot, undo
from tests.support.paths import CASES_FOLDER
from undodb import errors
from undodb.admin.scripts import install_script

CASES = tomllib.loads((CASES_FOLDER / "undo.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("installer", ["superuser", "owner"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case, installer, installed_in_place, empty_dsn):
    dsn, twin = installed_in_place(case["setup"], by_owner=installer == "owner"), empty_dsn
    run(twin, case["setup"])
    for database in (dsn, twin):
        run(database, case.get("first", ""))
    if installer == "owner":  # who has no event triggers to track new tables
        run(dsn, install_script(define=False))
    handle = act(dsn, case["action"])
    run(dsn, case.get("later", ""))
    before = snapshot(dsn)
    expect = case.get("expect", "exact")

    try:
        outcome = undo(dsn, handle)["status"]
    except errors.Error as error:
        if expect == "exact":
            raise
        outcome = error.sqlstate

    if outcome == "undone":
        assert expect != "conflict"
        run(twin, case.get("later", ""))
        assert snapshot(dsn) == snapshot(twin)
        run(dsn, case.get("then", ""))
    else:
        assert outcome == "UD001" or (expect == "exact or refused" and outcome.startswith("UD"))
        assert snapshot(dsn) == before
