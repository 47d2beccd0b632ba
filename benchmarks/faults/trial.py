"""One run: load, strikes, and the audit."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psycopg

from benchmarks.faults import bank, upkeep
from benchmarks.faults.audit import Audit
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.crew import MEMBERS, WORKER, Crew
from benchmarks.faults.ledger import Ledger, Strike
from benchmarks.faults.receipts import valid_receipts
from benchmarks.faults.strikes import Aim, Fault, Striker, casualties, plan
from benchmarks.faults.waiting import wait_for
from undodb.admin.install import install, switch_recorder
from undodb.admin.server import Server

_OTHER_SESSIONS = """
    SELECT FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""
_OPEN_TASKS = "SELECT FROM undodb.tasks WHERE state = 'open'"
_SHARED_BACKENDS = "SELECT FROM transfers GROUP BY backend HAVING count(DISTINCT client) > 1"


@dataclass
class Trial:
    postgres: str
    ledger: Ledger
    audit: Audit
    findings: dict[str, list[str]]
    """What each check found wrong."""
    control: upkeep.Tally
    beside_undodb: upkeep.Tally


def _upkeep(binaries: Path, seed: int, rounds: int, recorder: str) -> Iterator[upkeep.Tally]:
    """The control's tally, and then undodb's."""
    with Server(binaries, {"fsync": "off"}) as server:
        for name in ("control", "beside_undodb"):
            with psycopg.connect(server.dsn(), autocommit=True) as conn:
                conn.execute(f"CREATE DATABASE {name}")
            yield upkeep.run(server.dsn(name), seed, rounds, with_undodb=name != "control", recorder=recorder)


def run(
    binaries: Path,
    seed: int,
    rounds: int,
    *,
    short: bool,
    say: Callable[[str], object],
    recorder: str = "sql",
) -> Trial:
    say("Migrating beside an application, without undodb and with it.")
    control, beside_undodb = _upkeep(binaries, seed, rounds, recorder)
    strikes = plan(at_random=not short)
    order = random.Random(seed)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="undodb-ledger-"))
        ledger = Ledger(Path(folder) / "ledger")
        cluster = Cluster(binaries, cleanup)
        with cluster.administer() as conn:
            conn.execute(bank.SCHEMA)
            install(conn, exclude=bank.UNRECORDED)
            switch_recorder(conn, recorder)
            conn.execute(bank.ALLOWANCE)
            conn.execute("SELECT undodb.set_policy('lease', '2 seconds')")
            conn.execute(bank.ROLES)
            start = bank.snapshot(conn)
            set_up = {name for (name,) in conn.execute("SELECT transaction FROM undodb.history")}

        crew = Crew(cluster, ledger, seed, pause=0.1 if short else 0)
        cleanup.callback(crew.close)
        for name in [*MEMBERS, WORKER]:
            crew.start(name)
        crew.await_progress(3)
        striker = Striker(cluster, crew, ledger, seed)
        for number in range(1, rounds + 1):
            for fault, aim in order.sample(strikes, len(strikes)):
                crew.await_progress(0 if short else 10)
                say(f"Round {number} of {rounds}: {fault}, {aim}.")
                striker.strike(fault, aim)
        crew.finish()
        conn = cleanup.enter_context(cluster.administer())
        wait_for("the worker to end every task", lambda: not conn.execute(_OPEN_TASKS).rowcount)
        crew.close()
        cluster.pooler.kill()

        say(f"Auditing {len(ledger.attempts):,} attempts.")
        wait_for("the clients' sessions to end", lambda: not conn.execute(_OTHER_SESSIONS).rowcount)
        audit = Audit(conn, ledger.attempts, set_up)
        checks = {
            "Every fault cut work short": missed(strikes, ledger.strikes),
            "Clients shared PgBouncer's server connections": unshared(conn),
            "The tables match the clients' ledger": audit.tables_match_the_ledger(),
            "Every committed change has its history": audit.committed_changes_have_history(),
            "No uncommitted change has any": audit.uncommitted_changes_have_none(),
            "Every task was kept whole, or rolled back": audit.tasks_are_whole(valid_receipts(Path(folder))),
            "Undoing everything gives the starting state": audit.undoing_everything_gives(start),
            "Upkeep caused no error that the control lacks": upkeep.new_errors(control, beside_undodb),
        }
        findings = {name: list(check) for name, check in checks.items()}
        version = str(conn.info.parameter_status("server_version")).split()[0]
        return Trial(version, ledger, audit, findings, control, beside_undodb)


def missed(planned: list[tuple[Fault, Aim]], strikes: list[Strike]) -> Iterator[str]:
    hits = {(strike.fault, strike.aim) for strike in strikes if casualties(strike)}
    return (f"{fault}, {aim}: no work was cut short" for fault, aim in planned if (fault, aim) not in hits)


def unshared(conn: bank.Connection) -> Iterator[str]:
    if not conn.execute(_SHARED_BACKENDS).rowcount:
        yield "no server process made transfers for two clients"
