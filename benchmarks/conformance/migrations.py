"""An application's migration files: what the gate says of each, and whether its undo restores the schema."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
    # A table that is made again is recorded under a new id.
    dump = re.sub(r"(EXECUTE FUNCTION undodb\.\w+\()'[-0-9a-f]{36}'", r"\1", dump)
    paragraphs = (
        sorted(line.rstrip(",") for line in each.split("\n") if line) for each in dump.split("\n\n")
    )
    return frozenset("\n".join(lines) for lines in paragraphs)


def _send(conn: psycopg.Connection[Any], script: str) -> None:
    conn.execute(script.encode())
    conn.execute("RESET ALL")


def _undo(conn: psycopg.Connection[Any], since: object, where: str, found: Findings) -> bool:
    """Whether the file has been taken back, so that it can be sent again."""
    actions = conn.execute(_SINCE, [since]).fetchall()
    if reasons := [reasons for tier, reasons in actions if tier != "reversible"]:
        found.note("irreversible, and so held", where, reasons)
        return False
    try:
        if actions:
            conn.execute(_UNDO, [since])
            found.counts["undos"] += 1
    except psycopg.Error as error:
        found.fault("reversible, but refused at once", where, error.diag.message_primary)
        return False
    return True


def run(lab: Lab, folder: Path, dsn: str, found: Findings) -> None:
    """Send each file from a plain client, undo it, and send it again through the gate, approving any hold.

    The application's first file that fails ends its run.
    """
    requests: list[undodb.Request] = []

    def approve(request: undodb.Request) -> bool:
        requests.append(request)
        return True

    with (
        psycopg.connect(dsn, autocommit=True) as plain,
        undodb.connect(dsn, actor="migration", autocommit=True, on_approval=approve) as gated,
    ):
        for path in files(folder):
            where, script = str(path.relative_to(folder.parent)), path.read_text(encoding="utf-8-sig")
            before, since = _schema(lab, dsn), ask(plain, "SELECT clock_timestamp()")
            try:
                _send(plain, script)
                found.counts["files"] += 1
                if not _undo(plain, since, where, found):
                    continue
                if (undone := _schema(lab, dsn)) != before:
                    if not plain.execute(_SINCE, [since]).fetchall():
                        found.fault("changed with no handle", where, "")
                        continue
                    found.fault("undone, but different", where, differing(before, undone))
                _send(gated, script)
            except undodb.Refused as error:
                found.fault("refused", where, error)
                _send(plain, script)
            except psycopg.Error as error:
                found.fault("failed", where, error)
                return
            if requests:
                found.note("held", where, requests[-1].reasons)
                requests.clear()
