"""What the history shows, to whom, and how it forgets."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.clients import dump
from tests.support.harness import act, as_role, prepare, rows, run, snapshot, undo, value
from undodb import errors

PEOPLE = """
    CREATE TABLE people (id int PRIMARY KEY, name text, secret text UNIQUE);
    INSERT INTO people VALUES (1, 'Ann', 'hush1'), (2, 'Bo', 'hush2');
"""


@pytest.fixture
def people(installed):
    return installed(PEOPLE)


def shown(dsn, handle):
    """All that a role can read about an action, the error from trying to undo it included."""
    queries = ["undodb.diff(%(h)s)", "undodb.inverse(%(h)s)", "undodb.conflicts(%(h)s)", "undodb.history"]
    seen = [rows(dsn, f"SELECT * FROM {query}", {"h": handle}) for query in queries]
    try:
        seen.append(value(dsn, "SELECT undodb.undo(%s, dry_run => true)", [handle]))
    except psycopg.Error as error:
        seen += [error.diag.message_primary, error.diag.message_detail, error.diag.context]
    return str(seen)


def diffs(dsn, handles):
    return str(rows(dsn, "SELECT undodb.diff(h) FROM unnest(%s::text[]) h", [handles]))


def forget(dsn, table, **key):
    return value(dsn, "SELECT undodb.forget(%s, %s)", [table, json.dumps(key)])


def test_a_column_that_a_role_cannot_select_is_left_out(people, new_role):
    role = new_role()
    run(people, f"GRANT SELECT (id, name), DELETE ON people TO {role}")
    user = as_role(people, role)
    handle = act(user, "DELETE FROM people WHERE id = 1")
    run(people, "INSERT INTO people VALUES (3, 'Cy', 'hush1')")
    assert value(user, "SELECT before FROM undodb.diff(%s)", [handle]) == {"id": 1, "name": "Ann"}
    assert "hush" not in shown(user, handle)
    with pytest.raises(errors.Refused):
        run(user, """SELECT undodb.row_versions('people', '{"secret": "hush1"}')""")

    run(people, "ALTER TABLE people DROP name; ALTER TABLE people RENAME secret TO name")
    assert "hush" not in shown(user, handle)
    run(people, "DROP TABLE people")
    assert "hush" not in shown(user, handle)
    assert "hush" in shown(people, handle)


def test_row_security_hides_values_even_from_an_operator(people, new_role):
    role = new_role()
    run(people, f"GRANT ALL ON people TO {role}; SELECT undodb.add_operator('{role}')")
    handle = act(people, "UPDATE people SET name = 'Cy'")
    run(people, "UPDATE people SET name = 'Di'")
    assert "hush" in shown(as_role(people, role), handle)
    run(people, "ALTER TABLE people ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON people USING (id = 1)")
    seen = shown(as_role(people, role), handle)
    assert "hush" not in seen
    assert "'id'" not in seen


def test_a_cascade_shows_nothing_of_a_table_that_the_role_cannot_read(people, new_role):
    role = new_role()
    run(people, "CREATE TABLE notes (note text PRIMARY KEY, person int REFERENCES people ON DELETE CASCADE)")
    run(people, f"INSERT INTO notes VALUES ('private', 1); GRANT ALL ON people TO {role}")
    handle = act(as_role(people, role), "DELETE FROM people WHERE id = 1")
    run(people, "INSERT INTO notes VALUES ('private', 2)")
    assert "private" in shown(people, handle)
    assert "private" not in shown(as_role(people, role), handle)


def test_a_masked_column_is_hidden_and_still_restored(people):
    before = snapshot(people)
    handle = act(people, "UPDATE people SET secret = 'hush3' WHERE id = 1; DELETE FROM people WHERE id = 2")
    run(people, "SELECT undodb.mask('people', 'secret')")
    assert value(people, "SELECT after FROM undodb.diff(%s, 1)", [handle])["secret"] == "***"
    assert "hush" not in shown(people, handle)
    assert "hush" not in str(rows(people, """SELECT undodb.row_versions('people', '{"id": 1}')"""))
    undo(people, handle)
    assert snapshot(people) == before
    run(people, "SELECT undodb.unmask('people', 'secret')")
    assert "hush" in shown(people, handle)


@pytest.mark.parametrize(
    "obstacle",
    [
        "INSERT INTO people VALUES (3, 'Cy', 'hush1')",
        "ALTER TABLE people DROP CONSTRAINT people_pkey, ADD PRIMARY KEY (secret), ADD UNIQUE (name);"
        "INSERT INTO people VALUES (3, 'Ann', 'hush3')",
        "ALTER TABLE people ADD CHECK (id > 1)",
        "ALTER TABLE people ADD CHECK (CASE WHEN id = 1 THEN secret::int > 0 END)",
        *(
            "CREATE FUNCTION picky(text) RETURNS boolean LANGUAGE plpgsql"
            f" AS $$ BEGIN RAISE 'bad %', $1 USING ERRCODE = '{code}'; END $$;"
            "ALTER TABLE people ADD CHECK (picky(secret)) NOT VALID"
            for code in ("P0001", "ZZ001", "23514")
        ),
    ],
    ids=["unique", "masked key", "check", "cast", "raise", "own code", "borrowed code"],
)
def test_no_conflict_gives_a_masked_value_away(people, obstacle):
    run(people, "SELECT undodb.mask('people', 'secret')")
    handle = act(people, "DELETE FROM people WHERE id = 1")
    run(people, obstacle)
    seen = shown(people, handle)
    assert "Conflict" in seen
    assert "hush" not in seen


@pytest.mark.parametrize("installer", ["superuser", "owner"])
def test_a_mask_holds_through_migrations(new_database, new_role, installer):
    owner = new_role() if installer == "owner" else "postgres"
    dsn = prepare(as_role(new_database(owner), owner), PEOPLE)
    handles = [act(dsn, "UPDATE people SET id = id + 2")]
    run(dsn, "ALTER TABLE people RENAME secret TO whisper; SELECT undodb.mask('people', 'whisper')")
    for migration in ("RENAME whisper TO murmur", "ADD whisper int", "RENAME TO folk", "DROP murmur"):
        table = value(dsn, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        handles.append(act(dsn, f"UPDATE {table} SET id = id + 2"))
        run(dsn, f"ALTER TABLE {table} {migration}")
        assert "hush" not in diffs(dsn, handles)
    run(dsn, "DROP TABLE folk")
    assert "hush" not in diffs(dsn, handles)


def test_a_mask_covers_a_partition_that_comes_and_goes(people):
    run(
        people,
        "CREATE TABLE tree (secret text) PARTITION BY LIST (secret); SELECT undodb.mask('tree', 'secret')",
    )
    run(people, "CREATE TABLE leaf PARTITION OF tree DEFAULT")
    handle = act(people, "INSERT INTO leaf VALUES ('hush')")
    for step in ("SELECT 1", "ALTER TABLE tree DETACH PARTITION leaf", "DROP TABLE leaf"):
        run(people, step)
        assert "hush" not in shown(people, handle)


def test_forget_erases_a_row_under_every_key_that_it_had(server, people):
    touched = act(people, "UPDATE people SET name = name || '!'")
    act(people, "UPDATE people SET id = 7, secret = 'hush1 again' WHERE id = 1")
    run(people, "ALTER TABLE people ADD extra int")
    undo(people, act(people, "TRUNCATE people"))
    act(people, "DELETE FROM people WHERE secret = 'hush1 again'")
    untouched = act(people, "DELETE FROM people")
    assert "hush1" in dump(server, people, "--schema=undodb")

    assert forget(people, "people", id=7) == 5
    stored = dump(server, people, "--schema=undodb", "--data-only")
    assert "hush1" not in stored
    assert "Ann" not in stored
    assert rows(people, "SELECT key FROM undodb.diff(%s)", [touched]) == [({"id": 2},)]
    with pytest.raises(errors.NotUndoable, match="erased"):
        undo(people, touched)
    assert undo(people, untouched)["rows"] == 1


def test_forget_reaches_children_and_earlier_tables_of_that_name(server, people):
    act(people, "DELETE FROM people WHERE id = 1")
    run(people, "DROP TABLE people; CREATE TABLE people (id int, secret text)")
    run(people, "CREATE TABLE kids () INHERITS (people)")
    act(people, "INSERT INTO kids VALUES (1, 'hush1')")
    run(people, "SELECT undodb.untrack('people')")
    assert forget(people, "people", id=1) == 2
    assert "hush1" not in dump(server, people, "--schema=undodb")


def test_forget_warns_of_history_that_is_older_than_the_key(people):
    act(people, "UPDATE people SET name = 'Cy'")
    warnings = []
    with psycopg.connect(people) as conn:
        conn.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
        conn.execute("ALTER TABLE people ADD code int")
        conn.execute(
            """SELECT undodb.forget('people', '{"id": 1}'), undodb.forget('people', '{"code": 1}')"""
        )
    [warning] = warnings
    assert "were not searched" in warning


def test_forget_erases_the_text_of_requests(server, people):
    call = {"statements": ["DELETE FROM people WHERE secret = 'hush1'"], "shown": [["hush1"]]}
    preview = {"sample": [{"table_name": "public.people", "op": "delete", "before": {"secret": "hush1"}}]}
    request = "SELECT undodb._request_approval('bot', %s, 'DELETE', '{public.people}', %s, NULL)"
    run(people, request, [json.dumps(call), json.dumps(preview)])
    assert "hush1" in dump(server, people, "--schema=undodb")
    forget(people, "people", id=1)
    assert "hush1" not in dump(server, people, "--schema=undodb")
    assert value(people, "SELECT status FROM undodb.requests") == "expired"


def test_two_forgets_at_once_erase_both_rows(server, people):
    act(people, "DELETE FROM people")
    with ThreadPoolExecutor() as pool, psycopg.connect(people) as first:
        first.execute("""SELECT undodb.forget('people', '{"id": 1}')""")
        second = pool.submit(forget, people, "people", id=2)
        while not second.done() and not value(people, "SELECT count(*) FROM pg_locks WHERE NOT granted"):
            pass
    assert second.result() == 1
    assert "hush" not in dump(server, people, "--schema=undodb")


def test_statements_in_the_history_hold_no_literals(people):
    literals = [
        "'hush'",
        "'it''s hush'",
        r"E'\'hush'",
        r"E'\\' || 'hush'",
        "$$hush$$",
        "$q$ ' hush$q$",
        "U&'hush'",
        "/* ' */ 'hush'",
        "'x' -- hush\n",
        "'x'\n'hush'",
        "4242",
        "-.4242e1",
        """(SELECT 'hush' AS "'")""",
        f"'{'hush' * 500}'",
    ]
    for literal in literals:
        act(people, f"UPDATE people SET name = {literal}")
    act(people, "DO $$ BEGIN UPDATE people SET name = 'hush'; END $$")
    statements = [s for (s,) in rows(people, "SELECT statement FROM undodb.history ORDER BY created_at")]
    assert len(statements) == len(literals) + 1
    assert statements[0] == "UPDATE people SET name = ?"
    assert [s for s in statements if "hush" in s or "4242" in s] == []
