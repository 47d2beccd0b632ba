"""The guarded connections behave as psycopg's do, and every way through them is guarded."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta

import psycopg
import psycopg_pool
import pydantic
import pytest
from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types import TypeInfo

import undodb
from tests.support.harness import connect, rows, run, snapshot, undo, value
from tests.support.wrapper import held
from undodb.admin.install import uninstall

SETUP = """
    CREATE TABLE products (id serial PRIMARY KEY, name text NOT NULL);
    INSERT INTO products (name) VALUES ('Cup'), ('Pan');
    CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 12000);
    CREATE TABLE loose (id int);
    CREATE FUNCTION tidy() RETURNS int LANGUAGE sql AS 'DELETE FROM products WHERE id = 1 RETURNING id';
    CREATE FUNCTION dbl(int) RETURNS int LANGUAGE sql AS 'SELECT $1 * 2';
"""
RENAME = "UPDATE products SET name = %s WHERE id = %s"
IDLE = psycopg.pq.TransactionStatus.IDLE


@pytest.fixture
def dsn(installed):
    return installed(SETUP, exclude=("loose",))


def names(dsn):
    return [name for (name,) in rows(dsn, "SELECT name FROM products ORDER BY id")]


def test_a_rename_is_undone_under_the_agents_name(either, dsn):
    conn = either(dsn, actor="support-bot")
    cursor = conn.execute(RENAME, ["Mug", 1])
    action = cursor.action
    assert (cursor.rowcount, cursor.statusmessage, action.rows, action.tier) == (
        1,
        "UPDATE 1",
        1,
        "reversible",
    )
    assert abs(action.undo_until - datetime.now(UTC) - timedelta(hours=24)) < timedelta(minutes=5)
    with pytest.raises(pydantic.ValidationError):
        action.rows = 2

    result = conn.undo(action.handle)
    assert (result.status, result.rows, names(dsn)) == ("undone", 1, ["Cup", "Pan"])
    assert rows(dsn, "SELECT handle, actor, undoes, undone_by FROM undodb.history ORDER BY created_at") == [
        (action.handle, "support-bot", None, result.handle),
        (result.handle, "support-bot", action.handle, None),
    ]
    assert conn.undo(action.handle).status == "already_undone"
    conn.undo(result.handle)
    assert names(dsn) == ["Mug", "Pan"]
    assert value(dsn, "SELECT count(*) FROM undodb.actions") == 3


def test_a_persons_edit_is_a_conflict_and_the_transaction_goes_on(either, dsn):
    handle = either(dsn).execute("UPDATE products SET name = name || '!'").action.handle
    run(dsn, "UPDATE products SET name = 'Beaker' WHERE id = 1")
    conn = either(dsn, autocommit=False)
    with pytest.raises(undodb.Conflict, match=r'public\.products \{"id": 1\}') as caught:
        conn.undo(handle)
    assert [(each.key, each.changed_by) for each in caught.value.conflicts] == [({"id": 1}, "postgres")]
    assert conn.execute("SELECT key FROM undodb.conflicts(%s)", [handle]).fetchall() == [({"id": 1},)]
    assert conn.undo(handle, "skip", dry_run=True).handle is None
    assert [each.key for each in conn.undo(handle, on_conflict="skip").skipped] == [{"id": 1}]
    conn.commit()
    assert names(dsn) == ["Beaker", "Pan"]


def test_an_actor_undoes_only_its_own_actions(agent, dsn):
    handle = agent(dsn, actor="one").execute(RENAME, ["Mug", 1]).action.handle
    other = agent(dsn, actor="other")
    for attempt in ("SELECT undo(%s)", "SELECT undodb.undo(%s::uuid)"):
        with pytest.raises(undodb.UnknownHandle):
            other.execute(attempt, [handle])
    with pytest.raises(undodb.UnknownHandle):
        other.undo("no such\0handle")
    with pytest.raises(undodb.Refused):
        agent(dsn, actor="one").execute("SELECT undo(%s), tidy()", [handle])
    cursor = agent(dsn, actor="one").execute("SELECT undo(%s)", [handle])
    assert cursor.fetchone()[0]["handle"] == cursor.action.handle
    assert names(dsn) == ["Cup", "Pan"]


def test_a_transaction_has_one_handle_and_each_call_its_own(either, dsn):
    conn = either(dsn, autocommit=False)
    first = conn.execute(RENAME, ["Mug", 1]).action
    assert conn.execute(RENAME, ["Nothing", 9]).action is None
    assert conn.execute("SELECT undodb.current_handle()").fetchone() == (first.handle,)
    second = conn.execute("DELETE FROM products WHERE id = 2").action
    with pytest.raises(ZeroDivisionError), conn.transaction():  # noqa: PT012
        lost = conn.execute("INSERT INTO products (name) VALUES ('Lost')").action
        raise ZeroDivisionError
    conn.commit()
    assert first.transaction == second.transaction != first.handle != second.handle
    with pytest.raises(undodb.UnknownHandle):
        conn.undo(lost.handle)
    assert conn.undo(first.transaction).rows == 2
    conn.commit()
    assert names(dsn) == ["Cup", "Pan"]


def test_ordinary_errors_pass_through(either, dsn):
    conn = either(dsn)
    for statement, error in [
        ("UPDATE products SET name = NULL", psycopg.errors.NotNullViolation),
        ("SELECT * FROM nowhere", psycopg.errors.UndefinedTable),
        ("SELECT nothing()", psycopg.errors.UndefinedFunction),
        ("DELETE FROM products; SELECT 1 / 0", psycopg.errors.DivisionByZero),
        ("DELETE FORM products", psycopg.errors.SyntaxError),
        ("COPY products FROM STDIN", psycopg.ProgrammingError),
    ]:
        with pytest.raises(error):
            conn.execute(statement)
        assert conn.info.transaction_status == IDLE
    with pytest.raises(psycopg.OperationalError):
        conn.execute("DELETE FROM products WHERE id IN (" + ",".join(["%s"] * 70000) + ")", [1] * 70000)
    assert conn.execute("SELECT count(*) FROM products").fetchone() == (2,)

    conn = either(dsn, autocommit=False)
    with pytest.raises(psycopg.errors.NotNullViolation):
        conn.execute("UPDATE products SET name = NULL")
    with pytest.raises(psycopg.errors.InFailedSqlTransaction):
        conn.execute("SELECT 1")
    conn.rollback()
    assert conn.execute(RENAME, ["Mug", 1]).rowcount == 1


@pytest.mark.parametrize(
    "send",
    [
        lambda conn: conn.execute("DELETE FORM products"),
        lambda conn: conn.execute("SELECT %s; SELECT 2", [1]),
        lambda conn: conn.execute(b"SELECT '\xff'"),
        lambda conn: conn.execute("DO $$ BEGIN nonsense; END $$"),
        lambda conn: conn.cursor().executemany("DELETE FORM products WHERE id = %s", [[1], [2]]),
        lambda conn: list(conn.cursor().stream("SELEC 1")),
        lambda conn: conn.cursor().copy("COPY products FORM STDIN").__enter__(),
        lambda conn: conn.cursor("named").execute("SELEC 1"),
    ],
    ids=["syntax", "two_with_parameters", "encoding", "block", "many", "stream", "copy", "named"],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.any_postgres
def test_what_the_server_would_reject_aborts_the_transaction(agent, dsn, send):
    conn = agent(dsn, autocommit=False)
    for is_first in (True, False):
        if not is_first:
            conn.execute(RENAME, ["Mug", 1])
        with pytest.raises(psycopg.errors.SyntaxError):
            send(conn)
        assert conn.info.transaction_status == psycopg.pq.TransactionStatus.INERROR
        conn.commit()
    assert names(dsn) == ["Cup", "Pan"]


def test_rows_come_as_psycopg_gives_them(either, dsn):
    conn = either(dsn, row_factory=dict_row)
    query = sql.SQL("UPDATE {} SET name = %(name)s RETURNING id, name").format(sql.Identifier("products"))
    for _ in range(8):  # past the point where statements get prepared
        cursor = conn.execute(query, {"name": "100%"}, binary=True)
        assert cursor.fetchall() == [{"id": 1, "name": "100%"}, {"id": 2, "name": "100%"}]
    cursor.execute("SELECT 1 AS one; DELETE FROM products RETURNING id")
    assert cursor.fetchall() == [{"one": 1}]
    assert cursor.nextset()
    assert (cursor.rowcount, cursor.action.rows) == (2, 2)
    assert cursor.execute("SELECT 1").action is None


def test_scripts_may_open_and_end_their_transaction(agent, dsn):
    conn = agent(dsn)
    assert conn.execute("BEGIN; DELETE FROM products; ROLLBACK").action is None
    assert conn.execute("DELETE FROM products; ROLLBACK").action is None
    held(conn.execute, "BEGIN; DELETE FROM big; COMMIT")
    with pytest.raises(undodb.ApprovalRequired):
        conn.execute("DELETE FROM products; COMMIT; DELETE FROM big")
    assert (conn.info.transaction_status, names(dsn)) == (IDLE, ["Cup", "Pan"])
    script = (
        "BEGIN; SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; DELETE FROM products; COMMIT; ANALYZE products"
    )
    undo(dsn, conn.execute(script).action.handle)
    assert names(dsn) == ["Cup", "Pan"]
    assert conn.execute("VACUUM products").statusmessage == "VACUUM"


@pytest.mark.parametrize("client_side", [False, True])
def test_executemany_is_one_action(either, dsn, client_side):
    conn = either(dsn)
    if client_side:
        is_sync = isinstance(conn, undodb.Connection)
        conn = either(dsn, cursor_factory=psycopg.ClientCursor if is_sync else psycopg.AsyncClientCursor)
    before = snapshot(dsn)
    cursor = conn.cursor()
    cursor.executemany("INSERT INTO products (name) VALUES (%s)", ([f"it's {n}"] for n in range(30)))
    assert (cursor.rowcount, cursor.action.rows) == (30, 30)
    conn.undo(cursor.action.handle)
    cursor.executemany("DELETE FROM products WHERE id = %s RETURNING name", [[1], [2]], returning=True)
    assert (cursor.fetchone(), cursor.nextset(), cursor.fetchone()) == (("Cup",), True, ("Pan",))
    conn.undo(cursor.action.handle)
    cursor.executemany(RENAME, [])
    assert (cursor.rowcount, cursor.action) == (0, None)
    held(cursor.executemany, "DELETE FROM big WHERE id %% 3 = %s", [[0], [1], [2]])
    assert snapshot(dsn) == before


@pytest.mark.parametrize("autocommit", [True, False])
def test_copy_is_guarded(either, dsn, autocommit):
    conn = either(dsn, autocommit=autocommit)
    before = snapshot(dsn)
    cursor = conn.cursor()
    with cursor.copy("COPY products (name) FROM STDIN") as copy:
        copy.write_row(["Lid"])
    assert (cursor.rowcount, cursor.action.rows) == (1, 1)
    conn.undo(cursor.action.handle)
    with cursor.copy("COPY (SELECT dbl(id) FROM products WHERE id = %s) TO STDOUT", [2]) as copy:
        assert list(copy.rows()) == [("4",)]
    assert cursor.action is None
    for statement in ("COPY loose FROM STDIN", "COPY (DELETE FROM big RETURNING id) TO STDOUT"):
        with pytest.raises(undodb.ApprovalRequired), cursor.copy(statement) as copy:
            list(copy.rows())
    with pytest.raises(psycopg.ProgrammingError), cursor.copy("DELETE FROM products"):
        pass
    conn.commit()
    with pytest.raises(psycopg.errors.InvalidTextRepresentation), cursor.copy("COPY big FROM STDIN") as copy:
        copy.write("x\n")
    conn.rollback()
    assert snapshot(dsn) == before


def test_a_failed_copy_block_leaves_no_transaction_open(either, dsn):
    conn = either(dsn)
    with pytest.raises(ZeroDivisionError), conn.cursor().copy("COPY big FROM STDIN") as copy:  # noqa: PT012
        copy.write_row([-1])
        raise ZeroDivisionError
    assert conn.info.transaction_status == IDLE
    assert value(dsn, "SELECT min(id) FROM big") == 1


def test_stream_is_guarded(either, dsn):
    cursor = either(dsn).cursor()
    assert list(cursor.stream("SELECT id FROM products ORDER BY id")) == [(1,), (2,)]
    assert cursor.action is None
    held(list, cursor.stream("DELETE FROM big RETURNING id"))
    assert list(cursor.stream("SELECT tidy()")) == [(1,)]
    assert cursor.action.rows == 1


def test_named_cursors_read_and_never_write(either, dsn):
    conn = either(dsn, autocommit=False)
    with conn.cursor("page") as cursor:
        cursor.execute("SELECT dbl(id) FROM big WHERE id > %s ORDER BY id", [10])
        assert cursor.fetchmany(2) == [(22,), (24,)]
    for query in ("SELECT tidy()", "SELECT setval('products_id_seq', 1)", "SELECT 1; DELETE FROM big"):
        with pytest.raises(undodb.Refused), conn.cursor("bad", withhold=True) as cursor:
            cursor.execute(query)
    with pytest.raises(undodb.Refused):
        conn.execute("DECLARE later CURSOR WITH HOLD FOR SELECT tidy()")
    conn.commit()
    assert names(dsn) == ["Cup", "Pan"]


@pytest.mark.parametrize("autocommit", [True, False])
def test_pipelines_are_guarded(either, dsn, autocommit):
    conn = either(dsn, autocommit=autocommit)
    with conn.pipeline():
        with conn.transaction():
            written = conn.execute(RENAME, ["Mug", 1])
            held(conn.execute, "DELETE FROM big")
        read = conn.execute("SELECT name FROM products WHERE id = 1")
    conn.commit()
    assert read.fetchone() == ("Mug",)
    undo(dsn, written.action.handle)
    assert names(dsn) == ["Cup", "Pan"]


def test_cursors_made_by_hand_are_guarded_or_refused(agent, dsn):
    class Logging(psycopg.Cursor):
        def execute(self, query, *args, **kwargs):
            log.append(query)
            return super().execute(query, *args, **kwargs)

    log = []
    conn = agent(dsn)
    before = snapshot(dsn)
    assert TypeInfo.fetch(conn, "text").oid == 25
    held(psycopg.Cursor(conn).execute, "DELETE FROM big")
    held(psycopg.RawCursor(conn).execute, "DELETE FROM big WHERE id > $1", [0])
    for use in (
        lambda: psycopg.Cursor(conn).executemany("DELETE FROM big WHERE id > %s", [[0]]),
        lambda: list(psycopg.Cursor(conn).stream("DELETE FROM big RETURNING id")),
        lambda: psycopg.Cursor(conn).copy("COPY loose FROM STDIN").__enter__(),
        lambda: psycopg.ServerCursor(conn, "c", withhold=True).execute("SELECT tidy()"),
    ):
        with pytest.raises(undodb.Refused):
            use()
    conn.cursor_factory = Logging
    held(conn.execute, "DELETE FROM big")
    assert log == ["DELETE FROM big"]
    assert snapshot(dsn) == before


def test_pools(dsn):
    options = {"kwargs": {"actor": "pooled"}, "min_size": 1, "open": False}

    async def use_async_pool():
        pool = psycopg_pool.AsyncConnectionPool(dsn, connection_class=undodb.AsyncConnection, **options)
        async with pool, pool.connection() as conn:
            await conn.execute(RENAME, ["Pot", 2])

    check = psycopg_pool.ConnectionPool.check_connection
    pool = psycopg_pool.ConnectionPool(dsn, connection_class=undodb.Connection, check=check, **options)
    with pool, pool.connection() as conn:
        conn.execute(RENAME, ["Mug", 1])
        held(conn.execute, "DELETE FROM big")
    asyncio.run(use_async_pool())
    assert rows(dsn, "SELECT actor, rows FROM undodb.history") == [("pooled", 1)] * 2


def test_on_action_may_use_the_connection(either, dsn):
    seen = []
    conn = either(dsn, on_action=seen.append)
    conn.execute("SELECT 1")
    action = conn.execute(RENAME, ["Mug", 1]).action
    assert seen == [action]
    with undodb.connect(dsn, on_action=lambda _: seen.append(again.execute("SELECT 7").fetchone())) as again:
        again.execute(RENAME, ["Pot", 2])
    assert seen[1:] == [(7,)]


def test_threads_share_a_connection(agent, dsn):
    conn = agent(dsn)
    handles = []

    def work(start):
        for key in range(start, start + 20):
            handles.append(conn.execute("DELETE FROM big WHERE id = %s", [key]).action.handle)

    threads = [threading.Thread(target=work, args=[start]) for start in (1, 101, 201)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(handles)) == value(dsn, "SELECT count(*) FROM undodb.history WHERE rows = 1") == 60


def test_a_cancelled_call_changes_nothing(dsn):
    async def cancel_then_read():
        async with await undodb.AsyncConnection.connect(dsn, autocommit=True) as conn:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(conn.execute("DELETE FROM products; SELECT pg_sleep(60)"), 1)
            assert conn.info.transaction_status == IDLE
            return await (await conn.execute("SELECT count(*) FROM products")).fetchone()

    assert asyncio.run(cancel_then_read()) == (2,)


def test_a_lost_connection_is_reported_as_psycopg_does(either, dsn):
    conn = either(dsn)
    run(dsn, "SELECT pg_terminate_backend(%s, 10000)", [conn.info.backend_pid])
    with pytest.raises(psycopg.OperationalError):
        conn.execute(RENAME, ["Mug", 1])
    assert conn.broken


def test_a_missing_install_says_what_to_run(either, empty_dsn, dsn):
    with pytest.raises(undodb.NotInstalled, match="undodb install"):
        either(empty_dsn)
    conn = either(dsn)
    with connect(dsn) as admin:
        uninstall(admin)
    with pytest.raises(undodb.NotInstalled, match="undodb install"):
        conn.execute("DELETE FROM big")


def test_a_read_only_session_reads(agent, dsn):
    conn = agent(dsn, options="-c default_transaction_read_only=on")
    assert conn.execute("SELECT dbl(2)").fetchone() == (4,)
    for statement in ("SELECT tidy()", "DELETE FROM products"):
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
            conn.execute(statement)


def test_a_ten_megabyte_insert(agent, dsn):
    values = ",".join(f"('{n:0>90}')" for n in range(110_000))
    assert len(values) > 10_000_000
    conn = agent(dsn)
    action = conn.execute("INSERT INTO products (name) VALUES " + values).action
    assert action.rows == conn.undo(action.handle).rows == 110_000
    assert names(dsn) == ["Cup", "Pan"]
