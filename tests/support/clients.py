"""Postgres's own client programs, and what the tests of installs compare."""

import subprocess

from tests.support.harness import rows

_CATALOG = """
    SELECT pg_get_functiondef(oid),
           ARRAY(SELECT unnest(coalesce(proacl, acldefault('f', proowner)))::text ORDER BY 1)
    FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace OR proname = 'undo'
    UNION ALL
    SELECT concat_ws(' ', relname, relkind, pg_get_viewdef(oid), pg_get_indexdef(oid), ARRAY(
             SELECT (attname, format_type(atttypid, atttypmod), attnotnull) FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum)),
           ARRAY(SELECT unnest(coalesce(
             relacl, acldefault(CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner)
           ))::text ORDER BY 1)
    FROM pg_class c WHERE relnamespace = 'undodb'::regnamespace
    UNION ALL
    SELECT regexp_replace(pg_get_triggerdef(oid), '[0-9a-f-]{36}', 'id'), ARRAY[tgenabled::text]
    FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL
    SELECT concat_ws(' ', evtname, evtevent, evtfoid::regproc, evtenabled), evttags FROM pg_event_trigger
"""


def client(server, program, *arguments, stdin=None):
    """Run one of the server's client programs, and return what it printed. Any error fails the test."""
    done = subprocess.run(
        [server.binaries / program, *arguments], input=stdin, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert "ERROR" not in done.stderr, done.stderr
    return done.stdout


def psql(server, dsn, script, *options):
    return client(server, "psql", "--no-psqlrc", "--quiet", *options, dsn, stdin=script)


def dump(server, dsn, *options):
    """A plain dump, without the lines that hold a random key."""
    lines = client(server, "pg_dump", *options, dsn).splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("\\restrict", "\\unrestrict")))


def catalog(dsn):
    """Every object that an install makes, with its privileges."""
    return sorted(rows(dsn, _CATALOG))
