"""The extension form, and both forms through pg_dump, restore and publications."""

import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from tests.conftest import SETTINGS
from tests.support.clients import catalog, client, dump, psql
from tests.support.harness import act, as_role, connect, prepare, rows, run, snapshot, undo, value
from tests.support.recorders import RECORDER
from undodb import errors
from undodb.admin.install import install, uninstall
from undodb.admin.scripts import extension_files, install_script
from undodb.admin.server import Server, temporary_root

SHOP = """
    CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE people (id serial PRIMARY KEY, gone int, name text, secret text, mood mood);
    ALTER TABLE people DROP gone;
    CREATE TABLE visits (person int REFERENCES people ON DELETE CASCADE, day int) PARTITION BY RANGE (day);
    CREATE TABLE visits_early PARTITION OF visits DEFAULT;
    CREATE TABLE logs (line text);
    INSERT INTO people (name, secret, mood) VALUES ('Ann', 'hush', 'glad'), ('Bo', 'psst', 'sad');
    INSERT INTO visits VALUES (1, 5), (2, 6);
"""


def private_installation(binaries, root):
    """Postgres finds its folders from where its program lies, so a copy can have its own extensions."""
    query = [binaries / "pg_config", "--bindir", "--sharedir", "--pkglibdir"]
    bindir, sharedir, pkglibdir = map(Path, subprocess.check_output(query, text=True).splitlines())

    def mirror(folder):
        copy = root / folder.relative_to("/")
        copy.mkdir(parents=True, exist_ok=True)
        for entry in folder.iterdir():
            is_ours = entry.name.startswith(("undodb.", "undodb--")) or entry == sharedir / "extension"
            if not is_ours and not (copy / entry.name).exists():
                (copy / entry.name).symlink_to(entry)
        return copy

    extensions, programs = mirror(sharedir / "extension"), mirror(bindir)
    for folder in (sharedir, pkglibdir, bindir.parent / "lib"):
        if folder.is_dir():
            mirror(folder)
    (programs / "postgres").unlink()
    # A conda build ignores where it lies, and holds its folder's name with room to spare.
    own_share = bytes(extensions.parent)
    padded = bytes(sharedir).ljust(len(own_share), b"\0") + b"\0"
    (programs / "postgres").write_bytes((bindir / "postgres").read_bytes().replace(padded, own_share + b"\0"))
    for name, text in extension_files().items():
        (extensions / name).write_text(text, encoding="utf-8")
    for path in (root, *root.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755)
    return programs


@pytest.fixture(scope="module")
def binaries(server):
    with tempfile.TemporaryDirectory(dir=temporary_root()) as root:
        yield private_installation(server.binaries, Path(root))


@pytest.fixture(scope="module")
def old(binaries):
    with Server(binaries, SETTINGS, trust=True) as cluster:
        run(cluster.dsn(), "CREATE ROLE keeper LOGIN")
        yield cluster


@pytest.fixture(scope="module")
def new(binaries):
    with Server(binaries, SETTINGS, trust=True) as cluster:
        run(cluster.dsn(), "CREATE ROLE keeper LOGIN")
        yield cluster


def blank(cluster, owner="postgres", name="shop"):
    run(cluster.dsn(), f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
    run(cluster.dsn(), f"CREATE DATABASE {name} OWNER {owner}")
    return cluster.dsn(name, owner)


def installed(cluster, form, owner="postgres", name="shop"):
    dsn = blank(cluster, owner, name)
    if form == "plain":
        return prepare(dsn, SHOP)
    run(dsn, f"{SHOP}; CREATE EXTENSION undodb")
    if RECORDER == "native":
        run(dsn, "SELECT undodb.set_policy('recorder', 'native')")
    return dsn


def status(dsn):
    return value(dsn, "SELECT undodb.status()")


def secrets_shown(dsn, handle):
    query = "SELECT count(*) FROM undodb.diff(%s) d WHERE d::text ~ 'hush|psst'"
    return value(dsn, query, [handle])


@pytest.mark.parametrize("owner", ["postgres", "keeper"])
def test_every_way_of_installing_reaches_one_catalog(old, owner):
    dsn = installed(old, "plain", owner)
    fresh = catalog(dsn)
    assert catalog(prepare(dsn, "")) == fresh
    assert catalog(installed(old, "extension", owner)) == fresh


@pytest.mark.parametrize("owner", ["postgres", "keeper"])
def test_install_and_uninstall_work_on_the_extension(old, owner):
    dsn = blank(old, owner)
    run(dsn, f"{SHOP}; CREATE TABLE later (id int)")
    before = dump(old, dsn)
    run(dsn, "DROP TABLE later; CREATE EXTENSION undodb; CREATE TABLE later (id int)")
    prepare(dsn, "", exclude=["logs"])
    psql(old, dsn, install_script())
    assert [t["table"] for t in status(dsn)["unprotected"]] == ["public.logs"]
    assert undo(dsn, act(dsn, "INSERT INTO later VALUES (1)"))["rows"] == 1
    assert "FUNCTION undodb.undo" not in dump(old, dsn, "--schema-only", "--no-acl")
    with connect(dsn) as conn:
        uninstall(conn)
    assert dump(old, dsn) == before


def test_the_extension_outlives_the_public_schema(old):
    dsn = installed(old, "extension")
    run(dsn, "DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE fresh (id int)")
    assert undo(dsn, act(dsn, "INSERT INTO fresh VALUES (1)"))["rows"] == 1
    prepare(dsn, "")
    assert status(dsn)["warnings"] == []


def test_the_extension_refuses_a_schema_that_is_in_use(old):
    with pytest.raises(psycopg.errors.DuplicateSchema, match="not as an extension"):
        run(installed(old, "plain"), "CREATE EXTENSION undodb")
    with pytest.raises(psycopg.errors.DuplicateSchema, match="something else"):
        run(blank(old), "CREATE SCHEMA undodb; CREATE TABLE undodb.mine (); CREATE EXTENSION undodb")


@pytest.mark.parametrize(
    ("way", "owner"),
    [("psql", "postgres"), ("psql", "keeper"), ("pg_restore", "keeper"), ("parallel", "postgres")],
)
@pytest.mark.parametrize("form", ["plain", "extension"])
def test_a_handle_works_in_a_new_cluster(old, new, tmp_path, form, owner, way):
    source = installed(old, form, owner)
    run(source, "SELECT undodb.untrack('logs'), undodb.mask('people', 'secret'), undodb.exempt('pg_monitor')")
    before = snapshot(source)
    handle = act(source, "DELETE FROM people WHERE id = 1; UPDATE people SET mood = 'glad'")

    target = blank(new, owner)
    superuser = as_role(target, "postgres")
    if way == "psql":
        psql(new, superuser, dump(old, source))
    else:
        client(old, "pg_dump", "--format=custom", "--file", tmp_path / "dump", source)
        client(
            new, "pg_restore", f"--jobs={4 if way == 'parallel' else 1}", "-d", superuser, tmp_path / "dump"
        )

    assert catalog(target) == catalog(source)
    assert status(target) | {"history": None} == status(source) | {"history": None}
    assert secrets_shown(target, handle) == 0
    assert undo(target, handle)["status"] == "undone"
    assert snapshot(target) == before
    prepare(target, "")
    assert [t["table"] for t in status(target)["unprotected"]] == ["public.logs"]


def test_a_mask_follows_a_rename_after_a_restore(old, new):
    source = installed(old, "plain", "keeper")
    run(source, "SELECT undodb.mask('people', 'secret')")
    target = blank(new, "keeper")
    psql(new, target, dump(old, source))
    run(target, "ALTER TABLE people RENAME secret TO whisper")
    handle = act(target, "DELETE FROM people")
    assert secrets_shown(target, handle) == 0
    assert status(target)["masked"] == ["public.people.whisper"]
    run(target, "SELECT undodb.unmask('people', 'whisper')")
    assert secrets_shown(target, handle) == 2


@pytest.mark.parametrize("form", ["plain", "extension"])
def test_a_data_only_restore_does_not_collide_with_what_it_records(old, new, form):
    source = installed(old, form)
    before = snapshot(source)
    handle = act(source, "DELETE FROM people WHERE id = 1")
    target = blank(new)
    psql(new, target, dump(old, source, "--schema-only"))
    psql(new, target, dump(old, source, "--data-only"))
    assert value(target, "SELECT count(*) = count(DISTINCT id) FROM undodb.actions")
    assert undo(target, handle)["rows"] == 2
    assert snapshot(target) == before


def test_a_data_only_restore_loads_into_a_separate_install(old, new):
    source = installed(old, "plain")
    handle = act(source, "DELETE FROM people WHERE id = 1")
    target = installed(new, "plain")
    run(target, "TRUNCATE people CASCADE; DELETE FROM undodb.settings")  # The dump brings the policy.
    psql(new, target, dump(old, source, "--data-only"))
    assert snapshot(target) == snapshot(source)
    assert undo(target, act(target, "DELETE FROM people"))["rows"] == 2
    with pytest.raises(errors.Conflict, match="no longer tracked"):
        undo(target, handle)


def test_a_restore_without_owners_or_grants_is_mended_by_install(old, new):
    source = installed(old, "plain", "keeper")
    handle = act(source, "DELETE FROM people")
    target = blank(new, "keeper")
    psql(new, target, dump(old, source, "--no-owner", "--no-acl"))
    assert catalog(prepare(target, "")) == catalog(source)
    assert undo(target, handle)["rows"] == 4


def test_a_dump_loaded_after_the_install_is_tracked(old):
    source = blank(old, name="other")
    run(source, SHOP)
    target = prepare(blank(old), "")
    psql(old, target, dump(old, source))
    assert status(target)["unprotected"] == []
    run(target, "SELECT undodb.exempt('pg_monitor')")
    assert undo(target, act(target, "DELETE FROM people"))["rows"] == 4


def test_a_dropped_table_restored_from_its_own_dump_has_its_history_back(old):
    dsn = installed(old, "plain")
    handle = act(dsn, "INSERT INTO logs VALUES ('kept')")
    saved = dump(old, dsn, "--table=logs")
    count = "SELECT count(*) FROM pg_trigger WHERE tgrelid = 'logs'::regclass"
    triggers = value(dsn, count)
    run(dsn, "DROP TABLE logs")
    with pytest.raises(errors.Conflict):
        undo(dsn, handle)
    psql(old, dsn, saved)
    assert value(dsn, count) == triggers > 0
    assert undo(dsn, handle)["rows"] == 1


def test_a_publication_of_all_tables_blocks_nothing(empty_dsn):
    with connect(empty_dsn) as conn:
        conn.execute("CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION everything FOR ALL TABLES")
        install(conn)
    keyless = """SELECT relname FROM pg_class c WHERE relnamespace = 'undodb'::regnamespace AND relkind = 'r'
                 AND relpersistence = 'p' AND relreplident = 'd'
                 AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
    assert rows(empty_dsn, keyless) == []
    assert undo(empty_dsn, act(empty_dsn, "INSERT INTO t VALUES (1)"))["rows"] == 1
    run(empty_dsn, """SELECT undodb.forget('t', '{"id": 1}'), undodb.set_policy('retention', '0')""")
    assert value(empty_dsn, "SELECT undodb.purge()") == 2


def test_a_handle_follows_its_columns_through_a_migration_and_a_restore(old, new):
    source = prepare(
        blank(old),
        """CREATE TABLE t (id int PRIMARY KEY, a text, b text, c text); INSERT INTO t VALUES (1, 'a', 'b');
           CREATE TABLE p (x int); CREATE TABLE heir (own int) INHERITS (p); ALTER TABLE p ADD y int;
           INSERT INTO heir (x, own, y) VALUES (1, 2, 3)""",
    )
    handle = act(source, "DELETE FROM t; DELETE FROM p")
    run(source, "ALTER TABLE t RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t DROP c, ADD d int")
    target = blank(new)
    psql(new, target, dump(old, source))
    undo(target, handle)
    assert rows(target, "SELECT z, a, d FROM t") == [("a", "b", None)]
    assert rows(target, "SELECT x, own, y FROM heir") == [(1, 2, 3)]
