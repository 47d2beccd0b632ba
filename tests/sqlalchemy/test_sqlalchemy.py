"""The postgresql+undodb dialect, sync and async."""

import asyncio
import gc
import weakref

import psycopg
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import func, select, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker
from sqlalchemy.util import greenlet_spawn

import undodb
from tests.sql.revert.ddl.test_schema_tools import ALEMBIC, LIBRARY, write
from tests.support.harness import rows, run, snapshot, undo, value
from tests.support.schemas import loose_dump
from undodb.sqlalchemy import _ledger, actions, unwrap

pytestmark = pytest.mark.any_postgres

SHOP = """
    CREATE TABLE items (id serial PRIMARY KEY, name text NOT NULL, stock int NOT NULL DEFAULT 0, extra jsonb);
    CREATE TABLE parts (id int PRIMARY KEY, item int REFERENCES items DEFERRABLE INITIALLY DEFERRED);
    CREATE INDEX ON items (name) WHERE stock > 0;
    CREATE TABLE visits (path text);
    CREATE FUNCTION restock() RETURNS int LANGUAGE sql AS 'UPDATE items SET stock = 1 RETURNING 1';
    INSERT INTO items (name) SELECT 'item ' || n FROM generate_series(1, 200) n;
    INSERT INTO visits VALUES ('/');
"""


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    stock: Mapped[int] = mapped_column(default=0)
    extra = mapped_column(JSONB)


def url(dsn, driver="undodb", **query):
    given = conninfo_to_dict(dsn)
    scheme = f"postgresql+{driver}"
    return sa.URL.create(scheme, given["user"], None, given["host"], given["port"], given["dbname"], query)


def restock(item):
    return text(f"UPDATE items SET stock = stock + 1 WHERE id = {item}")


def handles(owner):
    return [action.handle for action in actions(owner)]


def recorded(dsn):
    return [handle for (handle,) in rows(dsn, "SELECT handle FROM undodb.history ORDER BY created_at")]


@pytest.fixture
def dsn(installed):
    return installed(SHOP, exclude=("visits",))


@pytest.fixture(params=["sync", "async"])
def on_engine(request, dsn):
    """Runs the function that it decorates on an engine. The async one is driven as its own classes do."""

    def with_options(**options):
        def decorate(scenario):
            def use(engine):
                try:
                    scenario(engine)
                finally:
                    engine.dispose()

            address = url(dsn, actor="orm-bot")
            if request.param == "sync":
                use(sa.create_engine(address, **options))
            else:
                asyncio.run(greenlet_spawn(use, create_async_engine(address, **options).sync_engine))

        return decorate

    return with_options


def change_200(session):
    for item in session.scalars(select(Item)).all():
        if item.id % 10 == 0:
            session.delete(item)
        elif item.id % 2:
            item.name = item.name.upper()
        else:
            item.stock, item.extra = item.id, {"n": item.id}


def check_one_handle_undoes(dsn, done, before):
    assert len(done) > 1
    assert sum(action.rows for action in done) == 200
    [handle] = {action.transaction for action in done}
    assert rows(dsn, "SELECT DISTINCT actor FROM undodb.history") == [("orm-bot",)]
    assert snapshot(dsn) != before
    assert undo(dsn, handle)["status"] == "undone"
    assert snapshot(dsn) == before


def test_a_commit_of_200_objects_is_undone_with_one_handle(dsn):
    before = snapshot(dsn)
    engine = sa.create_engine(url(dsn, actor="orm-bot"), poolclass=sa.NullPool)
    sessions = scoped_session(sessionmaker(engine))
    change_200(sessions)
    sessions.commit()
    assert actions(sessions) == actions(sessions())
    check_one_handle_undoes(dsn, actions(sessions), before)
    sessions.remove()
    assert actions(sessions) == []


def test_an_async_commit_of_200_objects_is_undone_with_one_handle(dsn):
    before = snapshot(dsn)

    async def scenario():
        engine = create_async_engine(url(dsn, actor="orm-bot"), poolclass=sa.NullPool)
        async with AsyncSession(engine) as session, session.begin():
            await session.run_sync(change_200)
        check_one_handle_undoes(dsn, actions(session), before)

        sessions = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        await sessions.execute(restock(1))
        await sessions.commit()
        async with engine.begin() as conn:
            await conn.execute(select(func.undodb.undo(actions(sessions)[0].handle)))
            assert [row.id async for row in await conn.stream(select(Item.id).order_by(Item.id))][-1] == 200
        assert handles(sessions) + handles(conn) == recorded(dsn)[-2:]
        await sessions.remove()

    asyncio.run(scenario())
    assert snapshot(dsn) == before


def test_rolled_back_work_leaves_no_handle(on_engine, dsn):
    @on_engine()
    def _(engine):
        with Session(engine) as session:
            session.execute(restock(1))
            session.commit()
            session.execute(restock(2))
            assert len(actions(session)) == 2
            session.rollback()

            session.execute(restock(3))
            outer = session.begin_nested()
            session.execute(restock(4))
            with session.begin_nested():
                session.execute(restock(5))
            outer.rollback()
            assert len(actions(session)) == 2
            with session.begin_nested():
                session.execute(restock(6))
            with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
                session.add_all([Item(id=500, name="new"), Item(name=None)])
            session.commit()

            session.execute(text("INSERT INTO parts VALUES (1, 999)"))
            with pytest.raises(sa.exc.IntegrityError):
                session.commit()
            session.rollback()

            session.execute(restock(7))
            with pytest.raises(sa.exc.DataError):
                session.execute(text("SELECT 1 / 0"))
            session.commit()  # which Postgres turns into a rollback

            session.execute(restock(8))
            session.invalidate()
            session.execute(restock(9))
        assert handles(session) == recorded(dsn)
        assert rows(dsn, "SELECT id FROM items WHERE stock > 0 ORDER BY id") == [(1,), (3,), (6,)]


def test_transaction_control_as_text_is_followed(on_engine, dsn):
    @on_engine()
    def _(engine):
        with engine.connect() as conn:
            script = [1, "COMMIT", 2, "ROLLBACK", 3, "SAVEPOINT a", 4, f"ROLLBACK TO a; {restock(5)}", "END"]
            for step in [*script, "INSERT INTO parts VALUES (1, 999)"]:
                conn.execute(text(step) if isinstance(step, str) else restock(step))
            with pytest.raises(sa.exc.IntegrityError):
                conn.execute(text("COMMIT"))
            assert handles(conn) == recorded(dsn)
            for step in [7, "COMMIT AND CHAIN", 8, "COMMIT; BEGIN", 6]:
                conn.execute(text(step) if isinstance(step, str) else restock(step))
        assert handles(conn) == recorded(dsn)
        assert value(dsn, "SELECT array_agg(id ORDER BY id) FROM items WHERE stock > 0") == [1, 3, 5, 7, 8]


def test_a_transaction_that_is_prepared_as_text_counts_as_committed(on_engine, dsn):
    @on_engine()
    def _(engine):
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as conn:
            for end in ("COMMIT", "ROLLBACK"):
                for step in ("BEGIN", restock(1).text, "PREPARE TRANSACTION 'p'", f"{end} PREPARED 'p'"):
                    conn.execute(text(step))
        committed, rolled_back = handles(conn)
        assert recorded(dsn) == [committed]
        with pytest.raises(undodb.UnknownHandle):
            undo(dsn, rolled_back)


def test_a_connection_keeps_its_borrowers_apart(on_engine, dsn):
    told = []

    @on_engine(pool_size=1, max_overflow=0, connect_args={"on_action": told.append})
    def _(engine):
        first, second = Session(engine), Session(engine)
        for session in (first, second, first):
            session.execute(restock(1))
            session.commit()
        raw = engine.raw_connection()
        raw.cursor().execute(restock(2).text)
        raw.commit()
        raw.close()
        with engine.connect() as conn:
            conn.connection.cursor().execute(restock(3).text)
            conn.connection.commit()
            with Session(conn) as bound, bound.begin():
                bound.execute(restock(4))
            conn.execute(restock(5))
            conn.commit()
        done = recorded(dsn)
        assert [action.handle for action in told] == done
        assert (handles(first), handles(second)) == ([done[0], done[2]], [done[1]])
        assert (handles(bound), handles(conn)) == ([done[5]], done[4:])

        gone = weakref.ref(first)
        del first, session
        gc.collect()
        assert gone() is None


def test_a_session_inside_a_transaction_that_is_rolled_back(on_engine):
    @on_engine()
    def _(engine):
        with engine.connect() as conn, conn.begin() as outer:
            with Session(conn, join_transaction_mode="create_savepoint") as session, session.begin():
                session.execute(restock(1))
            assert len(actions(session)) == 1
            outer.rollback()
        assert actions(session) == []


def test_isolation_levels_and_two_phase_commit(on_engine, dsn):
    @on_engine(isolation_level="REPEATABLE READ")
    def _(engine):
        for level in ("SERIALIZABLE", "AUTOCOMMIT"):
            with engine.connect().execution_options(isolation_level=level) as conn:
                conn.execute(restock(1))
                shown = conn.scalar(text("SHOW transaction_isolation"))
                assert (shown == "serializable") == (level == "SERIALIZABLE")
            assert handles(conn) == recorded(dsn)
        assert len(recorded(dsn)) == 1
        with Session(engine, twophase=True) as session:
            for end in (session.rollback, session.commit):
                assert session.scalar(text("SHOW transaction_isolation")) == "repeatable read"
                session.execute(restock(2))
                session.prepare()
                end()
        assert handles(session) == recorded(dsn)[1:] != []


def test_reflection_streaming_and_insertmanyvalues(on_engine, dsn):
    def reflected(engine):
        metadata = sa.MetaData()
        metadata.reflect(engine)
        return [
            str(create.compile(engine))
            for table in metadata.sorted_tables
            for create in (sa.schema.CreateTable(table), *map(sa.schema.CreateIndex, table.indexes))
        ]

    @on_engine(insertmanyvalues_page_size=100)
    def _(engine):
        assert reflected(engine) == reflected(sa.create_engine(url(dsn, "psycopg"), poolclass=sa.NullPool))
        assert len(reflected(engine)) == 4
        before = snapshot(dsn)
        with Session(engine, expire_on_commit=False) as session:
            added = [Item(name=f"100% :new {n}") for n in range(250)]
            session.add_all(added)
            session.flush()
            assert [item.id for item in added] == list(range(201, 451))
            streamed = session.scalars(select(Item.id).order_by(Item.id).execution_options(yield_per=50))
            assert session.scalar(text("SELECT count(*) FROM pg_cursors WHERE name <> ''")) == 1
            assert list(streamed) == list(range(1, 451))
            with pytest.raises(sa.exc.DatabaseError) as caught:
                session.execute(text("SELECT restock()").execution_options(stream_results=True))
            assert isinstance(unwrap(caught.value), undodb.Refused)
            session.commit()
        assert [action.rows for action in actions(session)] == [100, 100, 50]
        undo(dsn, actions(session)[0].transaction)
        assert snapshot(dsn) == before


def test_a_lost_connection(on_engine, dsn):
    def kill():
        run(
            dsn, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'orm'"
        )

    @on_engine(pool_pre_ping=True, connect_args={"application_name": "orm"})
    def _(engine):
        with Session(engine) as session:
            for after in (session.commit, lambda: session.execute(restock(2))):
                session.execute(restock(1))
                kill()
                with pytest.raises(sa.exc.OperationalError) as caught:
                    after()
                assert caught.value.connection_invalidated
                assert actions(session) == []
                session.rollback()
            for _ in range(2):
                session.execute(restock(1))
                session.commit()
                kill()
        assert handles(session) == recorded(dsn)
        assert value(dsn, "SELECT stock FROM items WHERE id = 1") == 2


def test_undodbs_errors_are_unwrapped(on_engine, dsn):
    @on_engine()
    def _(engine):
        with Session(engine) as session:
            with pytest.raises(sa.exc.DatabaseError) as caught:
                session.execute(text("DELETE FROM visits"))
            session.rollback()
            run(dsn, "SELECT undodb.approve(%s::text)", [unwrap(caught.value).request.id])
            session.execute(text("DELETE FROM visits"))
            session.execute(restock(1))
            session.commit()
            assert [action.tier for action in actions(session)] == ["irreversible", "reversible"]

            run(dsn, restock(1).text)
            with pytest.raises(sa.exc.DatabaseError) as caught:
                session.execute(select(func.undodb.undo(actions(session)[1].handle)))
            assert unwrap(caught.value).conflicts[0].key == {"id": 1}
            assert unwrap(caught.value.orig) is unwrap(caught.value)
            with pytest.raises(sa.exc.DataError) as caught:
                session.execute(text("SELECT 1 / 0"))
            assert unwrap(caught.value) is None


def test_only_the_newest_actions_are_kept(dsn, monkeypatch):
    monkeypatch.setattr(_ledger, "MAX_ACTIONS", 3)
    with sa.create_engine(url(dsn), poolclass=sa.NullPool).connect() as conn:
        for end in [conn.commit] * 2 + [conn.rollback] * 3 + [conn.commit] * 2:
            conn.execute(restock(1))
            end()
    assert handles(conn) == recorded(dsn)[1:]


def test_mistakes_in_setting_up_are_explained(dsn, empty_dsn):
    with pytest.raises(sa.exc.DatabaseError) as caught:
        sa.create_engine(url(empty_dsn)).connect()
    assert isinstance(unwrap(caught.value), undodb.NotInstalled)
    with pytest.raises(sa.exc.ProgrammingError, match="actor's name"):
        sa.create_engine(url(dsn, actor=("one", "two"))).connect()
    with psycopg.connect(dsn) as bare, pytest.raises(sa.exc.ArgumentError, match="does not guard"):
        sa.create_engine("postgresql+undodb://", creator=lambda: bare).connect()
    with pytest.raises(ValueError, match=r"postgresql\+undodb://"):
        actions(Session(sa.create_engine(url(dsn, "psycopg"))))
    with pytest.raises(TypeError, match="not Engine"):
        actions(sa.create_engine(url(dsn)))

    own = sa.create_engine("postgresql+undodb://", creator=lambda: undodb.connect(dsn), poolclass=sa.NullPool)
    with own.begin() as conn:
        conn.execute(restock(1))
    assert handles(conn) == recorded(dsn) != []


ALEMBIC_ENV = """
    import sqlalchemy as sa
    from alembic import context

    settings = context.config.get_section("alembic")
    with sa.engine_from_config(settings, poolclass=sa.NullPool).connect() as connection:
        context.configure(connection=connection)
        with context.begin_transaction():
            context.run_migrations()
"""
LASTING_STEP = """
    from alembic import op

    revision, down_revision = "renumber", "tidy"

    def upgrade():
        op.execute("SELECT setval('authors_id_seq', 100)")
"""


def test_an_alembic_upgrade(server, installed, tmp_path):
    dsn = installed(LIBRARY)
    write(tmp_path, ALEMBIC | {"env.py": ALEMBIC_ENV, "versions/renumber.py": LASTING_STEP})
    config = Config()
    config.set_main_option("script_location", str(tmp_path))
    config.set_main_option("sqlalchemy.url", str(url(dsn, actor="alembic")))
    before = loose_dump(server, dsn)

    command.upgrade(config, "tidy")
    assert rows(dsn, "SELECT book, mean FROM ratings ORDER BY book") == [(1, 5), (2, 4)]
    [(handle, actor)] = rows(dsn, "SELECT DISTINCT transaction, actor FROM undodb.history")
    assert actor == "alembic"
    undo(dsn, handle)
    assert loose_dump(server, dsn) == before

    with pytest.raises(sa.exc.DatabaseError) as caught:
        command.upgrade(config, "head")
    assert loose_dump(server, dsn) == before
    run(dsn, "SELECT undodb.approve(%s::text)", [unwrap(caught.value).request.id])
    command.upgrade(config, "head")
    assert value(dsn, "SELECT version_num FROM alembic_version") == "renumber"
