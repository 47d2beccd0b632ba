"""The two promises: programs keep working, and stored history keeps opening."""

import gzip
import hashlib
import json
from decimal import Decimal

import pytest

import undodb
from tests.released import history, names
from tests.support.clients import catalog, psql
from tests.support.harness import connect, rows, run, snapshot, undo, value
from undodb.admin.install import install
from undodb.admin.scripts import format_version

ROOT = history.FOLDER.parent.parent


def test_released_migrations_are_unchanged():
    """A change to the stored format is a new migration, whose hash is added when it is released."""
    lines = (history.FOLDER / "migrations.sha256").read_text().splitlines()
    frozen = {path: digest for digest, path in map(str.split, lines)}
    assert len(frozen) == len(list(history.FOLDER.glob("format_*"))) > 0
    assert {path: hashlib.sha256((ROOT / path).read_bytes()).hexdigest() for path in frozen} == frozen


def test_public_names_stay_and_new_ones_are_meant(installed):
    present, pinned = names.public_names(installed("SELECT")), names.pinned_names()
    assert sorted(pinned - present) == [], "programs may rely on these"
    assert sorted(present - pinned) == [], "make these private, or run: python -m tests.released.names"


@pytest.fixture
def released_roles(server):
    run(server.dsn(), "; ".join(f"CREATE ROLE {role} LOGIN" for role in history.ROLES))
    yield
    run(server.dsn(), f"DROP ROLE {', '.join(history.ROLES)}")


@pytest.mark.parametrize("path", sorted(history.FOLDER.glob("format_*")), ids=lambda path: path.name)
def test_released_history_is_upgraded_whole_and_undone(
    released_roles, server, new_database, installed, agent, path
):
    stored, dsn = json.loads(gzip.decompress(path.read_bytes())), new_database()
    psql(server, dsn, stored["dump"], "--set=ON_ERROR_STOP=1")
    with connect(dsn) as conn:
        install(conn)
    assert value(dsn, "SELECT undodb.status() -> 'format'") == format_version()
    assert [each for each in catalog(dsn) if " ON public." not in each[0]] == catalog(installed("SELECT"))

    listed = history.listed(dsn)
    for view, entries in stored["listed"].items():
        # A later release may show more columns.
        assert {
            key: {name: listed[view][key][name] for name in row} for key, row in entries.items()
        } == entries

    history.log.clear()
    conn = agent(dsn)
    assert conn.execute(history.KEYED, [1], idempotency_key="once").action.handle == stored["handles"][-2]
    assert history.kept_task(conn, 2) == (stored["handles"][-1], [(Decimal(9), "sad")], {"id": "kept"})
    [(request,)] = rows(dsn, "SELECT id FROM undodb.requests WHERE status = 'pending'")
    run(dsn, "SELECT undodb.approve(%s)", [request])
    assert agent(dsn, actor=None).run_approved(request).rowcount == 1

    statuses = [undo(dsn, handle)["status"] for handle in reversed(stored["handles"])]
    assert statuses == ["compensating"] + ["undone"] * (len(statuses) - 1)
    run(dsn, "DELETE FROM visits; UPDATE undodb.leases SET expires_at = now()")
    undodb.Worker(dsn, [history.released_ticket, history.released_mail]).run_once()
    closed = ("close", {"title": "kept", "blob": b"\xff", "nonce": 1}, {"id": "kept"})
    assert sorted(history.log) == [closed, ("mail", "held@example.com")]
    assert snapshot(dsn) == stored["start"]
