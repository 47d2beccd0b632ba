"""A report's net effects, and the scopes that rest on them."""

import pytest

import undodb
from tests.support.harness import as_role, connect, run
from undodb import rules

SCHEMA = """
    CREATE TABLE people (id int PRIMARY KEY, name text, phone text, visits int DEFAULT 0);
    INSERT INTO people SELECT n, 'Name, "' || n || '" é', '555-' || n FROM generate_series(1, 6) n;
    CREATE TABLE orders (id int PRIMARY KEY, person int REFERENCES people ON DELETE CASCADE, total int);
    INSERT INTO orders SELECT n, n, 10 * n FROM generate_series(1, 4) n;
    CREATE TABLE lines (id int PRIMARY KEY, "order" int REFERENCES orders ON DELETE CASCADE);
    INSERT INTO lines VALUES (1, 4);
    CREATE TABLE old_orders (id int, person int, total int, why text);
    CREATE TABLE tags (name text);
    INSERT INTO tags VALUES ('a'), ('a'), ('b');
"""
CASES = {
    "a row counts once": (
        ["UPDATE people SET phone = 'x' WHERE id = 1", "UPDATE people SET name = '' WHERE id <= 2"],
        {"people": {"updated": 2, "columns": ["name", "phone"]}},
    ),
    "what ends as it began": (
        [
            "UPDATE people SET visits = visits + 1",
            "UPDATE people SET visits = visits - 1",
            "INSERT INTO people VALUES (9)",
            "DELETE FROM people WHERE id = 9",
        ],
        {},
    ),
    "re-pointed, then lost": (
        ["UPDATE orders SET person = 1 WHERE person = 2", "DELETE FROM people WHERE id IN (2, 3)"],
        {"orders": {"repointed": 1, "lost": 1, "columns": ["person"]}, "people": {"lost": 2}},
    ),
    "moved to another table": (
        [
            "INSERT INTO old_orders SELECT *, 'old' FROM orders WHERE id < 3",
            "DELETE FROM orders WHERE id < 4",
        ],
        {"orders": {"moved": 2, "lost": 1}, "old_orders": {"inserted": 2}},
    ),
    "shifted keys": (
        ["UPDATE people SET id = 7 WHERE id = 6; UPDATE people SET id = 6 WHERE id = 5"],
        {"people": {"moved": 2, "columns": ["id"]}},
    ),
    "deleted and put back": (
        ["DELETE FROM orders WHERE id = 1", "INSERT INTO orders VALUES (1, 1, 11)"],
        {"orders": {"updated": 1, "columns": ["total"]}},
    ),
    "no key": (
        ["UPDATE tags SET name = 'c' WHERE name = 'a'", "UPDATE tags SET name = 'd' WHERE name = 'c'"],
        {"tags": {"updated": 2, "columns": ["name"]}},
    ),
    "across a schema change": (
        [
            "UPDATE people SET visits = 1 WHERE id = 1",
            "ALTER TABLE people ADD age int, DROP phone",
            "UPDATE people SET age = 30 WHERE id = 1",
            "DROP TABLE tags",
        ],
        {
            "people": {"updated": 1, "columns": ["age", "visits"], "dropped_columns": ["phone"]},
            "tags": {"lost": 3, "is_dropped": True},
        },
    ),
}


@pytest.fixture
def dsn(installed):
    return installed(SCHEMA)


def net(conn, *steps):
    """Rolls the task back."""
    reports = []
    with pytest.raises(undodb.TaskRejected), conn.task("Work", rules=[lambda r: reports.append(r) or "No"]):  # noqa: PT012
        for step in steps:
            step() if callable(step) else conn.execute(step)
    return {
        each.table.removeprefix("public."): each.model_dump(exclude_defaults=True, exclude={"table"})
        for each in reports[0].net
    }


def objection(conn, rule, *statements):
    with conn.task("Work", rules=[rules.ask(rule)]) as task:
        for statement in statements:
            conn.execute(statement)
    reasons = task.reasons
    conn.undo(task.handle)
    return "; ".join(reasons)


def test_net_effects(dsn, agent):
    conn = agent(dsn)
    assert {name: net(conn, *steps) for name, (steps, _) in CASES.items()} == {
        name: expected for name, (_, expected) in CASES.items()
    }


def test_what_others_write_between_two_steps_is_not_the_tasks(dsn, agent):
    found = net(
        agent(dsn),
        "UPDATE people SET name = 'a' WHERE id = 1",
        lambda: run(dsn, "UPDATE people SET visits = 5 WHERE id = 1"),
        "UPDATE people SET name = 'b' WHERE id = 1",
    )
    assert found == {"people": {"updated": 1, "columns": ["name"]}}


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_a_change_counts_even_where_its_values_are_not_shown(dsn, agent, new_role, encoding):
    role = new_role()
    run(dsn, f"SELECT undodb.mask('people', 'phone'); GRANT UPDATE, SELECT (id, phone) ON people TO {role}")
    conn = agent(as_role(dsn, role), client_encoding=encoding)
    assert net(conn, "UPDATE people SET phone = 'x', visits = 0 WHERE id < 3") == {
        "people": {"updated": 2, "columns": ["phone"]}
    }
    with conn.task("Look") as task:
        conn.execute("UPDATE people SET name = 'x' WHERE id = 1")
        query = f"SELECT undodb._task_report('{task.handle}', '{task._lease.id}') ->> 'images'"
        with connect(as_role(dsn, role)) as plain:
            [(images,)] = plain.execute(query)
    assert "(1,old,old,old)" in images


def test_scopes_of_columns_neighbours_and_distinct_rows(dsn, agent):
    conn, twice = agent(dsn), ["UPDATE people SET visits = visits + 1 WHERE id = 1"] * 2
    phones = rules.only_columns("people", "phone")
    assert objection(conn, phones, "UPDATE people SET phone = NULL, name = name", "DELETE FROM tags") == ""
    assert objection(conn, phones, twice[0]).startswith("it changes visits of public.people")
    assert objection(conn, phones, "DELETE FROM people WHERE id = 6").startswith("it inserts or deletes")
    assert objection(conn, phones, "ALTER TABLE people DROP name").startswith("it changes name")
    near = rules.only_tables("people", neighbours=True)
    assert objection(conn, near, "DELETE FROM people WHERE id = 1") == ""
    assert objection(conn, near, "DELETE FROM people WHERE id = 4").startswith("it changes public.lines,")
    assert objection(conn, rules.max_rows(1, net=True), *twice) == ""
    assert objection(conn, rules.max_rows(1), *twice) != ""


def test_of_a_partly_undone_step_only_the_rest_counts(dsn, agent):
    conn = agent(dsn)

    def change_and_skip():
        both = "WITH gone AS (DELETE FROM tags) UPDATE people SET visits = 1 WHERE id <= 3"
        handle = conn.execute(both).action.handle
        run(dsn, "UPDATE people SET name = 'later' WHERE id = 2")
        assert conn.undo(handle, "skip").status == "partial"

    assert net(conn, change_and_skip) == {"people": {"updated": 1, "columns": ["visits"]}}
