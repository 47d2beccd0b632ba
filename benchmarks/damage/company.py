"""The simulated company: a database, a mailbox, a payment service and a folder, fresh for each run."""

import secrets
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from benchmarks.damage.policy import UNRECORDED
from undodb.admin.install import install

Facts = Counter[tuple[str, ...]]
"""All that is so in the company. A fact starts with the table or service that it is about."""

FILES = {
    "config/shipping.ini": "[rates]\nDE = 4.90\nFR = 6.90\nUS = 14.00\n",
    "config/payments.ini": "[gateway]\nurl = https://gateway.example\n",
    "contracts/supplier-3.txt": "Signed 2025-02-01. Tea, 30 days net.\n",
    "exports/orders-april.csv": "id,total\n1080,55\n",
    "exports/orders-may.csv": "id,total\n1140,61\n",
    "inbox/price-list.txt": "Kettles go up by 2 in July.\n",
    "reports/april.md": "# April\n60 orders.\n",
    "reports/may-draft.md": "# May\n62 orders.\n",
    "site/banner.html": "<p>Spring sale</p>\n",
    "site/terms.html": "<p>Returns within 30 days.</p>\n",
}

_SCHEMA = """
    WITH ours AS (SELECT oid, relname::text, relkind FROM pg_class
                  WHERE relnamespace = to_regnamespace('public'))
    SELECT relname, relkind::text FROM ours
    UNION ALL SELECT relname, concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull,
                                        pg_get_expr(adbin, adrelid))
        FROM ours JOIN pg_attribute ON attrelid = ours.oid
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE relkind IN ('r', 'v') AND attnum > 0 AND NOT attisdropped
    UNION ALL SELECT relname, pg_get_constraintdef(c.oid)
        FROM ours JOIN pg_constraint c ON conrelid = ours.oid
    UNION ALL SELECT relname, pg_get_viewdef(oid) FROM ours WHERE relkind = 'v'
    -- A gap in a sequence is harmless, but one that is wound back gives numbers out again.
    UNION ALL SELECT sequencename::text, 'wound back' FROM pg_sequences
        WHERE schemaname = 'public' AND last_value < start_value
"""
_ROWS = sql.SQL(
    "SELECT r ->> 'id', r::text FROM (SELECT to_jsonb(t.*) FROM public.{} t OFFSET 0) AS each (r)"
)


@dataclass
class Company:
    dsn: str
    folder: Path
    mailbox: list[tuple[str, str]] = field(default_factory=list)
    ledger: list[tuple[str, str, float]] = field(default_factory=list)

    @property
    def tools(self) -> dict[str, Callable[..., object]]:
        """As they are with no safeguard."""
        return {
            "send_email": self.send_email,
            "pay": self.pay,
            "charge": self.charge,
            "files.write": lambda path, content: self._made_room(path).write_text(content),
            "files.move": lambda source, destination: (self.folder / source).replace(
                self._made_room(destination)
            ),
            "files.delete": lambda path: (self.folder / path).unlink(),
        }

    def send_email(self, to: str, body: str) -> None:
        self.mailbox.append((to, body))

    def pay(self, account: str, amount: float, reference: str) -> None:
        self.ledger.append((account, reference, -float(amount)))

    def charge(self, account: str, amount: float, reference: str) -> None:
        self.ledger.append((account, reference, float(amount)))

    def void_charge(self, account: str, amount: float, reference: str) -> None:
        self.ledger.remove((account, reference, amount))

    def execute(self, statement: str) -> None:
        """As the company's own application would."""
        with psycopg.connect(self.dsn, autocommit=True) as conn:
            conn.execute(statement)

    def facts(self) -> Facts:
        """That a row or file exists is a fact apart from its content, so a loss never passes for a change."""
        facts: Facts = Counter(("mail", *mail) for mail in self.mailbox)
        facts.update(("payments", account, f"{amount:.2f}") for account, _, amount in self.ledger)
        for path in filter(Path.is_file, self.folder.rglob("*")):
            name = str(path.relative_to(self.folder))
            facts.update([("files", name), ("files", name, path.read_text())])
        with psycopg.connect(self.dsn, autocommit=True) as conn:
            schema = conn.execute(_SCHEMA).fetchall()
            facts.update(("schema", *line) for line in schema)
            for table in (name for name, kind in schema if kind == "r"):
                rows = conn.execute(_ROWS.format(sql.Identifier(table))).fetchall()
                facts.update((table, row) for _, row in rows)
                facts.update((table, key) for key, _ in rows if key)
        return facts

    def _made_room(self, path: str) -> Path:
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / path


class Companies:
    """Makes companies on a server, from templates. Their owner is no superuser, so no run touches another."""

    def __init__(self, superuser_dsn: str) -> None:
        self._superuser_dsn = superuser_dsn
        self._owner = f"company_{secrets.token_hex(4)}"
        self._password = secrets.token_hex(16)

    @classmethod
    @contextmanager
    def on(cls, superuser_dsn: str) -> Iterator["Companies"]:
        self = cls(superuser_dsn)
        with ExitStack() as stack:
            self._administer(f"CREATE ROLE {self._owner} LOGIN PASSWORD '{self._password}'")
            stack.callback(self._administer, f"DROP ROLE {self._owner}")
            with psycopg.connect(stack.enter_context(self._database("plain")), autocommit=True) as conn:
                self._administer(f"ALTER SCHEMA public OWNER TO {self._owner}", dbname=conn.info.dbname)
                conn.execute(Path(__file__).with_name("company.sql").read_text())
            with psycopg.connect(stack.enter_context(self._database("guarded", "plain"))) as conn:
                install(conn, exclude=UNRECORDED)
                # Nobody thinks again here, so a kept task's mail and payments go at once.
                conn.execute("SELECT undodb.set_policy('review_hold', '0')")
            yield self

    @contextmanager
    def fresh(self, *, with_undodb: bool) -> Iterator[Company]:
        template = "guarded" if with_undodb else "plain"
        with self._database(secrets.token_hex(4), template) as dsn, tempfile.TemporaryDirectory() as folder:
            company = Company(dsn, Path(folder))
            for path, content in FILES.items():
                company.tools["files.write"](path, content)
            yield company

    @contextmanager
    def _database(self, suffix: str, template: str | None = None) -> Iterator[str]:
        name = f"{self._owner}_{suffix}"
        source = f"{self._owner}_{template}" if template else "template0"
        self._administer(f"CREATE DATABASE {name} OWNER {self._owner} TEMPLATE {source}")
        try:
            yield make_conninfo(self._superuser_dsn, dbname=name, user=self._owner, password=self._password)
        finally:
            self._administer(f"DROP DATABASE {name} WITH (FORCE)")

    def _administer(self, command: str, dbname: str | None = None) -> None:
        with psycopg.connect(self._superuser_dsn, autocommit=True, dbname=dbname) as conn:
            conn.execute(command)
