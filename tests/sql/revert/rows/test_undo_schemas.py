"""The undo and its redo on many kinds of schema. cases/undo_schemas.toml says how a case is run."""

import tomllib

import pytest

from tests.support.harness import act, connect, rows, run, snapshot, undo
from tests.support.paths import CASES_FOLDER
from tests.support.sessions import sessions
from tests.support.undo_support import act_on, contents, refused, switches, undo_on

CASES = tomllib.loads((CASES_FOLDER / "undo_schemas.toml").read_text(encoding="utf-8"))
WITH_ROLES = {name: case for name, case in CASES.items() if case.get("either_installer")}
PLAIN = {name: case for name, case in CASES.items() if name not in WITH_ROLES}

# Values that are easily lost on the way through text.
TYPES = {
    "bool": ["true", "false"],
    '"char"': ["a", "", "\\351"],
    "int2": ["-32768"],
    "int8": ["-9223372036854775808"],
    "numeric": ["1.10", "NaN", "-Infinity", "1e-40"],
    "numeric(6,2)": ["1.5"],
    "float4": ["-0", "1e-45", "NaN", "0.1"],
    "float8": ["-0", "5e-324", "Infinity", "0.30000000000000004"],
    "money": ["-92233720368547758.08", "1234.5"],
    "text": ["", " ", '"', "\\", "(a,b)", "NULL", "line\nbreak", "größe 🙂", "'", '""', "a\\\\"],
    "varchar(5)": ["ab  "],
    "char(4)": ["a", ""],
    "name": ["a b"],
    "bytea": ["\\x00ff5c22", ""],
    "date": ["0044-03-15 BC", "infinity", "12345-01-02"],
    "time": ["24:00:00", "01:02:03.000004"],
    "timetz": ["01:02:03+05:45"],
    "timestamp": ["2024-02-03 04:05:06.000007", "-infinity"],
    "timestamptz": ["1890-01-01 00:00 Europe/Amsterdam", "2024-10-27 02:30+02"],
    "interval": ["1 mon -1 day 00:00:00.000001", "24 hours", "-178000000 years"],
    "interval year": ["3"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "json": ['{"a":1,  "a":"\\u0000"}', "null"],
    "jsonb": ["null", '{"a": 1.10}', '""'],
    "jsonpath": ['$.a[*] ? (@ > 1 && @ like_regex "\\\\d")'],
    "xml": ["<a b='c'/>", "text <b/> more", ""],
    "inet": ["10.0.0.1/8", "::ffff:1.2.3.4"],
    "cidr": ["10/8"],
    "macaddr8": ["08:00:2b:01:02:03"],
    "bit(3)": ["101"],
    "varbit": ["", "0"],
    "point": ["(-0,1e-300)"],
    "line": ["{1,-1,0}"],
    "lseg": ["[(0,0),(1,1)]"],
    "box": ["(1,1),(0,0)"],
    "box[]": ["{(1,1),(0,0);(2,2),(0,0)}"],
    "path": ["[(0,0),(1,1)]", "((0,0),(1,1))"],
    "polygon": ["((0,0),(1,1),(1,0))"],
    "circle": ["<(0,0),1>"],
    "tsvector": ["'a b':1A 'it''s'", ""],
    "tsquery": ["a <2> !b:*"],
    "int4range": ["empty", "(,)"],
    "tstzrange": ['["2024-01-01 00:00+03",infinity]'],
    "nummultirange": ["{}", "{[1.0,2.00),(3,)}"],
    "int[]": ["{}", "[-1:0][2:3]={{1,NULL},{3,4}}"],
    "text[]": ['{"NULL",NULL,"","\\""}'],
    "oid": ["4294967295"],
    "regclass": ["pg_class", "probe"],
    "regtype[]": ["{mood,int4}"],
    "regconfig": ["english"],
    "pg_lsn": ["16/B374D848"],
    "xid8": ["7"],
    "tid": ["(1,2)"],
    "pg_snapshot": ["10:20:10,14"],
    "int2vector": ["1 2"],
    "mood": ["so, so", ""],
    "mood[]": ['{"so, so"}'],
    "pair": ["(,)", '(1,"")'],
    "pair[]": ['{"(,)",NULL}'],
    "positive": ["1"],
    "positive[]": ["{1,2}"],
    "boxed_pair": ["(,)"],
    "citext": ["MiXed"],
    "hstore": ['a=>NULL, "b c"=>""'],
    "ltree": ["a.b", ""],
}
USER_TYPES = """
    CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE EXTENSION ltree;
    CREATE TYPE mood AS ENUM ('so, so', ''); CREATE TYPE pair AS (n int, s text);
    CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE DOMAIN boxed_pair AS pair; CREATE TABLE probe ()
"""


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""], ids=["keyed", "keyless"])
@pytest.mark.parametrize("on_conflict", ["fail", "merge"])
def test_every_type_comes_back(lab, key, on_conflict):
    names = [f"c{n}" for n in range(len(TYPES))]
    columns = ", ".join(f"{name} {kind}" for name, kind in zip(names, TYPES, strict=True))
    dsn = lab.build(f"{USER_TYPES}; CREATE TABLE t (id int {key}, {columns})")
    with connect(dsn) as conn:
        for n in range(max(map(len, TYPES.values())) + 1):
            values = [samples[n] if n < len(samples) else None for samples in TYPES.values()]
            conn.execute(f"INSERT INTO t VALUES (%s{', %s' * len(values)})", [n, *values])
        before = contents(conn)
        emptied = ", ".join(f"{name} = NULL" for name in names)
        for action in (f"UPDATE t SET {emptied}", "UPDATE t SET id = -id", "DELETE FROM t", "TRUNCATE t"):
            handle = act_on(conn, action)
            after = contents(conn)
            redo = undo_on(conn, handle, on_conflict)["handle"]
            assert contents(conn) == before
            again = undo_on(conn, redo, on_conflict)["handle"]
            assert contents(conn) == after
            undo_on(conn, again)


def check(lab, case):
    if lab.version < case.get("since", 0):
        pytest.skip(f"needs Postgres {case['since']}")
    later = lab.named(case.get("later", ""))
    conflict = case.get("conflict")
    dsn = lab.build(case["setup"])
    with sessions.borrow(lab.admin) as watcher, sessions.borrow(dsn) as conn:
        with watcher.transaction(force_rollback=True):
            watcher.execute("" if conflict else later)
            expected = contents(watcher)
        handle = act(dsn, lab.named(case["action"]))
        conn.execute(later)
        found, state = contents(watcher), switches(watcher)
        assert found != expected

        if conflict:
            with refused("UD001", conflict):
                undo_on(conn, handle)
            assert contents(watcher) == found
        else:
            redo = undo_on(conn, handle)["handle"]
            assert contents(watcher) == expected
            again = undo_on(conn, redo)["handle"]
            assert contents(watcher) == found
            undo_on(conn, again, "merge")
            assert contents(watcher) == expected
        assert switches(watcher) == state
        conn.execute(lab.named(case.get("then", "")))


@pytest.mark.parametrize("case", PLAIN.values(), ids=PLAIN)
def test_schema(lab, case):
    check(lab, case)


@pytest.mark.parametrize("case", WITH_ROLES.values(), ids=WITH_ROLES)
def test_schema_under_either_installer(either_lab, case):
    check(either_lab, case)


def test_copy(lab):
    dsn = lab.build("CREATE TABLE t (n int, s text); INSERT INTO t VALUES (1, 'x')")
    before = snapshot(dsn)
    with connect(dsn) as conn, conn.transaction():
        with conn.cursor().copy("COPY t FROM STDIN") as copy:
            for n in range(4500):
                copy.write_row((n % 3, "x"))
        [handle] = conn.execute("SELECT undodb.current_handle()").fetchone()
    assert undo(dsn, handle)["rows"] == 4500
    assert snapshot(dsn) == before


def test_a_trigger_can_be_kept_firing(either_lab):
    dsn = either_lab.build("""
        CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE audit (op text);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
          'BEGIN INSERT INTO audit VALUES (TG_NAME || TG_OP); RETURN NULL; END';
        CREATE TRIGGER kept AFTER INSERT OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION note();
        CREATE TRIGGER other AFTER DELETE ON t FOR EACH ROW EXECUTE FUNCTION note()""")
    run(dsn, "SELECT undodb.untrack('audit'), undodb.allow('table', 'audit')")
    run(dsn, "SELECT undodb.allow('trigger', 'public.t.kept')")
    undo(dsn, act(dsn, "INSERT INTO t VALUES (1)"))
    assert snapshot(dsn) == {"public.t": [], "public.audit": ["(keptDELETE)", "(keptINSERT)"]}


def test_a_kept_trigger_that_alters_the_row_is_a_conflict(lab):
    dsn = lab.build("""
        CREATE TABLE t (id int PRIMARY KEY, edits int); INSERT INTO t VALUES (1, 0);
        CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql AS
          'BEGIN NEW.edits = NEW.edits + 1; RETURN NEW; END';
        CREATE TRIGGER bump BEFORE INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION bump()""")
    run(dsn, "SELECT undodb.allow('trigger', 'public.t.bump')")
    handle = act(dsn, "UPDATE t SET id = 1")
    with refused("UD001", "exactly"):
        undo(dsn, handle)
    assert rows(dsn, "TABLE t") == [(1, 1)]


@pytest.mark.parametrize("rule", ["CASCADE", "SET NULL"])
def test_no_cascade_reaches_an_untracked_table(lab, rule):
    dsn = lab.build(
        f"CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE c (id int REFERENCES t ON DELETE {rule})"
    )
    handle = act(dsn, "INSERT INTO t VALUES (1)")
    run(dsn, "SELECT undodb.untrack('c'); INSERT INTO c VALUES (1)")
    with refused("UD001", "public.c refers"):
        undo(dsn, handle)
    assert rows(dsn, "TABLE c") == [(1,)]
