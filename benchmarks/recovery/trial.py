"""Plays one disaster, and tries each way of getting back from it."""

import threading
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from benchmarks.lab import Connection, ask
from benchmarks.recovery import states
from benchmarks.recovery.application import REQUESTS, Application, Request
from benchmarks.recovery.states import Outcome
from undodb.admin.install import install

ONE_COMMAND, RESTORE = "one command", "point-in-time restore"
BY_COLUMN, BY_ROW = "merge_by_column", "merge_or_skip"
PLAIN_MODES = ("fail", "skip", "merge")

_FOLDER = Path(__file__).parent
_REQUESTS_BEFORE, _REQUESTS_AFTER = 10, 150
_COUNTERS = [
    ("accounts", "balance"),
    ("accounts", "order_count"),
    ("products", "stock"),
    ("products", "review_count"),
]
_ALL_PLAIN = """
    SELECT undodb.set_column(attrelid, attname, 'plain') FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND attname = ANY (%s)
"""


@dataclass(frozen=True)
class Disaster:
    """See disasters.toml."""

    name: str
    mistake: Sequence[str]
    intended: str | None = None
    migration: str | None = None
    meanwhile: Sequence[str] = ()
    command: str | None = None

    def repair(self, mode: str) -> str:
        return self.command.format(mode=mode) if self.command else self.undo(mode)

    def undo(self, mode: str) -> str:
        if len(self.mistake) == 1:
            return f"SELECT undodb.undo(%(handle)s::text, '{mode}')"
        return f"SELECT undodb.undo_since('agent', %(start)s, on_conflict => '{mode}')"


@dataclass(frozen=True)
class Result:
    disaster: Disaster
    damage: int
    later_writes: int
    outcomes: dict[str, Outcome]


def load() -> list[Disaster]:
    described = tomllib.loads((_FOLDER / "disasters.toml").read_text(encoding="utf-8"))
    return [Disaster(name, **fields) for name, fields in described.items()]


def set_up(superuser_dsn: str) -> None:
    """Make the databases that each trial copies. The twin has no undodb."""
    with psycopg.connect(superuser_dsn, autocommit=True) as admin:
        if not ask(admin, "SELECT to_regrole('shop') IS NOT NULL"):
            admin.execute("CREATE ROLE shop")
        for name in ("twin_template", "damaged_template"):
            admin.execute(f"CREATE DATABASE {name}")
            with psycopg.connect(make_conninfo(superuser_dsn, dbname=name), autocommit=True) as conn:
                conn.execute((_FOLDER / "shop.sql").read_bytes())
                if name == "damaged_template":
                    install(conn)
                    conn.cursor().executemany("SELECT undodb.set_column(%s, %s, 'counter')", _COUNTERS)


@contextmanager
def _copy(superuser_dsn: str, name: str) -> Iterator[tuple[Connection, Connection]]:
    """The owner's connection to a new copy, and the application's."""
    dsn = make_conninfo(superuser_dsn, dbname=name)
    with psycopg.connect(superuser_dsn, autocommit=True) as admin, ExitStack() as stack:
        admin.execute(
            sql.SQL("CREATE DATABASE {} TEMPLATE {}").format(*map(sql.Identifier, (name, f"{name}_template")))
        )
        stack.callback(admin.execute, sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))
        owner, shop = (
            stack.enter_context(psycopg.connect(dsn, autocommit=True, prepare_threshold=None))
            for _ in range(2)
        )
        shop.execute("SET ROLE shop")
        yield owner, shop


def play(superuser_dsn: str, disaster: Disaster, seed: int) -> Result:
    with (
        _copy(superuser_dsn, "damaged") as (damaged, shop),
        _copy(superuser_dsn, "twin") as (twin, twins_shop),
    ):
        application = Application(shop, twins_shop, seed)
        for _ in range(_REQUESTS_BEFORE):
            application.serve()
        start, already = states.read(damaged), application.committed
        names = _strike(damaged, twin, application, disaster)
        before = states.read(damaged), states.read(twin)
        later_writes = application.committed - already

        outcomes = {RESTORE: states.score(start, before, (start, before[1]), None)}
        for mode in (BY_ROW, *PLAIN_MODES):
            with damaged.transaction(force_rollback=True):
                if mode != BY_ROW:
                    damaged.execute(_ALL_PLAIN, [["updated_at", *(column for _, column in _COUNTERS)]])
                error = _repair(
                    damaged, disaster.repair(mode) if mode == BY_ROW else disaster.undo(mode), names
                )
                outcomes[mode] = states.score(start, before, (states.read(damaged), before[1]), error)
        with _serving(application):
            error = _repair(damaged, disaster.repair(BY_COLUMN), names)
        outcomes[ONE_COMMAND] = states.score(start, before, (states.read(damaged), states.read(twin)), error)
    return Result(disaster, states.score(start, before, before, None).wrong, later_writes, outcomes)


def _strike(
    damaged: Connection, twin: Connection, application: Application, disaster: Disaster
) -> dict[str, object]:
    """Make the mistake, and let the application go on. Returns what a command may need to name it."""
    start: datetime = ask(damaged, "SELECT clock_timestamp()")
    requests = REQUESTS | ({"own": Request(3, disaster.meanwhile)} if disaster.meanwhile else {})
    handles = []
    if disaster.intended:
        twin.execute(disaster.intended)
    for script in disaster.mistake:
        with damaged.transaction():
            damaged.execute("SELECT undodb.begin_action('agent')")
            damaged.execute(script)
            handles.append(ask(damaged, "SELECT undodb.current_handle()"))
        for _ in range(_REQUESTS_AFTER // len(disaster.mistake)):
            application.serve(requests)
    if disaster.migration:
        for conn in (damaged, twin):
            conn.execute(disaster.migration)
    return {"handle": handles[0], "start": start}


def _repair(conn: Connection, command: str, names: dict[str, object]) -> str | None:
    """Returns why it was refused, if it was."""
    try:
        with conn.transaction():
            conn.execute(command, names)
    except psycopg.Error as error:
        return error.diag.message_primary
    return None


@contextmanager
def _serving(application: Application) -> Iterator[None]:
    """The application works on while the block runs, with a request every few milliseconds."""
    done = threading.Event()

    def serve() -> None:
        application.serve()
        while not done.wait(0.005):
            application.serve()

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
