"""A row has one image, whatever the writer's settings and however large the row or the statement."""

import psycopg
import pytest

from tests.support.harness import act, connect, rows, run, snapshot, undo, value

# A type, a value, and the settings that change how the value prints.
SENSITIVE = [
    ("date", "2024-02-03", ["DateStyle = 'SQL, DMY'", "DateStyle = German"]),
    ("timestamp", "2024-02-03 04:05:06.7", ["DateStyle = Postgres"]),
    ("timestamptz", "2024-02-03 04:05:06+00", ["DateStyle = SQL", "TimeZone = 'Asia/Kathmandu'"]),
    ("tstzmultirange", "{[2024-02-03 00:00+00,)}", ["TimeZone = 'Asia/Kathmandu'"]),
    ("daterange", "[2024-02-03,)", ["DateStyle = German"]),
    ("interval", "-1 day +02:00", ["IntervalStyle = sql_standard", "IntervalStyle = iso_8601"]),
    ("float4", "1.2345678", ["extra_float_digits = 0"]),
    ("float8", "0.30000000000000004", ["extra_float_digits = -15"]),
    ("point", "(0.30000000000000004,1)", ["extra_float_digits = 0"]),
    ("line", "{0.30000000000000004,1,1}", ["extra_float_digits = 0"]),
    ("circle", "<(0.30000000000000004,1),1>", ["extra_float_digits = 0"]),
    *(
        (shape, "((0.30000000000000004,1),(2,2))", ["extra_float_digits = 0"])
        for shape in ("lseg", "box", "path", "polygon")
    ),
    ("bytea", r"\x00ff", ["bytea_output = escape"]),
    ("regclass", "public.anchor", ["search_path = public", "quote_all_identifiers = on"]),
]
ORDERED = {"date", "timestamp", "timestamptz", "interval", "float8", "bytea"}
PLAIN = "SET TimeZone = UTC; SET lc_monetary = 'C'; SET search_path = pg_catalog"


def nestings(name, base, literal):
    """Yield a column type and a value for the type itself and for each thing that can hold it."""
    inner = f"'{literal}'::{base}"
    yield base, inner
    yield f"{base}[]", f"ARRAY[{inner}]"
    yield f"{name}_domain[]", f"ARRAY[{inner}::{name}_domain]"
    yield f"{name}_composite", f"ROW({inner})::{name}_composite"
    if base in ORDERED:
        yield f"{name}_range", f"{name}_range({inner}, NULL)"


def images(conn, table):
    query = "SELECT DISTINCT unnest(c.before || c.after) FROM undodb.changes c JOIN undodb.layouts l"
    return conn.execute(f"{query} ON l.id = c.layout WHERE l.table_name = %s", [f"public.{table}"]).fetchall()


def check_one_image(dsn, name, base, literal, settings):
    """Each type gets a table of its own, since any other column could have the settings pinned for it."""
    with connect(dsn) as plain, connect(dsn) as odd:
        plain.execute(f"CREATE DOMAIN {name}_domain AS {base}; CREATE TYPE {name}_composite AS (v {base})")
        if base in ORDERED:
            plain.execute(f"CREATE TYPE {name}_range AS RANGE (subtype = {base})")
        tables = {f"{name}_{n}": nested for n, nested in enumerate(nestings(name, base, literal))}
        for table, (column_type, content) in tables.items():
            plain.execute(f"CREATE TABLE {table} (v {column_type}); INSERT INTO {table} VALUES ({content})")
        plain.execute(PLAIN)
        for table in tables:
            read = f"SELECT t::text FROM public.{table} t LIMIT 1"
            expected = plain.execute(read).fetchall()
            for setting in settings:
                odd.execute(f"{PLAIN}; SET {setting}")
                assert odd.execute(read).fetchall() != expected, f"{setting} does not affect {table}"
                odd.execute(
                    f"""UPDATE public.{table} SET v = v; INSERT INTO public.{table} TABLE public.{table};
                        UPDATE public.{table} SET v = v;
                        DELETE FROM public.{table} WHERE ctid = (SELECT min(ctid) FROM public.{table})"""
                )
            odd.execute(f"TRUNCATE public.{table}")
            assert images(plain, table) == expected, tables[table]


def test_the_writers_settings_do_not_change_an_image(installed_in_place):
    dsn = installed_in_place("CREATE TABLE anchor ()")
    for number, sensitive in enumerate(SENSITIVE):
        check_one_image(dsn, f"t{number}", *sensitive)


def test_the_writers_currency_does_not_change_an_image(installed_in_place):
    dsn = installed_in_place("")
    for locale in ("de_DE.UTF-8", "en_GB.UTF-8", "ja_JP.UTF-8", "C.UTF-8"):
        try:
            shown = value(dsn, f"SELECT 1234::money::text FROM set_config('lc_monetary', '{locale}', false)")
        except psycopg.errors.InvalidParameterValue:
            continue
        if shown != "$1,234.00":
            check_one_image(dsn, "t", "money", "1234", [f"lc_monetary = '{locale}'"])
            return
    pytest.skip("the machine has no locale with another currency")


def test_the_writer_keeps_its_settings(installed_in_place):
    dsn = installed_in_place("CREATE TABLE t (v timestamptz)")
    with psycopg.connect(dsn) as conn:
        conn.execute("SET TimeZone = 'Asia/Tokyo'; SET DateStyle = German; SET quote_all_identifiers = on")
        before = conn.execute("SHOW ALL").fetchall()
        conn.execute("INSERT INTO t VALUES (now()); INSERT INTO t TABLE t; UPDATE t SET v = v; TRUNCATE t")
        assert set(before) <= set(conn.execute("SHOW ALL"))


@pytest.mark.parametrize(
    ("count", "first_long"), [(2, 1), (2000, 9999), (4001, 9999), (4500, 2001), (4500, 2500)]
)
def test_large_statements_are_stored_in_pairs_and_in_chunks(installed_in_place, count, first_long):
    dsn = installed_in_place(
        f"""CREATE TABLE t (id int PRIMARY KEY, v text);
            INSERT INTO t
            SELECT n, repeat('x', CASE WHEN n >= {first_long} AND (n - {first_long}) % 50 = 0
                                       THEN 90000 ELSE 1500 END)
            FROM generate_series(1, {count}) n""",
    )
    before = snapshot(dsn)
    handle = act(dsn, "UPDATE t SET v = id")
    pairs = """SELECT count(*), count(DISTINCT a), bool_and(split_part(b, ',', 1) = split_part(a, ',', 1))
               FROM undodb.changes, unnest(before, after) pair (b, a)"""
    assert rows(dsn, pairs) == [(count, count, True)]
    assert value(dsn, "SELECT max(octet_length(before::text)) FROM undodb.changes") < 4_200_000
    assert undo(dsn, handle)["rows"] == count
    assert snapshot(dsn) == before


def test_a_session_that_has_written_many_rows_follows_the_table_s_columns(installed_in_place):
    dsn = installed_in_place(
        "CREATE TABLE t (o int, gone text, n text); INSERT INTO t VALUES (1, 'a', 'b'), (2, 'c', NULL)",
    )
    with psycopg.connect(dsn, autocommit=True) as conn:
        for change in (
            "DROP gone",
            "ADD fresh text DEFAULT 'x y'",
            "ALTER o TYPE numeric(4, 1)",
            "RENAME n TO m",
        ):
            conn.execute(f"ALTER TABLE t {change}")
            for write in ("INSERT INTO t TABLE t", "UPDATE t SET o = o + 1", "DELETE FROM t"):
                before = snapshot(dsn)
                with conn.transaction():
                    conn.execute(write)
                    [(handle,)] = conn.execute("SELECT undodb.current_handle()")
                undo(dsn, handle)
                assert snapshot(dsn) == before


@pytest.mark.parametrize("length", [100_000, 1_500_000])
def test_a_toasted_row_is_kept_whole(installed_in_place, length):
    dsn = installed_in_place(
        f"""CREATE TABLE t (id int, v text);
            INSERT INTO t SELECT 1, string_agg(md5(n::text), ' ')
            FROM generate_series(1, {length // 33}) n""",
    )
    before = snapshot(dsn)
    handle = act(dsn, "UPDATE t SET id = 2; UPDATE t SET v = ''; DELETE FROM t")
    run(dsn, "VACUUM t")
    undo(dsn, handle)
    assert snapshot(dsn) == before


def test_the_widest_and_the_narrowest_tables(installed_in_place):
    columns = ", ".join(f"c{n} bool DEFAULT true" for n in range(1600))
    dsn = installed_in_place(f"CREATE TABLE wide ({columns}); CREATE TABLE narrow ()")
    act(dsn, "INSERT INTO wide DEFAULT VALUES; INSERT INTO narrow DEFAULT VALUES")
    stored = rows(dsn, "SELECT after FROM undodb.changes ORDER BY id")
    assert stored == [([f"({','.join('t' * 1600)})"],), (["()"],)]
