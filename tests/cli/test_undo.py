"""history, show and undo."""

import json
import re
import subprocess
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pytest

from tests.support.cli_harness import NAME, RENAME, SHOP, cli, on_terminal, plain
from tests.support.harness import act, as_role, rows, run, snapshot, value

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP, exclude=("events",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def handles(*options):
    return [entry["handle"] for entry in cli("history", "--json", *options).json]


def backdate(dsn, handle, when):
    run(dsn, "UPDATE undodb.actions SET created_at = %s WHERE handle = %s", [when, handle])


def test_a_rename_is_undone_and_a_later_edit_is_a_conflict(dsn):
    handle = cli("exec", RENAME, "--actor", "bot", "--json").json["handle"]
    assert value(dsn, NAME) == "Mug"
    result = cli("undo", handle, "--actor", "bot", "--json").json
    assert (result["status"], result["rows"], value(dsn, NAME)) == ("undone", 1, "Coffee mug")
    assert [
        (e["handle"], e["actor"], e["undoes"], e["undone_by"]) for e in cli("history", "--json").json
    ] == [
        (result["handle"], "bot", handle, None),
        (handle, "bot", None, result["handle"]),
    ]

    handle = cli("exec", RENAME, "--actor", "bot", "--json").json["handle"]
    act(dsn, "UPDATE products SET name = 'Cup' WHERE id = 7", "alice")
    before = snapshot(dsn), handles()
    line = cli("undo", handle, "--actor", "bot").failure(3)
    assert all(word in line for word in ("Conflict", "products id=7", "alice", "--on-conflict"))
    assert (snapshot(dsn), handles()) == before


def test_the_same_from_plain_psql(server, dsn):
    def psql(*commands):
        options = [f"--command={command}" for command in commands]
        command = [
            server.binaries / "psql",
            dsn,
            "-XAtq1",
            "-vON_ERROR_STOP=1",
            "-vVERBOSITY=verbose",
            *options,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    as_bot = "SELECT undodb.begin_action('bot')"
    handle = psql(as_bot, RENAME).stdout.strip()
    result = json.loads(psql(as_bot, f"SELECT undo('{handle}')").stdout.splitlines()[-1])
    assert (result["status"], value(dsn, NAME)) == ("undone", "Coffee mug")
    history = psql("SELECT actor, handle FROM undodb.history ORDER BY created_at").stdout
    assert history.split() == [f"bot|{handle}", f"bot|{result['handle']}"]

    handle = psql(as_bot, RENAME).stdout.strip()
    psql("UPDATE products SET name = 'Cup' WHERE id = 7")
    assert "UD001: Conflict in public.products" in psql(f"SELECT undo('{handle}')").stderr
    assert value(dsn, NAME) == "Cup"


def test_dry_run_then_undo_then_again_then_redo(dsn):
    handle = act(dsn, RENAME, "bot")
    assert "Would undo 1 row" in cli("undo", handle, "--dry-run").text
    assert value(dsn, NAME) == "Mug"
    redo = re.search(r"To redo: undodb undo (\S+)", cli("undo", handle).text)[1]
    assert value(dsn, "SELECT actor FROM undodb.history WHERE handle = %s", [redo]) == "postgres"
    assert "Already undone" in cli("undo", handle).text
    assert "Undone: 1 row" in cli("undo", redo).text
    assert value(dsn, NAME) == "Mug"


def test_conflicts_are_listed_skipped_or_merged(dsn):
    renamed = act(dsn, "UPDATE products SET name = upper(name)")
    emailed = act(dsn, "UPDATE customers SET email = NULL")
    act(dsn, "UPDATE products SET price = 1; UPDATE customers SET email = 'new' WHERE id = 2")

    listed = cli("undo", renamed)
    assert listed.failure(3)
    assert sorted(re.findall(r"! public.products id=(\d)", listed.out)) == ["7", "8"]
    for_programs = cli("undo", emailed, "--json")
    assert for_programs.failure(3)
    assert [conflict["key"] for conflict in json.loads(for_programs.out)["conflicts"]] == [{"id": 2}]

    assert cli("undo", renamed, "--on-conflict", "merge", "--json").json["rows"] == 2
    assert rows(dsn, "SELECT name, price FROM products WHERE id = 7") == [("Coffee mug", 1)]
    skipped = cli("undo", emailed, "--on-conflict", "skip").text
    assert "Partly undone: 1 row" in skipped
    assert "customers id=2" in skipped


def test_an_actors_period_is_one_undo(dsn):
    now = datetime.now(UTC)
    for hours, product in [(5, 1), (3, 2), (2, 3), (0, 4)]:
        handle = act(dsn, f"INSERT INTO products VALUES ({product}, 'new')", "bot")
        backdate(dsn, handle, now - timedelta(hours=hours))
    backdate(dsn, act(dsn, "INSERT INTO products VALUES (5, 'new')", "other"), now - timedelta(hours=2))
    remaining = "SELECT array_agg(id ORDER BY id) FROM products WHERE name = 'new'"

    until = (now - timedelta(hours=1)).isoformat()
    result = cli("undo", "--actor", "bot", "--since", "3h30m", "--until", until, "--json").json
    assert (result["rows"], value(dsn, remaining)) == (2, [1, 4, 5])
    assert "bot, from " in cli("undo", "--actor", "bot", "--since", "1d").text
    assert value(dsn, remaining) == [5]
    assert "nobody has no action" in cli("undo", "--actor", "nobody", "--since", "1h").failure()


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("undo", "either a handle"),
        ("undo --actor bot", "either a handle"),
        ("undo --since 1h", "either a handle"),
        ("undo abc --actor bot --since 1h", "either a handle"),
        ("undo abc --until 1h", "--until needs"),
        ("undo abc --on-conflict force", "'skip'"),
        ("undo --actor bot --since 2999-01-01", "in the future"),
        ("history --key {}", "needs --table"),
        ("history --table products --key id=7", "JSON object"),
        ("history --limit -1", "--limit"),
        *(
            (f"history --since {text}", "is not a time")
            for text in ["14", "25:00", "2x", "01/02/2030", "2030-13-01"]
        ),
    ],
)
def test_usage_errors(server, args, expected):
    assert expected in cli(*args.split(), "--dsn", server.dsn()).failure(2)


def test_times_of_day_and_without_a_zone_are_local(dsn):
    now = datetime.now(UTC)
    recent, old = act(dsn, RENAME, "bot"), act(dsn, "DELETE FROM orders", "bot")
    backdate(dsn, old, now - timedelta(hours=3))
    two_hours_ago = f"{now:%Y-%m-%d}T10:00"
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", f"LOCAL{now.hour - 12:+}")  # A zone where it is noon.
            time.tzset()
            for since in ["10:00", "2h", "120 minutes ago", two_hours_ago, two_hours_ago.replace("T", " ")]:
                assert handles("--since", since) == [recent]
            assert handles("--since", "8:30") == [recent, old]
            # For a listing 15:00 is yesterday's, but an undo does not guess.
            assert handles("--since", "15:00") == [recent, old]
            assert "in the future" in cli("undo", "--actor", "bot", "--since", "15:00").failure(2)
    finally:
        time.tzset()


def test_a_unique_prefix_is_enough(dsn):
    first, second = act(dsn, RENAME), act(dsn, "DELETE FROM orders")
    for old, start in [(first, "abc1"), (second, "abc2")]:
        change = "UPDATE undodb.actions SET handle = %s, transaction = %s WHERE handle = %s"
        run(dsn, change, [start + old[4:], start[::-1] + old[4:], old])

    line = cli("undo", "abc").failure()
    assert all(word in line for word in ("ambiguous", "abc1" + first[4:], "abc2" + second[4:]))
    for unknown in ["abd", "", "%", "not a handle"]:
        assert "undodb history" in cli("show", unknown).failure()
    assert "No action of yours" in cli("undo", "00000000-0000-4000-8000-000000000000").failure()
    assert cli("undo", " ABC1", "--json").json["rows"] == 1
    assert cli("undo", "2cb", "--json").json["rows"] == 4


def test_another_roles_actions_stay_hidden(dsn, new_role):
    handle = act(dsn, RENAME)
    stranger = as_role(dsn, new_role())
    assert handles("--dsn", stranger) == []
    assert "No handle" in cli("undo", handle[:8], "--dsn", stranger).failure()


def test_history_filters(dsn):
    assert cli("history").text == "No actions yet.\n"
    renamed = act(dsn, RENAME, "bot")
    deleted = act(dsn, "DELETE FROM customers WHERE id = 1", "bot")
    priced = act(dsn, "UPDATE products SET price = 5", "alice")
    backdate(dsn, deleted, datetime.now(UTC) - timedelta(hours=2))
    backdate(dsn, renamed, datetime.now(UTC) - timedelta(days=3))

    assert handles("--limit", 1) == [priced]
    assert handles() == handles("--limit", 0) == [priced, deleted, renamed]
    assert handles("--actor", "bot") == [deleted, renamed]
    assert handles("--table", "orders") == [deleted]
    assert handles("--table", "public.products", "--actor", "bot") == [renamed]
    assert handles("--limit", 2) == [priced, deleted]
    assert "--limit" in cli("history", "--limit", 2).err
    assert cli("history", "--limit", 3).err == ""
    assert '"prodcts" does not exist. Check the name' in cli("history", "--table", "prodcts").failure()

    row = ["--table", "products", "--key", '{"id": 7}']
    assert handles(*row) == [priced, renamed]
    assert handles(*row, "--actor", "alice") == [priced]
    assert re.search(
        r'alice .*price: 9.50 -> 5\n.* bot .*"Coffee mug" -> "Mug"', cli("history", *row).text, re.DOTALL
    )


def test_show_prints_the_action_its_diff_and_its_inverse(dsn):
    script = (
        "UPDATE products SET price = 0.10000000000000000001 WHERE id = 7; DELETE FROM orders WHERE id = 14"
    )
    handle = act(dsn, f"{script}; INSERT INTO customers VALUES (3, NULL)", "bot")
    text = cli("show", handle[:8]).text
    for expected in [
        handle,
        "bot (role postgres)",
        "price: 9.50 -> 0.10000000000000000001",
        "- public.orders id=14  customer=2",
        "+ public.customers id=3  email=NULL",
        "DELETE FROM public.customers WHERE id = '3';",
    ]:
        assert expected in text
    shown = cli("show", handle, "--json").json
    assert shown["diff"][0]["after"]["price"] == Decimal("0.10000000000000000001")
    assert (shown["rows"], len(shown["inverse"]), shown["actions"][0]["actor"]) == (3, 3, "bot")


def test_show_takes_a_transaction(dsn):
    with psycopg.connect(dsn) as conn:
        for actor in ("first", "second"):
            conn.execute(f"SELECT undodb.begin_action('{actor}'); UPDATE products SET name = '{actor}'")
    [transaction] = {entry["transaction"] for entry in cli("history", "--json").json}
    shown = cli("show", transaction, "--json").json
    assert ([action["actor"] for action in shown["actions"]], shown["rows"]) == (["first", "second"], 4)


def test_show_is_capped_but_keeps_the_change_in_sight(dsn):
    handle = act(dsn, "INSERT INTO products SELECT n, repeat('x', 5000) FROM generate_series(100, 399) n")
    text = cli("show", handle).text
    assert "the first 100 of 300 rows" in text
    assert (text.count("  + "), text.count("DELETE FROM")) == (100, 100)
    assert max(map(len, text.splitlines())) < 300
    assert len(cli("show", handle, "--limit", 0, "--json").json["diff"]) == 300
    assert (
        'xxx end"' in cli("show", act(dsn, "UPDATE products SET name = name || ' end' WHERE id = 100")).text
    )


def test_show_copes_with_values_that_python_cannot_parse(dsn):
    run(dsn, "ALTER TABLE products ADD tree jsonb")
    tree = """(repeat('["]", ', 3000) || '1' || repeat(']', 3000))::jsonb"""
    handle = act(dsn, f"UPDATE products SET price = 10::numeric ^ 5000 - 1, tree = {tree} WHERE id = 7")
    text = cli("show", handle).text
    assert "price: 9.50 -> 99999" in text
    assert 'tree: NULL -> ["]", ["]", ' in text


def test_on_a_terminal_of_80_columns(dsn):
    handle = act(dsn, RENAME + " AND true" * 30, "support-bot")
    screen = on_terminal("undo", handle).text
    assert "Restoring rows" in screen
    assert "Undone: 1 row" in plain(screen)
    lines = plain(on_terminal("history").text).splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines[1:] if not line.startswith(" ")] == handles()
    wide = act(dsn, "INSERT INTO products VALUES (9, repeat('x', 50), 1)")
    assert f'id=9 \n      name="{"x" * 50}" price=1\n' in plain(on_terminal("show", wide).text)
    assert '\x1b[31m"Coffee mug"\x1b[0m -> \x1b[32m"Mug"' in on_terminal("show", handle).text
