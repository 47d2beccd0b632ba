"""Compares whole databases, as pg_dump prints them."""

import re

from tests.support.clients import dump
from tests.support.sessions import sessions

_ROWS = """
    SELECT format('SELECT textin(record_out(ROW(%s))) FROM ONLY %s ORDER BY 1',
                  string_agg(quote_ident(attname), ',' ORDER BY attname), attrelid::regclass)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind = 'r' AND attnum > 0 AND NOT attisdropped
      AND nspname !~ '^(pg_|undodb$|information_schema$)'
    GROUP BY attrelid
"""


def exact_dump(server, dsn):
    return dump(server, dsn, "--exclude-schema=undodb")


def loose_dump(server, dsn):
    """The same, whatever the order of each table's columns and rows."""

    def sort_columns(table):
        return table[1] + "\n".join(sorted(line.rstrip(",") for line in table[2].splitlines())) + "\n)"

    text = dump(server, dsn, "--exclude-schema=undodb", "--exclude-table-data=*.*")
    text = re.sub(r"(CREATE (?:UNLOGGED )?TABLE [^\n]*\(\n)(.*?)\n\)", sort_columns, text, flags=re.DOTALL)
    text = re.sub(
        r"(CREATE STATISTICS \S+ ON )(.*)( FROM)", lambda m: m[1] + str(sorted(m[2].split(", "))) + m[3], text
    )
    with sessions.borrow(dsn) as conn:
        data = {query: conn.execute(query).fetchall() for (query,) in conn.execute(_ROWS).fetchall()}
        positions = conn.execute("SELECT sequencename, last_value FROM pg_sequences ORDER BY 1").fetchall()
    return "\n".join([text, *map(str, sorted(data.items())), str(positions)])
