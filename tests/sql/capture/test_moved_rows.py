"""Postgres hides from statement triggers a row that MERGE moves between partitions."""

import pytest

import undodb
from tests.support.harness import act, as_role, rows, run, undo, value

SETUP = """
    CREATE TABLE log (day int, n int) PARTITION BY LIST (day);
    CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1); CREATE TABLE log_2 PARTITION OF log DEFAULT;
    INSERT INTO log VALUES (1, 1), (1, 2);
"""
MERGE = "MERGE INTO log USING (VALUES (1), (2), (3)) s (n) ON log.n = s.n "
MOVE = MERGE + "WHEN MATCHED AND s.n = 1 THEN UPDATE SET day = 3 - day"
INSERT = " WHEN NOT MATCHED THEN INSERT VALUES (1, s.n)"
DELETE = " WHEN MATCHED THEN DELETE"


@pytest.fixture
def dsn(installed):
    dsn = installed(SETUP)
    if int(value(dsn, "SHOW server_version_num")) < 150000:
        pytest.skip("MERGE is new in Postgres 15.")
    return dsn


def test_a_hidden_move_is_irreversible(dsn):
    for script in (
        MOVE,
        MOVE + INSERT,
        f"DO $$ BEGIN {MOVE}; END $$",
        f"PREPARE p AS {MOVE}; DO $$ BEGIN EXECUTE 'EXECUTE p'; END $$",
        f"CREATE FUNCTION move() RETURNS void LANGUAGE sql AS '{MOVE}'",
        "SELECT move()",
        MOVE + DELETE,
    ):
        reasons = value(dsn, "SELECT reasons FROM undodb.history WHERE handle = %s", [act(dsn, script)])
        assert ("MERGE moved rows" in str(reasons)) != script.startswith("CREATE"), script


def test_other_updates_of_a_partitioned_table_are_undone(dsn):
    for script in (
        MOVE + DELETE + INSERT,
        "DELETE FROM log WHERE n = 2; " + MERGE + "WHEN MATCHED THEN UPDATE SET day = 1, n = 7" + INSERT,
        "UPDATE log SET day = 2 -- no MERGE INTO",
    ):
        undo(dsn, act(dsn, script))
        assert rows(dsn, "SELECT * FROM log ORDER BY n") == [(1, 1), (1, 2)], script


def test_an_agent_role_needs_approval_for_a_hidden_move(dsn, new_role):
    role = new_role()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    assert undo(dsn, act(as_role(dsn, role), "UPDATE log SET day = 2"))["rows"] == 2
    with pytest.raises(undodb.ApprovalRequired, match="MERGE moved rows"):
        run(as_role(dsn, role), MOVE)
