"""An application's migration files: what the gate says of each, and whether its undo restores the schema."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

import undodb
from benchmarks.conformance.findings import Findings, differing
from benchmarks.lab import Lab, ask

SETUP = "_setup.sql"
_SINCE = "SELECT tier, reasons FROM undodb.history WHERE created_at >= %s"
_UNDO = "SELECT undodb.undo_since(session_user::text, %s)"


def files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*.sql") if path.name not in (SETUP, "down.sql"))


@contextmanager
def copy_of(lab: Lab, dsn: str) -> Iterator[str]:
    template = sql.Identifier(str(conninfo_to_dict(dsn)["dbname"]))
    with psycopg.connect(lab.server.dsn(), autocommit=True) as conn:
        conn.execute(sql.SQL("CREATE DATABASE copy TEMPLATE {}").format(template))
        try:
            yield lab.server.dsn("copy")
        finally:
            conn.execute("DROP DATABASE copy WITH (FORCE)")


def _schema(lab: Lab, dsn: str) -> frozenset[str]:
    """The paragraphs of pg_dump -s, with each one's lines sorted, since a restored column comes last."""
    command = [str(lab.server.binaries / "pg_dump"), "--schema-only", "--exclude-schema=undodb", dsn]
    dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    dump = re.sub(r"^(\\(un)?restrict|--).*\n", "", dump, flags=re.MULTILINE)
    paragraphs = (
        sorted(line.rstrip(",") for line in each.split("\n") if line) for each in dump.split("\n\n")
    )
    return frozenset("\n".join(lines) for lines in paragraphs)


def _ask_the_gate(lab: Lab, dsn: str, script: str, where: str, found: Findings) -> None:
    """Run it through the wrapper on a copy, since a script may commit."""
    with copy_of(lab, dsn) as copy, undodb.connect(copy, actor="migration", autocommit=True) as conn:
        try:
            conn.execute(script.encode())
        except undodb.ApprovalRequired as error:
            found.note("held", where, error)
        except undodb.Refused as error:
            found.fault("refused", where, error)
        except psycopg.Error as error:
            found.note("failed through the gate", where, error)


def _try_undo(lab: Lab, dsn: str, since: object, before: frozenset[str], where: str, found: Findings) -> None:
    with copy_of(lab, dsn) as copy, psycopg.connect(copy, autocommit=True) as conn:
        actions = conn.execute(_SINCE, [since]).fetchall()
        if not actions:
            found.fault("changed with no handle", where, "")
            return
        if reasons := [reasons for tier, reasons in actions if tier != "reversible"]:
            found.note("irreversible", where, reasons)
            return
        found.counts["undos"] += 1
        try:
            conn.execute(_UNDO, [since])
        except psycopg.Error as error:
            found.fault("reversible, but refused at once", where, error.diag.message_primary)
            return
        if (after := _schema(lab, copy)) != before:
            found.fault("undone, but different", where, differing(before, after))


def run(lab: Lab, folder: Path, dsn: str, found: Findings) -> None:
    """Apply each file from a plain client. The application's first one that fails ends its run."""
    before = _schema(lab, dsn)
    for path in files(folder):
        where, script = str(path.relative_to(folder.parent)), path.read_text(encoding="utf-8-sig")
        _ask_the_gate(lab, dsn, script, where, found)
        with psycopg.connect(dsn, autocommit=True) as conn:
            since = ask(conn, "SELECT clock_timestamp()")
            try:
                conn.execute(script.encode())
            except psycopg.Error as error:
                found.note("failed from a plain client", where, error)
                return
        found.counts["files"] += 1
        after = _schema(lab, dsn)
        if after != before:
            _try_undo(lab, dsn, since, before, where, found)
        before = after
