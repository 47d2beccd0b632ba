"""install, uninstall, status and extension."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from undodb._shared import times
from undodb._shared.database import Row, connect, value
from undodb._shared.text import counted, visible
from undodb.admin import install as installer
from undodb.admin.native import BuildError, install_module
from undodb.admin.scripts import VERSION, extension_files, install_script
from undodb.cli.confirming import Yes, confirm
from undodb.cli.failures import Failure
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import progress, say, table
from undodb.cli.warnings import collect_warnings, warn

_LISTS = ("operators", "agents", "exempt", "paused", "masked")
_MANY_TABLES = 100
_SECONDS_BETWEEN_LINES = 2


def install(
    schema: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Track this schema. Default: every user schema.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="TABLE", help="Do not track this table.")
    ] = None,
    print_only: Annotated[
        bool, typer.Option("--print", help="Print the SQL, and connect to nothing.")
    ] = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Install or upgrade undodb in a database. Safe to repeat."""
    if print_only:
        script = f"-- Installs or upgrades undodb {VERSION}. One statement, safe to repeat.\n\n"
        script += install_script(schema or (), exclude or ())
        if as_json:
            emit({"sql": script})
        else:
            sys.stdout.flush()
            sys.stdout.buffer.write(script.encode())
        return
    with connect(dsn, installed=False) as conn:
        warnings = collect_warnings(conn)
        with table_progress("Installing") as count:
            is_upgrade = installer.install(conn, schema or (), exclude or (), progress=count)
        warn(warnings)
        found = value(conn, "SELECT undodb.status()")
        database = conn.info.dbname
    if as_json:
        emit(found)
        return
    say(("Upgraded to" if is_upgrade else "Installed", "green"), f" undodb {found['version']} in {database}.")
    _coverage(found)


@contextmanager
def table_progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Count the tables in a spinner, or where stderr is a log, in a line every few seconds."""
    last_line: float | None = None

    def count(done: int, total: int) -> None:
        nonlocal last_line
        text = f"{doing}: {done:,} of {total:,} tables"
        show(text)
        is_due = last_line is None or done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES
        if is_due and total >= _MANY_TABLES and not sys.stderr.isatty():
            say(text, err=True)
            last_line = time.monotonic()

    with progress(doing) as show:
        yield count


def status(
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if anything needs a person.")] = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Show the version, what is not protected and why, the history's size, the workers and what waits."""
    with connect(dsn) as conn:
        found = value(conn, "SELECT undodb.status()")
        database = conn.info.dbname
    if as_json:
        emit(found)
    else:
        _report(found, database)
    if check and "needs_person" not in found:
        raise Failure("Only an operator sees what needs a person. Connect as one.")
    if check and found["needs_person"]:
        raise Failure("; ".join(found["needs_person"]))


def _report(found: Row, database: str) -> None:
    say((f"undodb {found['version']}", "bold"), f" in {database}, installed by {found['installer']}.")
    say(f"Recorder: {found['recorder']}.")
    if history := found.get("history"):
        oldest = history["oldest"] and f", since {times.shown(datetime.fromisoformat(history['oldest']))}"
        title = "History on the coordinator" if found.get("nodes") else "History"
        say(f"{title}: {counted(history['actions'], 'action')} in {decimal(history['bytes'])}{oldest or ''}.")
    lists = {name: found.get(name) for name in _LISTS}
    lists["allowed"] = [f"{allowed['kind']} {allowed['name']}" for allowed in found.get("allowed", [])]
    for name, members in lists.items():
        if members:
            say(f"{name.capitalize()}: {', '.join(members)}")
    if (requests := found.get("requests")) and requests["waiting"]:
        waiting, age = counted(requests["waiting"], "request"), times.span(requests["oldest_seconds"])
        say(("Waiting", "bold yellow"), f": {waiting}, the oldest for {age}. See: undodb pending")
    if "workers" in found:
        _work(found["workers"], found["work"])
    for node in found.get("nodes") or []:
        size = f", with {decimal(node['history_bytes'])} of history" if node["history_bytes"] else ""
        say(f"Node: {node['node']}{size}.", *([(f" {node['problem']}", "yellow")] if node["problem"] else []))
    _coverage(found)


def _work(workers: list[Row], work: Row) -> None:
    for worker in workers:
        state = "is running" if worker["is_alive"] else "has stopped"
        seen = times.shown(datetime.fromisoformat(worker["seen_at"]))
        say(f"Worker: {worker['name']} {state}, last heartbeat {seen}.")
    if not workers:
        say("Worker: no heartbeat in the last day.")
    if work["held"]:
        say(f"Held: {counted(work['held'], 'effect')}.")
    if work["in_review"]:
        waiting = counted(work["in_review"], "task")
        say(("In review", "bold yellow"), f": {waiting}. See: undodb task list --state in_review")
    if work["overdue"]:
        say(("Overdue", "bold yellow"), f": {counted(work['overdue'], 'effect')}. Run: undodb worker MODULE")
    if work["needs_attention"]:
        say(
            ("Needs attention", "bold red"),
            f": {work['needs_attention']:,}. See: undodb task list, and undodb effect list",
        )


def _coverage(found: Row) -> None:
    say(f"Protected: {counted(len(found['tracked']), 'table')}.")
    if found["agents_only"]:
        say(f"Only agents' writes are recorded in: {', '.join(found['agents_only'])}")
    if schemas := Counter(name.partition(".")[0] for name in found["provider_tables"]):
        places = ", ".join(f"{schema} ({count:,})" for schema, count in schemas.items())
        say(f"The provider's tables, which undodb may not track: {places}.")
    if unprotected := found["unprotected"]:
        say(("NOT protected", "bold yellow"), f": {counted(len(unprotected), 'table')}.")
        table([], [[entry["table"], entry["reason"]] for entry in unprotected], indent="  ")
    for warning in found["warnings"]:
        say(("Warning: ", "yellow"), warning)


def uninstall(
    yes: Yes = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Remove undodb and all its history. The application's data stays."""
    with connect(dsn, installed=False) as conn:
        installer.check_format(installer.installed_format(conn), allow_older=True)
        database = conn.info.dbname
        if not yes:
            warning = f"This erases all history in {visible(database)}, and no handle will work again."
            confirm(warning, "Uninstall?", "nothing was removed")
        with table_progress("Uninstalling") as count:
            installer.uninstall(conn, progress=count)
    answer(as_json, {"uninstalled": database}, f"Removed undodb and its history from {database}.")


def extension(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="DIRECTORY", help="Default: extension, under pg_config --sharedir."),
    ] = None,
    dsn: Annotated[str | None, typer.Option(hidden=True)] = None,
    as_json: Json = False,
    native: Annotated[
        bool,
        typer.Option("--native", help="Build and install the C recorder instead."),
    ] = False,
) -> None:
    """Write the files that CREATE EXTENSION undodb needs."""
    if native:
        _install_native(directory, as_json)
        return
    directory = directory or _extension_directory()
    files = {directory / name: text for name, text in extension_files().items()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
            path.chmod(0o644)  # The server reads them as another user, whatever this one's umask.
    except OSError as error:
        raise Failure(
            f"Cannot write to {directory}: {error.strerror}. Use sudo, or name another directory."
        ) from None
    if as_json:
        emit({"files": [str(path) for path in files]})
        return
    for path in files:
        say(f"Wrote {path}")
    say("With these in the server's extension directory, run: CREATE EXTENSION undodb;")
    say("To upgrade an earlier version, run: ALTER EXTENSION undodb UPDATE;")


def _pg_config() -> str:
    return os.environ.get("PG_CONFIG") or "pg_config"


def _install_native(directory: Path | None, as_json: bool) -> None:
    if directory:
        raise Failure("--native installs where pg_config says. Leave out the directory, or set PG_CONFIG.")
    try:
        with progress("Building the C recorder"):
            files = install_module(_pg_config())
    except BuildError as error:
        raise Failure(str(error)) from None
    if as_json:
        emit({"files": [str(path) for path in files]})
        return
    for path in files:
        say(f"Wrote {path}")
    say("Do the same on each standby. Then, to switch a database over, run: undodb policy recorder native")


def _extension_directory() -> Path:
    try:
        shared = subprocess.check_output([_pg_config(), "--sharedir"], text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise Failure("pg_config could not be run. Name the server's extension directory.") from None
    return Path(shared.strip()) / "extension"
