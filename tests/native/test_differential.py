"""Both recorders get the same random work, and must keep the same history of it.

UNDODB_TEST_SEEDS=100-200 runs other seeds than the usual few.
"""

import os
import random

import psycopg
import pytest

from tests.support.harness import connect, rows, run, snapshot

FIRST, LAST = map(int, os.environ.get("UNDODB_TEST_SEEDS", "0-1").split("-"))

SCHEMA = """
    CREATE TYPE mood AS ENUM ('calm', 'very "cross"');
    CREATE TYPE pair AS (n int, since timestamptz);
    CREATE DOMAIN code AS varchar(9);
    CREATE TABLE owner (id int PRIMARY KEY, name text, gone int, small int2, big int8,
                        flag bool, tag code, pad char(4));
    ALTER TABLE owner DROP gone;
    CREATE TABLE thing (id int PRIMARY KEY, owner int REFERENCES owner ON DELETE CASCADE ON UPDATE SET NULL,
                        at timestamptz, day date, span interval, ratio float8, bytes bytea, doc jsonb,
                        mood mood, twice int GENERATED ALWAYS AS (id * 2) STORED);
    CREATE TABLE odd (price money, name regclass, pair pair, list text[]);
    CREATE TABLE event (id int, kind int, note text) PARTITION BY LIST (kind);
    CREATE TABLE event_0 PARTITION OF event FOR VALUES IN (0);
    CREATE TABLE event_1 (note text, kind int, id int);
    ALTER TABLE event ATTACH PARTITION event_1 DEFAULT;
    CREATE TABLE base (id int);
    CREATE TABLE derived (more text) INHERITS (base);
    CREATE TABLE audit (id int, op text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
      BEGIN INSERT INTO public.audit VALUES (OLD.id, TG_OP); RETURN NULL; END $$;
    CREATE TRIGGER note AFTER DELETE ON owner FOR EACH ROW EXECUTE FUNCTION note();
    INSERT INTO owner SELECT n, 'owner ' || n FROM generate_series(1, 6) n;
    ALTER TABLE owner ADD added int DEFAULT 7;
    INSERT INTO thing (id, owner) SELECT n, n % 6 + 1 FROM generate_series(1, 12) n;
"""

TEXTS = [
    "NULL",
    "''",
    "' '",
    "'a,b'",
    "'(x)'",
    "'say \"hi\"'",
    r"E'back\\slash\n'",
    "'żółć'",
    "repeat('long ', 500)",
]
TEXTS += ["(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"]
SETTINGS = [
    "TimeZone = 'Asia/Kolkata'",
    "DateStyle = 'German'",
    "IntervalStyle = sql_standard",
    "extra_float_digits = -5",
    "bytea_output = escape",
    "quote_all_identifiers = on",
    "application_name = 'shop'",
    'request.jwt.claims = \'{"sub": "ann"}\'',
]


def statement(rng):
    key, other, text = rng.randint(1, 8), rng.randint(1, 14), rng.choice(TEXTS)
    return rng.choice(
        [
            f"INSERT INTO owner VALUES ({key}, {text}, -32768, {1 - 2**63}, {key > 4}, 'a b', 'x') "
            f"ON CONFLICT (id) DO UPDATE SET name = excluded.name",
            f"UPDATE owner SET name = {text} WHERE id <= {key}",
            f"UPDATE owner SET small = {other} WHERE id = {key}",
            f"UPDATE owner SET id = id + 1 WHERE id = {key}",
            f"DELETE FROM owner WHERE id IN ({key}, {other})",
            f"INSERT INTO thing VALUES ({other}, {key}, '2024-03-04 05:06+02', '2024-03-04', '-1d 2h', "
            f"0.1::float8 + 0.2, 'a\\000b', jsonb_build_object('k', {text}::text), 'very \"cross\"')",
            f"UPDATE thing SET ratio = {key} / 3.0, mood = 'calm' WHERE id >= {other}",
            f"WITH d AS (DELETE FROM thing WHERE id = {other} RETURNING id) INSERT INTO audit TABLE d",
            f"INSERT INTO odd VALUES ({key}, 'owner', ({key}, '2024-03-04 05:06+02'), ARRAY[{text}::text])",
            "DELETE FROM odd",
            f"INSERT INTO event SELECT n, n % 2, {text} FROM generate_series(1, {key}) n",
            f"UPDATE event SET kind = 1 - kind WHERE id = {key}",
            f"DELETE FROM event_1 WHERE id = {key}",
            f"INSERT INTO derived VALUES ({key}, {text})",
            f"DELETE FROM base WHERE id < {key}",
            *[f"INSERT INTO audit VALUES ({key}, {text})"] * 3,
            f"INSERT INTO audit SELECT n FROM generate_series(1, {rng.choice([999, 1000, 1001])}) n",
            f"DELETE FROM audit WHERE id > {key}",
            "TRUNCATE audit",
            f"SET LOCAL {rng.choice(SETTINGS)}",
            "RESET ALL",
            *["SAVEPOINT s", "ROLLBACK TO s", "RELEASE s"] * 2,
            "SELECT sum(rows) FROM undodb.history",
            "SELECT undodb.current_handle() IS NULL",
            f"SELECT undodb.begin_action('bot {key}') IS NULL",
        ]
    )


def attempt(conn, text):
    """Run it so that an error leaves the transaction alive, and return what the client sees."""
    if text.startswith(("INSERT INTO thing", "UPDATE owner SET id")):
        text = f"DO $do$ BEGIN {text}; EXCEPTION WHEN integrity_constraint_violation THEN END $do$"
    cursor = conn.execute(text)
    return cursor.fetchall() if cursor.description else cursor.statusmessage


def work(dsn, seed):
    rng, seen = random.Random(seed), []
    with connect(dsn) as conn:
        for _ in range(25):
            conn.execute("BEGIN")
            depth = 0
            for text in [statement(rng) for _ in range(rng.randint(1, 12))]:
                if depth == 0 and text in ("ROLLBACK TO s", "RELEASE s"):
                    continue
                depth += (text == "SAVEPOINT s") - (text == "RELEASE s")
                seen.append((text, attempt(conn, text)))
            for ending in rng.choice(
                [["COMMIT"]] * 4 + [["ROLLBACK"], ["PREPARE TRANSACTION 'p'", "COMMIT PREPARED 'p'"]]
            ):
                conn.execute(ending)
    return seen


def history(dsn):
    return rows(
        dsn,
        """SELECT actor, db_user, role, end_user, application, tier, statement, rows,
                  date_trunc('minute', undo_until - created_at + '1 s'),
                  ARRAY(SELECT d::text FROM undodb.diff(handle) d ORDER BY 1),
                  ARRAY(SELECT image
                        FROM undodb.actions a, undodb.row_changes c, unnest(c.before || c.after) image
                        WHERE a.handle = h.handle AND c.action = a.id ORDER BY 1)
           FROM undodb.history h ORDER BY created_at""",
    )


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_both_keep_the_same_history(recorded_by, seed):
    native, plain = recorded_by("native", SCHEMA), recorded_by("sql", SCHEMA)
    start = snapshot(native)
    assert work(native, seed) == work(plain, seed)
    kept = history(native)
    assert len(kept) > 5
    assert kept == history(plain)

    for (handle,) in rows(native, "SELECT handle FROM undodb.history"):
        run(native, "SELECT undodb.undo(%s)", [handle])
    assert snapshot(native) == start


PIECES = [
    "1",
    "12.5e3",
    "x1",
    "é1",
    "$1",
    "$x",
    "$",
    "'",
    "''",
    '"',
    "\\",
    "-",
    "/",
    "*",
    " ",
    ".",
    "_",
    "a" * 490,
]


def test_both_take_the_same_literals_out_of_a_statement(recorded_by):
    dsn, rng = recorded_by("native", "CREATE TABLE t (n int)"), random.Random(0)

    def noise():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 5)))

    def term():
        quoted, named = noise().replace("'", "''"), noise().replace('"', '""')
        plain = ["1", "2.5", "4-3", "4 - -3", "4/2", "pi()", "(SELECT 1 AS é1)"]
        odd = [f"length('{quoted}')", f'(SELECT 1 AS "{named}")', f"length($q${noise()} $q$)", "/* 5 */ 6"]
        return rng.choice(plain + odd)

    starts = ["", "", "", "\n  ", "-- note\n", "/* note */ "]
    sent = [
        f"{rng.choice(starts)}INSERT INTO t SELECT {' + '.join(term() for _ in range(rng.randint(1, 4)))}"
        for _ in range(400)
    ]
    with psycopg.connect(dsn, autocommit=True) as conn:
        for text in sent:
            conn.execute(text.encode(), prepare=False)
    expected = rows(dsn, "SELECT undodb._without_literals(text) FROM unnest(%s::text[]) text", [sent])
    assert rows(dsn, "SELECT statement FROM undodb.history ORDER BY created_at") == expected
