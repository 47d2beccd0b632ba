"""Schema changes that ask nobody, and that their handle takes back so that pg_dump prints the same."""

import tomllib

import pytest

from tests.support.harness import act, as_role, prepare, run, undo
from tests.support.paths import CASES_FOLDER
from tests.support.schemas import loose_dump

SHARED, OWN = (
    tomllib.loads((CASES_FOLDER / name).read_text(encoding="utf-8"))
    for name in ("schema.toml", "schema_rich.toml")
)


def round_trip(server, dsn, change, undo_it):
    """Change, undo, redo and undo again."""
    before = loose_dump(server, dsn)
    handle = change()
    after = loose_dump(server, dsn)
    assert after != before
    undone = undo_it(handle)
    assert loose_dump(server, dsn) == before
    redone = undo_it(undone)
    assert loose_dump(server, dsn) == after
    undo_it(redone)
    assert loose_dump(server, dsn) == before


def through_the_wrapper(server, conn, dsn, change):
    def execute():
        action = conn.execute(change).action
        assert action.tier == "reversible"
        return action.handle

    round_trip(server, dsn, execute, lambda handle: conn.undo(handle).handle)


@pytest.mark.parametrize("change", SHARED["changes"])
def test_shared_case(server, installed, agent, change):
    dsn = installed(SHARED["setup"])
    through_the_wrapper(server, agent(dsn), dsn, change)


@pytest.mark.parametrize("installer", ["owner", "superuser"])
def test_shared_cases_in_an_ordinary_roles_database(server, new_database, new_role, agent, installer):
    owner = new_role()
    dsn = new_database(owner)
    run(as_role(dsn, owner), SHARED["setup"])
    prepare(as_role(dsn, owner) if installer == "owner" else dsn, "")
    before = loose_dump(server, dsn)
    conn = agent(as_role(dsn, owner))
    for change in SHARED["changes"]:
        conn.undo(conn.execute(change).action.handle)
        assert loose_dump(server, dsn) == before, change


@pytest.mark.parametrize("change", OWN["changes"] + OWN["drops"])
def test_rich_case(server, installed, agent, change):
    dsn = installed(OWN["setup"])
    through_the_wrapper(server, agent(dsn), dsn, change)


@pytest.mark.parametrize("change", OWN["drops"] + OWN["migrations"])
def test_drop_by_another_client(server, installed, change):
    dsn = installed(OWN["setup"])
    round_trip(server, dsn, lambda: act(dsn, change), lambda handle: undo(dsn, handle)["handle"])
