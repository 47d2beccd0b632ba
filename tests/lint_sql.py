"""plpgsql_check on every function. `./dev lint` runs this file, as few servers have that extension."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pglast.parser
import psycopg
import pytest

from tests.support.harness import connect, lacks, prepare, rows
from undodb.admin.binaries import VERSIONS, ServerError, find_binaries
from undodb.admin.server import Server

# A trigger function is checked against tables that use it, so there is one for each way of recording.
TABLES = """
    CREATE EXTENSION plpgsql_check;
    CREATE TABLE plain (id int PRIMARY KEY);
    CREATE TABLE parent (id int); CREATE TABLE heir () INHERITS (parent);
    CREATE TABLE parted (id int) PARTITION BY LIST (id);
"""
FUNCTIONS = """
    SELECT p.oid, proname, lanname, prosrc, prorettype = 'trigger'::regtype
    FROM pg_proc p JOIN pg_language l ON l.oid = prolang
    WHERE pronamespace = 'undodb'::regnamespace ORDER BY proname
"""
CHECK = """
    SELECT lineno, concat_ws(': ', message, detail)
    FROM public.plpgsql_check_function_tb(%s::oid::regprocedure, %s::oid::regclass, fatal_errors => false,
                                          oldtable => %s, newtable => %s)
"""
ACCEPTED = re.compile(
    "|".join(
        [
            # It takes a quoted constant, such as '{}', for a text.
            r'target type is different type than source type: cast "text" value to',
            # Assigning a result that nobody needs is faster than PERFORM.
            r'never read variable "(setting|pointer)"',
            r"cannot to determine result of dynamic SQL",
            # These end in undodb._fail, which raises, or in an endless loop.
            r"^_reverse_(net_effect|patiently),.* without RETURN",
        ]
    )
)


def binaries_with_the_checker():
    for version in VERSIONS:
        with suppress(ServerError, OSError):
            folder = find_binaries(version)
            shared = subprocess.check_output([folder / "pg_config", "--sharedir"], text=True).strip()
            if Path(shared, "extension/plpgsql_check.control").exists():
                return folder
    return lacks("No Postgres here has plpgsql_check. On Debian, install postgresql-VERSION-plpgsql-check.")


@pytest.fixture(scope="module")
def dsn():
    with Server(binaries_with_the_checker(), {"fsync": "off"}) as server:
        yield prepare(server.dsn(), TABLES)


def findings(dsn, extra="SELECT"):
    with connect(dsn) as conn, conn.transaction(force_rollback=True):
        conn.execute("SET search_path = pg_catalog, pg_temp; SET check_function_bodies = off")
        conn.execute(extra)
        functions = conn.execute(FUNCTIONS).fetchall()
        for _, _, _, source, _ in functions:
            for work_table in re.findall(r"CREATE TEMPORARY TABLE \w+ \(.*?\);", source, re.DOTALL):
                conn.execute(work_table)
        conn.execute("SET check_function_bodies = on")
        found = [
            f"{name}, line {line or 1}: {problem}"
            for oid, name, language, _, is_trigger in functions
            for line, problem in (check_sql(conn, oid) if language == "sql" else check(conn, oid, is_trigger))
        ]
    return [each for each in found if not ACCEPTED.search(each)]


def check(conn, oid, is_trigger):
    if not is_trigger:
        return conn.execute(CHECK, [oid, 0, None, None]).fetchall()
    tables = conn.execute("SELECT DISTINCT tgrelid FROM pg_trigger WHERE tgfoid = %s", [oid]).fetchall()
    found = {row for (table,) in tables for row in conn.execute(CHECK, [oid, table, "old_rows", "new_rows"])}
    return found if tables else [(1, "no table has this trigger, so it cannot be checked")]


def check_sql(conn, oid):
    """The install leaves these bodies unchecked, so that their order does not matter."""
    try:
        with conn.transaction():
            conn.execute("SELECT fmgr_sql_validator(%s)", [oid])
    except psycopg.Error as error:
        return [(1, error.diag.message_primary)]
    return []


def test_the_sql_has_no_findings(dsn):
    found = findings(dsn)
    assert not found, "\n".join(found)


def test_no_plain_string_has_a_backslash(dsn):
    """A function's body is read under the caller's standard_conforming_strings."""
    bodies = {name: source for _, name, _, source, _ in rows(dsn, FUNCTIONS)}
    bodies["sample"] = r"SELECT '\d', E'\n', $re$\d$re$"
    strings = [
        (name, source[token.start : token.end + 1])
        for name, source in bodies.items()
        for token in pglast.parser.scan(source)
        if token.name == "SCONST"
    ]
    assert [(name, text) for name, text in strings if text[0] == "'" and "\\" in text] == [
        ("sample", r"'\d'")
    ]


def test_each_kind_of_function_is_really_checked(dsn):
    found = findings(
        dsn,
        """CREATE FUNCTION undodb.bad_sql() RETURNS int LANGUAGE sql AS 'SELECT no_column FROM pg_class';
           CREATE FUNCTION undodb.bad_variable() RETURNS void LANGUAGE plpgsql AS 'DECLARE n int; BEGIN END';
           CREATE FUNCTION undodb.bad_work() RETURNS void LANGUAGE plpgsql
             AS 'BEGIN PERFORM no_column FROM pg_temp.undodb_rows; END';
           CREATE FUNCTION undodb.bad_trigger() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN PERFORM no_column FROM new_rows; RETURN NULL; END';
           CREATE TRIGGER bad AFTER INSERT ON public.plain EXECUTE FUNCTION undodb.bad_trigger();
           CREATE FUNCTION undodb.bad_unused() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN RETURN NULL; END'""",
    )
    assert [each for each in found if each.startswith("bad_")] == [
        'bad_sql, line 1: column "no_column" does not exist',
        'bad_trigger, line 1: column "no_column" does not exist',
        "bad_unused, line 1: no table has this trigger, so it cannot be checked",
        'bad_variable, line 1: unused variable "n"',
        'bad_work, line 1: column "no_column" does not exist',
    ]
