"""Runs the cases of truthful.toml and live.toml, whose first lines say how."""

import re
import tomllib

import psycopg
from psycopg import sql

from tests.support.harness import act, as_role, connect, rows, run, value
from tests.support.paths import CASES_FOLDER
from tests.support.schemas import loose_dump

_DEFAULT = "SELECT undodb.undo_since('bot', :start)"


def cases(name):
    return tomllib.loads((CASES_FOLDER / name).read_text(encoding="utf-8"))


def ensure_roles(server):
    """They are superusers, so that a case needs no grants, and what each makes has its own owner."""
    for role in ("bot", "app"):
        if not rows(server.dsn(), "SELECT 1 FROM pg_roles WHERE rolname = %s", [role]):
            run(server.dsn(), f"CREATE ROLE {role} LOGIN SUPERUSER")


def drop_roles(server):
    run(server.dsn(), "DROP ROLE IF EXISTS bot, app")


def check(server, installed, case):
    dsn = installed(case["setup"])
    if "prepare" in case:
        run(dsn, case["prepare"])
    start = value(dsn, "SELECT clock_timestamp()")
    steps = [step.split(": ", 1) for step in case["steps"]]
    handles = [(role, act(as_role(dsn, role), script)) for role, script in steps]
    own = [handle for role, handle in handles if role == "bot"]
    expected = case.get("expect", "twin").split(" or ")
    if rows(dsn, "SELECT 1 FROM undodb.history WHERE actor = 'bot' AND tier = 'irreversible'"):
        assert "irreversible" in expected
        return

    before = loose_dump(server, dsn) if "conflict" in expected else None
    try:
        _recover(dsn, case.get("recover", _DEFAULT), start=start, first=own[0], last=own[-1])
    except psycopg.Error as error:
        if error.sqlstate != "UD001" or "conflict" not in expected:
            raise
        assert loose_dump(server, dsn) == before
        return

    assert {"twin", "check"} & set(expected)
    if "twin" in expected:
        twin = installed(case["setup"])
        for role, script in steps:
            if role == "app":
                run(as_role(twin, role), script)
        assert _without_ids(loose_dump(server, dsn)) == _without_ids(loose_dump(server, twin))
    if "check" in case:
        assert value(dsn, _filled(case["check"], start=start)) is True


def _without_ids(dumped):
    """Each install draws the ids in its triggers."""
    return re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "", dumped)


def _recover(dsn, queries, **values):
    with connect(dsn) as conn:
        for query in [queries] if isinstance(queries, str) else queries:
            conn.execute(_filled(query, **values))


def _filled(query, **values):
    for name, given in values.items():
        query = query.replace(f":{name}", sql.Literal(given).as_string())
    return query
