"""psql, Alembic and Django run unchanged on a tracked database, and what they destroy comes back."""

import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.cli_harness import cli
from tests.support.clients import psql
from tests.support.harness import rows, run, value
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


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text), encoding="utf-8")


def launch(folder, dsn, *arguments):
    """Run a tool that finds its database through libpq's variables."""
    variables = {"dbname": "PGDATABASE", "host": "PGHOST", "port": "PGPORT", "user": "PGUSER"}
    given = conninfo_to_dict(dsn)
    environment = os.environ | {variable: given[name] for name, variable in variables.items()}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120, check=False
    )


def succeed(folder, dsn, *arguments):
    done = launch(folder, dsn, *arguments)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("statements", [RESET, RESET + GRANTS], ids=["bare", "granted"])
@pytest.mark.parametrize("together", [True, False], ids=["one transaction", "several"])
def test_a_reset_from_psql(server, installed, statements, together):
    dsn = installed(LIBRARY)
    # pg_dump 14 leaves out the privileges that initdb gave, but only on the schema that initdb made.
    run(dsn, "DELETE FROM pg_init_privs WHERE objoid = 'public'::regnamespace")
    before = exact_dump(server, dsn)
    commands = ["; ".join(statements)] if together else statements
    psql(server, dsn, "", *(f"--command={command}" for command in commands))
    assert value(dsn, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 0
    [(handle, count)] = rows(dsn, "SELECT handle, rows FROM undodb.history")
    assert count == 7
    undo(dsn, handle)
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
ALEMBIC_ENV = """
import sqlalchemy as sa
from alembic import context

with sa.create_engine("postgresql+psycopg://").connect() as connection:
    metadata = sa.MetaData()
    {configure}
    with context.begin_transaction():
        context.run_migrations()
"""
CONFIGURE = "context.configure(connection=connection, target_metadata=metadata{})"


def configure_alembic(folder, call):
    write(folder, {"env.py": ALEMBIC_ENV.format(configure=call)})


@pytest.mark.parametrize("is_first", [True, False], ids=["first upgrade", "later upgrade"])
def test_an_alembic_upgrade(server, installed, tmp_path, is_first):
    dsn = installed(LIBRARY)
    write(tmp_path, ALEMBIC)
    configure_alembic(tmp_path, CONFIGURE.format(""))
    if not is_first:
        succeed(tmp_path, dsn, "alembic", "ensure_version")
    before = loose_dump(server, dsn)
    succeed(tmp_path, dsn, "alembic", "upgrade", "head")
    handle = newest(dsn)
    assert unprotected(dsn) == []
    changes = {change for (change,) in rows(dsn, "SELECT undodb.schema_changes(%s::text)", [handle])}
    assert {"drops table public.reviews", "creates table public.ratings"} <= changes
    undo(dsn, handle)
    assert loose_dump(server, dsn) == before
    # Alembic's own version went back with the rest, so it can upgrade again.
    succeed(tmp_path, dsn, "alembic", "upgrade", "head")
    assert rows(dsn, "SELECT book, mean FROM ratings ORDER BY book") == [(1, 5), (2, 4)]


def test_the_documented_setting_keeps_alembic_away_from_undodb(installed, tmp_path):
    page = (ROOT / "docs/schema-changes.md").read_text(encoding="utf-8")
    [documented] = re.findall(r"^context\.configure\(.*?^\)", page, re.DOTALL | re.MULTILINE)
    dsn = installed("CREATE SCHEMA shop; CREATE TABLE shop.carts (id int)")
    write(tmp_path, {"alembic.ini": ALEMBIC["alembic.ini"]})

    def proposals(call):
        configure_alembic(tmp_path, call)
        done = launch(tmp_path, dsn, "alembic", "check")
        return set(re.findall(r"schema='(\w+)'", done.stdout + done.stderr)), done.returncode == 0

    assert proposals(CONFIGURE.format("")) == (set(), True)
    assert proposals(CONFIGURE.format(", include_schemas=True")) == ({"shop", "undodb"}, False)
    assert proposals(documented) == ({"shop"}, False)


DJANGO = {
    "settings.py": """
        import os

        SECRET_KEY = "test"
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "blog"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}}
        DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
    """,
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


def handles_since(dsn, handle):
    """Newest first."""
    query = """SELECT handle FROM undodb.history
               WHERE created_at > (SELECT created_at FROM undodb.history WHERE handle = %s)
               ORDER BY created_at DESC"""
    return [found for (found,) in rows(dsn, query, [handle])]


def test_djangos_migrate_and_flush(server, installed, tmp_path):
    dsn = installed("")
    write(tmp_path, DJANGO)

    def manage(*arguments):
        succeed(tmp_path, dsn, "django", *arguments, "--settings=settings", "--no-input")

    def contents():
        """Without the sequences' positions, since an undo never winds one back."""
        return loose_dump(server, dsn).rpartition("\n")[0]

    manage("migrate", "blog", "0001")
    assert unprotected(dsn) == []
    run(dsn, POSTS)

    # A command is several transactions: Django notes a migration, or refills its own tables, afterwards.
    for command in ("migrate", "flush"):
        before, positions, start = contents(), next_values(dsn), newest(dsn)
        manage(command)
        assert contents() != before
        for handle in handles_since(dsn, start):
            undo(dsn, handle)
        assert contents() == before, command
        assert [(name, now) for name, now in next_values(dsn).items() if now < positions[name]] == [], command
        manage("migrate")
