"""Random schemas and random writes to them. Keys come from a small range, so that they collide often."""

from dataclasses import dataclass, field
from random import Random

import psycopg

KEYS = 7
PAYLOADS = {
    "text": ["''", "'a,b'", "'\"\\'", "'(x)'"],
    "numeric": ["1.0", "1.00", "'NaN'"],
    "float8": ["0", "'-0'", "0.1"],
    "json": ["'null'", "'{\"a\":  1}'"],
    "int[]": ["'{}'", "'[0:1]={1,NULL}'"],
    "timestamptz": ["'2024-01-01 00:00+05'", "'infinity'"],
    "bytea": ["'\\x00'", "''"],
    "point": ["'(1,2)'", "'(0,-0)'"],
}
KEY_KINDS = {
    "none": ("id int", None),
    "plain": ("id int PRIMARY KEY", "id"),
    "identity": ("id int GENERATED ALWAYS AS IDENTITY (START 100) PRIMARY KEY", "id"),
    "composite": ("id int, PRIMARY KEY (id, part)", None),
    "deferrable": ("id int PRIMARY KEY DEFERRABLE", None),
    "partitioned": ("id int PRIMARY KEY", "id"),
}
RULES = ["NO ACTION", "RESTRICT", "CASCADE", "CASCADE", "SET NULL", "SET DEFAULT"]
TRIGGERS = ["BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION touch()",
            "AFTER UPDATE OR DELETE ON {} FOR EACH ROW EXECUTE FUNCTION note()",
            "AFTER INSERT OR DELETE ON {} EXECUTE FUNCTION note()"]  # fmt: skip
SHARED = """
    CREATE SEQUENCE tags; CREATE TABLE log (line text);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS
      'BEGIN NEW.edits = NEW.edits + 1; RETURN NEW; END';
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS
      'BEGIN INSERT INTO log VALUES (TG_TABLE_NAME || TG_OP); RETURN NULL; END'
"""


@dataclass
class Table:
    """`tag` tells a row from every other, whatever becomes of its keys. A keyless table may have none."""

    name: str
    key: str
    payload: str
    has_unique: bool
    links: dict[str, tuple[str, str]] = field(default_factory=dict)  # column -> parent table and column

    @property
    def targets(self):
        return [column for column in (KEY_KINDS[self.key][1], self.has_unique and "u") if column]

    def definition(self):
        script = f"""
            CREATE TABLE {self.name} (
              part int DEFAULT 0, {KEY_KINDS[self.key][0]}, u int {"UNIQUE" * self.has_unique},
              v {self.payload}, edits int DEFAULT 0, twice int GENERATED ALWAYS AS (u * 2) STORED,
              tag int {"DEFAULT nextval('tags')" * bool(self.targets)})"""
        if self.key == "partitioned":
            script += f""" PARTITION BY RANGE (id);
                CREATE TABLE {self.name}_low PARTITION OF {self.name} FOR VALUES FROM (MINVALUE) TO (4);
                CREATE TABLE {self.name}_high PARTITION OF {self.name} DEFAULT"""
        return script


class Schema:
    def __init__(self, random: Random, owners=()):
        self.random = random
        self.tables = [self._table(f"t{n}") for n in range(random.randint(1, 4))]
        steps = [SHARED, *(table.definition() for table in self.tables)]
        for table in self.tables:
            steps += [self._link(table, f"r{n}") for n in range(random.randint(0, 2))]
            steps += [
                f"CREATE TRIGGER code{n} {trigger.format(table.name)}"
                for n, trigger in enumerate(TRIGGERS)
                if random.random() < 0.2
            ]
            if owners and table.key != "partitioned":
                steps.append(f"ALTER TABLE {table.name} OWNER TO {random.choice(owners)}")
        self.script = ";\n".join(filter(None, steps))

    def _table(self, name):
        key = self.random.choice([*KEY_KINDS, "plain", "plain"])
        has_unique = key != "partitioned" and self.random.random() < 0.6
        return Table(name, key, self.random.choice(list(PAYLOADS)), has_unique)

    def _link(self, table, column):
        choice = self.random.choice
        targets = [(parent.name, target) for parent in self.tables for target in parent.targets]
        if not targets:
            return None
        parent, target = table.links[column] = choice(targets)
        return (
            f"ALTER TABLE {table.name} ADD {column} int REFERENCES {parent} ({target}) "
            f"ON DELETE {choice(RULES)} ON UPDATE {choice(RULES)} "
            + choice(["", "", "DEFERRABLE", "DEFERRABLE INITIALLY DEFERRED"])
        )

    def _value(self, table, column):
        if column == "v":
            return self.random.choice([*PAYLOADS[table.payload], "NULL"])
        if column == "id" and table.key == "identity":
            return "DEFAULT"
        if column in table.links:
            parent, target = table.links[column]
            return f"(SELECT {target} FROM {parent} ORDER BY 1 OFFSET {self.random.randrange(4)} LIMIT 1)"
        return str(self.random.randrange(KEYS)) if column == "id" or self.random.random() < 0.8 else "NULL"

    def insert(self, table):
        columns = ["id", "u", "v", *table.links]
        values = ", ".join(self._value(table, column) for column in columns)
        return f"INSERT INTO {table.name} ({', '.join(columns)}) VALUES ({values})"

    def statement(self):
        choice, number = self.random.choice, self.random.randrange(KEYS)
        table = choice(self.tables)
        column, key = choice(["id", "u", "v", "v", *table.links]), choice(["id", "u"])
        where = choice(
            [f"id % {KEYS} = {number}", f"u = {number}", f"id % 2 = {number % 2}", f"u > {number}"]
        )
        update = f"UPDATE {table.name} SET"
        assignment = f"{update} {column} = {self._value(table, column)} WHERE {where}"
        common = [
            self.insert(table),
            f"{self.insert(table)} ON CONFLICT (id) DO UPDATE SET v = EXCLUDED.v",
            assignment,
            assignment,
            f"DELETE FROM {table.name} WHERE {where}",
            f"DELETE FROM {table.name} WHERE id = {number}; {self.insert(table)}",
            f"{update} {key} = {key} + 1000; {update} {key} = {key} - {choice([999, 1001])}",
            f"{update} {key} = {key} + 1000; {update} {key} = {1000 + KEYS} - {key}",
        ]
        return f"TRUNCATE {table.name} CASCADE" if self.random.random() < 0.03 else choice(common)

    def fill(self, conn):
        for _ in range(7):
            for table in self.tables:
                _attempt(conn, self.insert(table))

    def write(self, conn, most):
        """Commit some random statements as one action. Returns its handle, or None if that failed."""
        try:
            with conn.transaction():
                [handle] = conn.execute("SELECT undodb.begin_action()").fetchone()
                for _ in range(self.random.randint(1, most)):
                    _attempt(conn, self.statement())
        except psycopg.IntegrityError:
            return None
        return handle

    def parents(self, conn):
        """For each reference, as (table, child's image, column), the tag of the row that it means."""
        return {
            (f"public.{name}", image, column): tag
            for table in self.tables
            for column, (parent, target) in table.links.items()
            for name, image, tag in conn.execute(
                f"SELECT c.tableoid::regclass::text, c::text, p.tag FROM {table.name} c"
                f" JOIN {parent} p ON p.{target} = c.{column}"
            )
        }


_REJECTIONS = (
    psycopg.IntegrityError,
    psycopg.errors.GeneratedAlways,
    psycopg.errors.InvalidColumnReference,  # ON CONFLICT with no such key
    psycopg.errors.ObjectNotInPrerequisiteState,  # or with a deferrable one
    psycopg.errors.ObjectInUse,  # TRUNCATE with checks pending
    psycopg.errors.FeatureNotSupported,
    psycopg.errors.TriggeredDataChangeViolation,
)


def _attempt(conn, statement):
    try:
        with conn.transaction():
            conn.execute(statement)
    except _REJECTIONS:
        pass
