"""Small projects for real migration tools. Each finds its database in DATABASE_URL or libpq's variables."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from psycopg.conninfo import conninfo_to_dict

from tests.support.harness import lacks, run

SCHEMA = """
    CREATE TYPE plan AS ENUM ('free', 'pro');
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
      AS $$ BEGIN NEW.updated_at = now(); RETURN NEW; END $$;
    CREATE TABLE account (id serial PRIMARY KEY, owner text, plan plan NOT NULL DEFAULT 'free',
                          balance numeric(8, 2), phone text, updated_at timestamptz);
    CREATE TABLE purchase (id serial PRIMARY KEY, account int REFERENCES account, note text);
    CREATE INDEX by_account ON purchase (account);
    CREATE TRIGGER touch BEFORE UPDATE ON account FOR EACH ROW EXECUTE FUNCTION touch();
    ALTER TABLE account ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON account USING (owner = current_user);
    GRANT SELECT ON account TO PUBLIC;
"""
ROWS = """
    INSERT INTO account (owner, plan, balance, phone)
    VALUES ('a', 'pro', 1.55, '555'), ('b', 'free', 2.45, NULL);
    INSERT INTO purchase (account, note) VALUES (1, 'first'), (2, 'second');
"""
PYTHON = (sys.executable, "-m")


@dataclass(frozen=True)
class Tool:
    files: dict[str, str]
    commands: tuple[tuple[str, ...], ...]
    """The run that is to be undone."""
    first_run: tuple[str, ...] = ()
    """Makes SCHEMA, for a tool that keeps its own record of that."""
    packages: tuple[str, ...] = ()

    def prepare(self, folder, dsn):
        """Write the project, and bring the database to the state that `commands` start from."""
        write(folder, self.files)
        if self.packages:
            (folder / "node_modules").symlink_to(node_modules(*self.packages))
        if self.first_run:
            succeed(folder, dsn, *self.first_run)
        else:
            run(dsn, SCHEMA)
        run(dsn, ROWS)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text), encoding="utf-8")


def node_modules(*packages):
    """Installed once for all runs."""
    if not (shutil.which("npm") and shutil.which("node")):
        lacks("node and npm are not installed")
    name = hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"undodb-npm-{os.getuid()}-{name}")
    if not folder.exists():
        with tempfile.TemporaryDirectory() as scratch:
            fresh = Path(scratch, "project")
            options = ("--prefix", fresh, "--no-package-lock", "--no-audit", "--no-fund", "--silent")
            subprocess.run(["npm", "install", *options, *packages], check=True, timeout=600)
            with suppress(OSError):  # Another test process was faster.
                fresh.rename(folder)
    return folder / "node_modules"


def launch(folder, dsn, *command):
    given = conninfo_to_dict(dsn)
    variables = {"dbname": "PGDATABASE", "host": "PGHOST", "port": "PGPORT", "user": "PGUSER"}
    environment = os.environ | {variable: given[name] for name, variable in variables.items()}
    environment["DATABASE_URL"] = "postgresql://{user}@{host}:{port}/{dbname}".format_map(given)
    return subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )


def succeed(folder, dsn, *command):
    done = launch(folder, dsn, *command)
    # drizzle-kit prints a failed statement, and exits with 0.
    assert (done.returncode, "error" in done.stderr.lower()) == (0, False), done.stdout + done.stderr
    return done


# The model knows no policy, so a push also switches row security off.
DRIZZLE = Tool(
    {
        "drizzle.config.ts": """
            export default {
              dialect: "postgresql",
              schema: "./schema.ts",
              dbCredentials: { url: process.env.DATABASE_URL },
            };
        """,
        "schema.ts": """
            import { index, integer, pgEnum, pgTable, serial, text, timestamp } from "drizzle-orm/pg-core";

            export const plan = pgEnum("plan", ["free", "pro", "team"]);
            export const account = pgTable("account", {
              id: serial("id").primaryKey(),
              owner: text("owner").notNull(),
              plan: plan("plan").notNull().default("pro"),
              balance: integer("balance"),
              updatedAt: timestamp("updated_at", { withTimezone: true }),
            }, (table) => [index("by_owner").on(table.owner)]);
        """,
    },
    commands=(("node_modules/.bin/drizzle-kit", "push", "--force"),),
    packages=("drizzle-kit@0.31", "drizzle-orm@0.45", "pg@8"),
)

KNEX = Tool(
    {
        "knexfile.js": 'module.exports = { client: "pg", connection: process.env.DATABASE_URL };',
        "migrations/1_reshape.js": """
            exports.up = async (knex) => {
              await knex.schema.alterTable("account", (table) => {
                table.dropColumn("phone");
                table.integer("balance").alter();
                table.enu("size", ["s", "m"], { useNative: true, enumName: "size" }).defaultTo("s");
              });
              await knex("account").where("owner", "a").update({ size: "m" });
              await knex.raw("DROP TRIGGER touch ON account");
            };
            exports.down = async () => {};
        """,
        "migrations/2_replace.js": """
            exports.config = { transaction: false };
            exports.up = async (knex) => {
              await knex.schema.dropTable("purchase");
              await knex.schema.createTable("purchase", (table) => {
                table.increments();
                table.integer("account").references("account.id").index();
                table.comment("Made again");
              });
              await knex.raw("ALTER TYPE plan ADD VALUE 'team'");
              await knex.raw("GRANT SELECT ON purchase TO PUBLIC");
              await knex.raw("DROP POLICY own ON account");
            };
            exports.down = async () => {};
        """,
    },
    commands=(("node_modules/.bin/knex", "migrate:latest"),),
    packages=("knex@3", "pg@8"),
)

ALEMBIC_ENV = """
import sqlalchemy as sa
from alembic import context

with sa.create_engine("postgresql+psycopg://").connect() as connection:
    metadata = sa.MetaData()
    {configure}
    with context.begin_transaction():
        context.run_migrations()
"""
ALEMBIC_CONFIGURE = "context.configure(connection=connection, target_metadata=metadata{})"
ALEMBIC = Tool(
    {
        "alembic.ini": "[alembic]\nscript_location = .",
        "env.py": ALEMBIC_ENV.format(configure=ALEMBIC_CONFIGURE.format("")),
        "versions/shop.py": f"""
            import sqlalchemy as sa
            from alembic import op

            revision, down_revision = "shop", None

            def upgrade():
                op.execute({SCHEMA!r})

            def downgrade():
                op.drop_index("by_account")
                op.drop_table("purchase")
                op.execute("DROP POLICY own ON account")
                op.drop_table("account")
                op.execute("DROP FUNCTION touch")
                sa.Enum(name="plan").drop(op.get_bind())
        """,
        "versions/notes.py": """
            import sqlalchemy as sa
            from alembic import op

            revision, down_revision = "notes", "shop"

            def upgrade():
                op.add_column("account", sa.Column("note", sa.Text, server_default="", comment="Free text"))
                op.alter_column("account", "balance", type_=sa.Numeric(10, 3))

            def downgrade():
                op.alter_column("account", "balance", type_=sa.Integer)
                op.drop_column("account", "note")
        """,
    },
    first_run=(*PYTHON, "alembic", "upgrade", "head"),
    commands=((*PYTHON, "alembic", "downgrade", "base"), (*PYTHON, "alembic", "upgrade", "head")),
)

DJANGO_SETTINGS = """
    import os

    SECRET_KEY = "test"
    INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth", "{app}"]
    DATABASES = {{"default": {{"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}}}}
    DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
"""
DJANGO_MIGRATE = (*PYTHON, "django", "migrate", "--settings=settings", "--no-input")
DJANGO = Tool(
    {
        "settings.py": DJANGO_SETTINGS.format(app="shop"),
        "shop/__init__.py": "",
        "shop/migrations/__init__.py": "",
        "shop/migrations/0001_initial.py": f"""
            from django.db import migrations, models

            class Migration(migrations.Migration):
                operations = [migrations.RunSQL([{SCHEMA!r}], state_operations=[
                    migrations.CreateModel("Account", options={{"db_table": "account"}}, fields=[
                        ("id", models.AutoField(primary_key=True)),
                        ("balance", models.DecimalField(max_digits=8, decimal_places=2, null=True)),
                        ("phone", models.TextField(null=True)),
                    ]),
                ])]
        """,
        "shop/migrations/0002_reshape.py": """
            from django.db import migrations, models

            class Migration(migrations.Migration):
                dependencies = [("shop", "0001_initial"), ("auth", "__latest__")]
                operations = [
                    migrations.RemoveField("Account", "phone"),
                    migrations.AlterField("Account", "balance", models.IntegerField(null=True)),
                    migrations.AddField("Account", "user",
                                        models.ForeignKey("auth.User", models.CASCADE, null=True)),
                    migrations.RunSQL([
                        "ALTER TYPE plan RENAME VALUE 'pro' TO 'plus'",
                        "CREATE OR REPLACE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql "
                        "AS 'BEGIN RETURN NEW; END'",
                        "ALTER POLICY own ON account USING (owner = current_user AND balance > 0)",
                        "REVOKE SELECT ON account FROM PUBLIC",
                    ]),
                ]
        """,
    },
    first_run=(*DJANGO_MIGRATE, "shop", "0001"),
    commands=(DJANGO_MIGRATE,),
)

TOOLS = {"drizzle-kit": DRIZZLE, "knex": KNEX, "alembic": ALEMBIC, "django": DJANGO}
