"""psql and migration tools run unchanged on a tracked database, and what they destroy comes back."""

import re

import pytest

from tests.support.cli_harness import cli
from tests.support.clients import dump, psql
from tests.support.harness import rows, run, value
from tests.support.migration_tools import (
    ALEMBIC_CONFIGURE,
    ALEMBIC_ENV,
    DJANGO_SETTINGS,
    PYTHON,
    TOOLS,
    launch,
    succeed,
    write,
)
from tests.support.paths import ROOT
from tests.support.schemas import exact_dump, loose_dump

LIBRARY = """
    CREATE TYPE binding AS ENUM ('cloth', 'paper');
    CREATE TABLE authors (id serial PRIMARY KEY, name text NOT NULL UNIQUE, mentor int REFERENCES authors);
    CREATE TABLE books (
      id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, author int NOT NULL REFERENCES authors,
      isbn text NOT NULL UNIQUE, title text NOT NULL CHECK (title <> ''), binding binding DEFAULT 'paper');
    CREATE TABLE reviews (id serial PRIMARY KEY, book int REFERENCES books ON DELETE CASCADE, stars int);
    CREATE INDEX ON reviews (book) WHERE stars > 3;
    CREATE VIEW shelf AS SELECT name, title FROM books JOIN authors a ON a.id = author;
    COMMENT ON TABLE reviews IS 'From readers';
    GRANT SELECT ON reviews, shelf TO PUBLIC;
    INSERT INTO authors (name, mentor) VALUES ('Lagerlöf', NULL), ('O''Brien', 1);
    INSERT INTO books (author, isbn, title) VALUES (1, '91-0', 'Jerusalem'), (2, '0-14', E'At\\tSwim');
    INSERT INTO reviews (book, stars) VALUES (1, 5), (1, NULL), (2, 4);
"""
RESET = ["DROP SCHEMA public CASCADE", "CREATE SCHEMA public"]
GRANTS = ["GRANT ALL ON SCHEMA public TO postgres", "GRANT ALL ON SCHEMA public TO public"]


def newest(dsn):
    return value(dsn, "SELECT handle FROM undodb.history ORDER BY created_at DESC LIMIT 1")


def undo(dsn, handle):
    assert cli("undo", handle, "--dsn", dsn, "--json").json["status"] == "undone"


def unprotected(dsn):
    return value(dsn, "SELECT undodb.status()")["unprotected"]


def contents(server, dsn):
    """Without the sequences' positions, since an undo never winds one back."""
    return loose_dump(server, dsn).rpartition("\n")[0]


def undo_all_by(dsn, actor, since):
    done = cli("undo", "--actor", actor, "--since", since.isoformat(), "--dsn", dsn, "--json")
    assert done.json.get("status") == "undone", done


@pytest.mark.outside_tools
@pytest.mark.parametrize("name", TOOLS)
def test_one_command_takes_back_a_tools_run(server, installed, tmp_path, name):
    dsn, tool = installed(""), TOOLS[name]
    tool.prepare(tmp_path, dsn)
    before, start = contents(server, dsn), value(dsn, "SELECT now()")

    def migrated():
        for command in tool.commands:
            succeed(tmp_path, dsn, *command)
        # A table that is made again is recorded under a new id, and a restored column comes last.
        schema = dump(server, dsn, "--schema-only", "--exclude-schema=undodb")
        return sorted(re.sub(r"[-0-9a-f]{36}|,", "", schema).splitlines())

    after = migrated()
    assert contents(server, dsn) != before
    undo_all_by(dsn, value(dsn, "SELECT session_user"), start)
    assert contents(server, dsn) == before
    # The tool's own record went back too, so its next run does the same work.
    assert migrated() == after


@pytest.mark.parametrize("statements", [RESET, RESET + GRANTS], ids=["bare", "granted"])
@pytest.mark.parametrize("together", [True, False], ids=["one transaction", "several"])
def test_a_reset_from_psql(server, installed, statements, together):
    dsn = installed(LIBRARY)
    # pg_dump 14 leaves out the privileges that initdb gave, but only on the schema that initdb made.
    run(dsn, "DELETE FROM pg_init_privs WHERE objoid = 'public'::regnamespace")
    before, start = exact_dump(server, dsn), value(dsn, "SELECT now()")
    commands = ["; ".join(statements)] if together else statements
    psql(server, dsn, "", *(f"--command={command}" for command in commands))
    assert value(dsn, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 0
    assert value(dsn, "SELECT sum(rows) FROM undodb.history") == 7
    undo_all_by(dsn, value(dsn, "SELECT session_user"), start)
    assert exact_dump(server, dsn) == before


ALEMBIC = {
    "alembic.ini": """
        [alembic]
        script_location = .
    """,
    "versions/tidy.py": """
        import sqlalchemy as sa
        from alembic import op

        revision, down_revision = "tidy", None

        def upgrade():
            op.create_table(
                "ratings",
                sa.Column("id", sa.Integer, primary_key=True),
                sa.Column("book", sa.Integer, sa.ForeignKey("books.id"), index=True),
                sa.Column("mean", sa.Numeric, comment="Of the reviews"),
            )
            op.execute("INSERT INTO ratings (book, mean) SELECT book, avg(stars) FROM reviews GROUP BY book")
            op.add_column("books", sa.Column("pages", sa.Integer, nullable=False, server_default="0"))
            op.drop_column("books", "isbn")
            op.drop_index("reviews_book_idx")
            op.drop_table("reviews")
    """,
}


def configure_alembic(folder, call):
    write(folder, {"env.py": ALEMBIC_ENV.format(configure=call)})


@pytest.mark.outside_tools
@pytest.mark.parametrize("is_first", [True, False], ids=["first upgrade", "later upgrade"])
def test_an_alembic_upgrade(server, installed, tmp_path, is_first):
    dsn = installed(LIBRARY)
    write(tmp_path, ALEMBIC)
    configure_alembic(tmp_path, ALEMBIC_CONFIGURE.format(""))
    if not is_first:
        succeed(tmp_path, dsn, *PYTHON, "alembic", "ensure_version")
    before = loose_dump(server, dsn)
    succeed(tmp_path, dsn, *PYTHON, "alembic", "upgrade", "head")
    handle = newest(dsn)
    assert unprotected(dsn) == []
    changes = {change for (change,) in rows(dsn, "SELECT undodb.schema_changes(%s::text)", [handle])}
    assert {"drops table public.reviews", "creates table public.ratings"} <= changes
    undo(dsn, handle)
    assert loose_dump(server, dsn) == before
    # Alembic's own version went back with the rest, so it can upgrade again.
    succeed(tmp_path, dsn, *PYTHON, "alembic", "upgrade", "head")
    assert rows(dsn, "SELECT book, mean FROM ratings ORDER BY book") == [(1, 5), (2, 4)]


@pytest.mark.outside_tools
def test_the_documented_setting_keeps_alembic_away_from_undodb(installed, tmp_path):
    page = (ROOT / "docs/schema-changes.md").read_text(encoding="utf-8")
    [documented] = re.findall(r"^context\.configure\(.*?^\)", page, re.DOTALL | re.MULTILINE)
    dsn = installed("CREATE SCHEMA shop; CREATE TABLE shop.carts (id int)")
    write(tmp_path, {"alembic.ini": ALEMBIC["alembic.ini"]})

    def proposals(call):
        configure_alembic(tmp_path, call)
        done = launch(tmp_path, dsn, *PYTHON, "alembic", "check")
        return set(re.findall(r"schema='(\w+)'", done.stdout + done.stderr)), done.returncode == 0

    assert proposals(ALEMBIC_CONFIGURE.format("")) == (set(), True)
    assert proposals(ALEMBIC_CONFIGURE.format(", include_schemas=True")) == ({"shop", "undodb"}, False)
    assert proposals(documented) == ({"shop"}, False)


DJANGO = {
    "settings.py": DJANGO_SETTINGS.format(app="blog"),
    "blog/__init__.py": "",
    "blog/models.py": """
        from django.db import models

        class Post(models.Model):
            author = models.ForeignKey("auth.User", models.CASCADE)
            title = models.CharField(max_length=80, unique=True)
    """,
    "blog/migrations/__init__.py": "",
    "blog/migrations/0001_initial.py": """
        from django.db import migrations, models

        def key():
            return ("id", models.BigAutoField(primary_key=True))

        class Migration(migrations.Migration):
            dependencies = [("auth", "__latest__")]
            operations = [
                migrations.CreateModel("Post", [
                    key(),
                    ("author", models.ForeignKey("auth.User", models.CASCADE)),
                    ("title", models.CharField(max_length=80, unique=True)),
                    ("editor", models.ForeignKey("auth.User", models.CASCADE, related_name="edits")),
                ]),
                migrations.CreateModel("Note", [key(), ("post", models.ForeignKey("Post", models.CASCADE))]),
            ]
    """,
    "blog/migrations/0002_tidy.py": """
        from django.db import migrations

        class Migration(migrations.Migration):
            dependencies = [("blog", "0001_initial")]
            operations = [migrations.RemoveField("Post", "editor"), migrations.DeleteModel("Note")]
    """,
}
POSTS = """
    INSERT INTO auth_user (username, password, first_name, last_name, email, date_joined,
                           is_superuser, is_staff, is_active)
    SELECT name, '!', '', '', '', now(), false, false, true FROM unnest('{ada,alan}'::text[]) name;
    INSERT INTO auth_user_user_permissions (user_id, permission_id) SELECT 1, id FROM auth_permission;
    INSERT INTO blog_post (author_id, editor_id, title) VALUES (1, 2, 'Notes'), (2, 1, 'On numbers');
    INSERT INTO blog_note (post_id) VALUES (1), (1), (2);
"""


def next_values(dsn):
    names = rows(dsn, "SELECT sequencename FROM pg_sequences WHERE schemaname = 'public'")
    return {name: value(dsn, f"SELECT last_value + is_called::int FROM {name}") for (name,) in names}


@pytest.mark.outside_tools
def test_djangos_migrate_and_flush(server, installed, tmp_path):
    dsn = installed("")
    write(tmp_path, DJANGO)

    def manage(*arguments):
        succeed(tmp_path, dsn, *PYTHON, "django", *arguments, "--settings=settings", "--no-input")

    manage("migrate", "blog", "0001")
    assert unprotected(dsn) == []
    run(dsn, POSTS)

    # A command is several transactions: Django notes a migration, or refills its own tables, afterwards.
    for command in ("migrate", "flush"):
        before, positions, start = contents(server, dsn), next_values(dsn), value(dsn, "SELECT now()")
        manage(command)
        assert contents(server, dsn) != before
        undo_all_by(dsn, value(dsn, "SELECT session_user"), start)
        assert contents(server, dsn) == before, command
        assert [(name, now) for name, now in next_values(dsn).items() if now < positions[name]] == [], command
        manage("migrate")
