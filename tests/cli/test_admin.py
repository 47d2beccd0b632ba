"""The commands that install and configure."""

import re
import subprocess

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.cli_harness import NAME, RENAME, SHOP, cli, finish, on_terminal, spawn
from tests.support.harness import act, as_role, rows, run, snapshot, value
from undodb.admin.scripts import VERSION, extension_files
from undodb.admin.server import Server
from undodb.errors import Refused

pytestmark = pytest.mark.any_postgres

IS_INSTALLED = "SELECT to_regnamespace('undodb') IS NOT NULL"
ACTIONS = "SELECT count(*) FROM undodb.history"


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP, exclude=("events",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def status(name):
    return cli("status", "--json").json[name]


def test_install_says_what_is_unprotected(empty_dsn):
    run(empty_dsn, SHOP + "CREATE SCHEMA billing; CREATE TABLE billing.invoices (id int);")
    run(empty_dsn, "CREATE FUNCTION undo(int) RETURNS int LANGUAGE sql AS 'SELECT 1'")
    options = ["--schema", "public", "--exclude", "events", "--exclude", "orders"]
    text = cli("install", *options, "--dsn", empty_dsn).text
    assert "Protected: 2 tables" in text
    assert re.search(r"billing.invoices +its schema is not covered", text)
    assert re.search(r"public.orders +it is excluded", text)
    assert "bare undo() is missing" in text
    assert (
        "billing.invoices"
        in cli("install", "--schema", "billing", "--json", "--dsn", empty_dsn).json["tracked"]
    )
    assert "no user schema 'biling'" in cli("install", "--schema", "biling", "--dsn", empty_dsn).failure()


def test_the_printed_script_installs(server, empty_dsn):
    run(empty_dsn, SHOP)
    script = finish(spawn("install", "--print", "--exclude", "events", "--dsn", server.dsn("missing"))).text
    psql = [server.binaries / "psql", empty_dsn, "-Xq", "-vON_ERROR_STOP=1", "-f-"]
    subprocess.run(psql, input=script.encode(), capture_output=True, check=True)
    found = cli("status", "--json", "--dsn", empty_dsn).json
    assert [entry["table"] for entry in found["unprotected"]] == ["public.events"]


def test_uninstall_needs_a_yes(dsn):
    before = snapshot(dsn)
    assert "--yes" in finish(spawn("uninstall"), b"y\n").failure(2)
    declined = on_terminal("uninstall", typed="\n")
    assert (declined.status, value(dsn, IS_INSTALLED)) == (1, True)
    assert "Removed" in on_terminal("uninstall", typed="y\n").text
    assert (value(dsn, IS_INSTALLED), snapshot(dsn)) == (False, before)
    assert cli("install").text
    assert cli("uninstall", "--yes").text
    assert "not installed" in cli("uninstall", "--yes").failure()


def test_extension_writes_its_files(tmp_path):
    directory = tmp_path / "new" / "extension"
    assert len(cli("extension", directory, "--json").json["files"]) == 3
    assert {path.name: path.read_text() for path in directory.iterdir()} == extension_files()
    assert "Cannot write to" in cli("extension", directory / "undodb.control").failure()


def test_extension_asks_pg_config_for_the_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "Name the server's extension directory" in cli("extension").failure()
    (tmp_path / "pg_config").write_text(f'#!/bin/sh\n[ "$1" = --sharedir ] && echo {tmp_path}/share\n')
    (tmp_path / "pg_config").chmod(0o755)
    assert "CREATE EXTENSION" in cli("extension").text
    assert (tmp_path / "share/extension/undodb.control").exists()


def test_version_and_help():
    assert cli("--version").text == f"undodb {VERSION}\n"
    assert "--no-grant" in cli("agent", "add", "--help").text
    assert "unexempt" in cli().text


def test_status(dsn, new_role):
    act(dsn, RENAME)
    assert cli("pause", "bot").text
    text = cli("status").text
    for expected in [f"undodb {VERSION}", "History: 1 action in", "Paused: bot", "NOT protected: 1 table"]:
        assert expected in text
    for_others = cli("status", "--dsn", as_role(dsn, new_role())).text
    assert "public.events" in for_others
    assert "History" not in for_others


def test_track_and_untrack_take_all_their_tables_or_none(dsn):
    assert "missing" in cli("untrack", "products", "missing").failure()
    assert "public.products" in status("tracked")
    assert cli("untrack", "products", "public.orders").text
    assert cli("track", "events", "orders", "--json").json["tracked"]
    assert status("tracked") == ["public.customers", "public.events", "public.orders"]


def test_exempt_and_unexempt(dsn, new_role):
    role = new_role()
    run(dsn, f"GRANT ALL ON products TO {role}")
    granted = value(dsn, ACTIONS)
    assert cli("exempt", role).text
    run(as_role(dsn, role), RENAME)
    assert value(dsn, ACTIONS) == granted
    assert cli("unexempt", role, "--json").json == {"role": role, "exempt": False}
    run(as_role(dsn, role), "UPDATE products SET price = 1")
    assert value(dsn, ACTIONS) == granted + 1
    assert "no role 'missing'" in cli("exempt", "missing").failure()


def test_pause_and_resume(dsn):
    assert cli("pause", "bot").text
    with pytest.raises(Refused):
        act(dsn, RENAME, "bot")
    assert "was not paused" in cli("resume", "bott").text
    assert "may write again" in cli("resume", "bot").text
    assert act(dsn, RENAME, "bot")


def test_policy(dsn):
    assert re.search(r"undo_window +24 hours", cli("policy").text)
    assert cli("policy", "undo_window", "48", "hours").text == "undo_window is now 48 hours\n"
    assert cli("policy", "undo_window").text == "48 hours\n"
    assert cli("policy", "max_rows", "5", "--json").json["value"] == "5"
    assert {setting["name"]: setting["value"] for setting in cli("policy", "--json").json}["max_rows"] == "5"
    assert "whole number" in cli("policy", "max_rows", "many").failure()
    assert "The settings are" in cli("policy", "maxrows").failure()


def test_purge_goes_on_past_one_batch(dsn):
    run(dsn, "DO $$ BEGIN FOR n IN 100..1104 LOOP INSERT INTO orders VALUES (n); COMMIT; END LOOP; END $$")
    run(dsn, "UPDATE undodb.actions SET created_at = created_at - interval '8 days'")
    act(dsn, RENAME)
    assert cli("purge", "--json").json == {"purged": 1005}
    assert (cli("purge").text, value(dsn, ACTIONS)) == ("Purged 0 actions.\n", 1)


def test_allow(dsn):
    run(dsn, "CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'")
    run(dsn, "CREATE TRIGGER touched BEFORE UPDATE ON products FOR EACH ROW EXECUTE FUNCTION touch()")
    for kind, name in [("function", "touch"), ("table", "events"), ("trigger", "products.touched")]:
        assert f"public.{name} is allowed" in cli("allow", kind, name).text
        assert status("allowed") == [{"kind": kind, "name": f"public.{name}"}]
        assert cli("allow", kind, name, "--remove", "--json").json["allowed"] is False
    assert status("allowed") == []
    assert "No single table" in cli("allow", "table", "missing").failure()
    assert "'trigger'" in cli("allow", "view", "events").failure(2)


def test_mask_unmask_and_forget(dsn):
    handle = act(dsn, "UPDATE customers SET email = 'new@example.com' WHERE id = 1")
    assert cli("mask", "customers.email").text
    masked = cli("show", handle).text
    assert "email: ***" in masked
    assert "example.com" not in masked
    assert cli("unmask", "public.customers.email").text
    assert "grace@example.com" in cli("show", handle).text
    assert "Erased 1 version" in cli("forget", "customers", "--key", '{"id": 1}').text
    assert "example.com" not in cli("show", handle).text
    assert "erased" in cli("undo", handle).failure()


def test_mask_reads_names_as_sql_does(dsn):
    run(dsn, 'CREATE TABLE "Odd.Table" ("Odd.Column" text)')
    assert cli("mask", '"Odd.Table"."Odd.Column"').text
    assert status("masked") == ['public."Odd.Table"."Odd.Column"']
    assert "TABLE.COLUMN" in cli("mask", "email").failure(2)
    assert "no column 'mail'" in cli("mask", "customers.mail").failure()


def test_operator_add_and_remove(dsn, new_role):
    role = new_role()
    assert "Only an operator" in cli("pause", "bot", "--dsn", as_role(dsn, role)).failure()
    assert cli("operator", "add", role).text
    assert cli("pause", "bot", "--dsn", as_role(dsn, role)).text
    assert cli("operator", "remove", role).text
    assert status("operators") == []


def test_agent_add_confines_an_existing_role(dsn, new_role):
    role = new_role()
    can_write = f"SELECT has_table_privilege('{role}', 'products', 'UPDATE')"
    assert cli("agent", "add", role, "--no-grant", "--json").json["dsn"] is None
    assert (status("agents"), value(dsn, can_write)) == ([role], False)
    run(dsn, f"GRANT SELECT ON orders TO {role}")
    assert cli("agent", "add", role).text
    assert not value(dsn, can_write)
    assert cli("agent", "add", role, "--grant").text
    assert value(dsn, can_write)
    assert cli("agent", "remove", role).text
    assert status("agents") == []


def test_a_failed_agent_add_leaves_no_role(dsn, new_role):
    run(dsn, "GRANT DELETE ON events TO PUBLIC")
    assert "cannot be confined" in cli("agent", "add", "never_made").failure()
    assert "may not create" in cli("agent", "add", "never_made", "--dsn", as_role(dsn, new_role())).failure()
    assert "63 bytes" in cli("agent", "add", "never_made" * 7).failure()
    assert rows(dsn, "SELECT rolname FROM pg_roles WHERE rolname LIKE 'never_made%'") == []


def test_a_new_agents_dsn_works_and_its_password_reaches_no_log(server):
    with Server(server.binaries, {"fsync": "off", "log_statement": "all"}) as strict:
        run(strict.dsn(), SHOP)
        assert cli("install", "--dsn", strict.dsn()).text
        url = cli("agent", "add", "Bot @ 50%", "--dsn", strict.dsn()).text.splitlines()[-1]
        assert act(url, RENAME)
        assert (value(url, NAME), value(url, "SELECT db_user FROM undodb.history")) == ("Mug", "Bot @ 50%")
        password = conninfo_to_dict(url)["password"]
        log = (strict.directory / "server.log").read_text()
        assert "CREATE ROLE" in log
        assert password not in log

        line = cli("status", "--dsn", url.replace(password, "hunter2")).failure()
        assert "password authentication failed" in line
        assert "hunter2" not in line
