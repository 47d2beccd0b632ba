"""python -m benchmarks.conformance FOLDER"""

import argparse
import os
import sys
from pathlib import Path

import psycopg

from benchmarks.conformance import migrations, regression
from benchmarks.conformance.findings import Findings
from benchmarks.lab import Lab
from undodb.admin.binaries import ServerError, find_binaries
from undodb.admin.install import install
from undodb.admin.server import Server

_SETTINGS = {"fsync": "off", "autovacuum": "off", "jit": "off", "statement_timeout": "2min"}


def _installed(lab: Lab, setup: str = "") -> str:
    dsn = lab.database()
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(setup.encode())
    with psycopg.connect(dsn, autocommit=True) as conn:
        install(conn)
    return dsn


def _regression(lab: Lab, control: Lab, paths: list[Path], found: Findings) -> None:
    template = _installed(lab)
    for path in paths:
        with (
            migrations.copy_of(lab, template) as dsn,
            psycopg.connect(dsn, autocommit=True, prepare_threshold=None) as tracked,
            psycopg.connect(dsn, autocommit=True, options="-c search_path=pg_catalog") as observer,
        ):
            regression.run(path, control.connect(control.database()), tracked, observer, found)
        control.clear()
        found.finish(path.name)


def _applications(lab: Lab, folders: list[Path], found: Findings) -> None:
    for folder in folders:
        setup = folder / migrations.SETUP
        dsn = _installed(lab, setup.read_text(encoding="utf-8-sig") if setup.exists() else "")
        migrations.run(lab, folder, dsn, found)
        lab.clear()
        found.finish(folder.name)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev conformance", description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="Postgres's src/test/regress/sql, or one with a folder for each application"
    )
    parser.add_argument("names", nargs="*", help="only these files, without .sql, or these applications")
    parser.add_argument("--postgres", type=int, default=os.environ.get("UNDODB_TEST_POSTGRES"))
    arguments = parser.parse_args()
    folder, names = arguments.folder, arguments.names
    is_regression = any(folder.glob("*.sql"))
    if is_regression:
        paths = [folder / f"{name}.sql" for name in names or regression.FILES]
    else:
        paths = [folder / name for name in names] or sorted(folder.glob("*/"))
    paths = [path for path in paths if names or path.exists()]
    if not paths or not all(path.exists() for path in paths):
        parser.error(
            f"{folder} lacks {', '.join(names) or 'SQL to run'}. See --help for what it should hold."
        )

    found = Findings()
    try:
        binaries = find_binaries(arguments.postgres)
    except ServerError as error:
        parser.error(str(error))
    with Server(binaries, _SETTINGS) as server:
        if is_regression:
            # Roles belong to a whole server, so the run without undodb has its own.
            with Server(binaries, _SETTINGS) as control:
                _regression(Lab(server), Lab(control), paths, found)
        else:
            _applications(Lab(server), paths, found)
    print(found.table())
    return 1 if found.faults else 0


if __name__ == "__main__":
    sys.exit(main())
