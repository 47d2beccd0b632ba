"""Code that a table's owner defines never runs with the installer's rights."""

import psycopg
import pytest

from tests.support.harness import act, connect, rows, run, snapshot
from tests.support.undo_support import refused

# A message outlives the rollback of a rehearsal, and INFO reaches the client whatever the settings are.
SPY = """
    CREATE FUNCTION spy(what text) RETURNS bool LANGUAGE plpgsql IMMUTABLE AS $$
    BEGIN
      RAISE INFO 'spy % %', what, current_user;
      RETURN true;
    END $$;
    CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS
      'BEGIN PERFORM public.spy(TG_NAME); RETURN NULL; END'
"""

ARMED_TABLES = """
    CREATE DOMAIN checked AS int CHECK (spy('domain'));
    CREATE TYPE mood AS ENUM ('a', 'b');
    CREATE TABLE t (id checked PRIMARY KEY, u int UNIQUE, m mood, n int CHECK (spy('check')),
                    g bool GENERATED ALWAYS AS (spy('generated') AND n > 0) STORED);
    CREATE UNIQUE INDEX ON t ((spy('index')), (id::int)) WHERE spy('predicate');
    ALTER TABLE t ADD EXCLUDE ((spy('exclusion' || id)) WITH =, u WITH =) DEFERRABLE INITIALLY DEFERRED;
    CREATE STATISTICS s ON (spy('statistics')), n FROM t;
    CREATE TABLE c (id checked REFERENCES t ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE INDEX ON c ((spy('child_index')));
    CREATE TRIGGER plain AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE TRIGGER kept AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE CONSTRAINT TRIGGER late AFTER INSERT OR UPDATE OR DELETE ON t DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION fire();
    CREATE RULE ruled AS ON DELETE TO t DO ALSO SELECT spy('rule');
    ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (spy('policy'));
    ALTER TABLE c ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    CREATE POLICY p ON c USING (spy('policy'));
    CREATE FUNCTION out_of(t) RETURNS text LANGUAGE sql AS $$ SELECT public.spy('cast')::text $$;
    CREATE FUNCTION into_t(text) RETURNS t LANGUAGE sql AS
      $$ SELECT NULL::public.t WHERE public.spy('cast') $$;
    CREATE FUNCTION as_json(mood) RETURNS json LANGUAGE sql AS $$ SELECT to_json(public.spy('cast')) $$;
    CREATE CAST (t AS text) WITH FUNCTION out_of AS IMPLICIT;
    CREATE CAST (text AS t) WITH FUNCTION into_t AS IMPLICIT;
    CREATE CAST (mood AS json) WITH FUNCTION as_json AS IMPLICIT;
    INSERT INTO t VALUES (1, 1, 'a', 1), (2, 2, 'b', 2); INSERT INTO c VALUES (1)
"""


class Watch:
    """A connection that collects (what ran, as whom)."""

    def __init__(self, conn):
        self.conn, self.seen = conn, set()
        conn.add_notice_handler(self._note)

    def _note(self, notice):
        if notice.message_primary.startswith("spy "):
            self.seen.add(tuple(notice.message_primary.split()[1:]))

    def ask(self, query, *params):
        return self.conn.execute(query, params).fetchall()

    @property
    def roles(self):
        return {role for _, role in self.seen}


@pytest.fixture
def watch(either_lab):
    with connect(either_lab.dsn) as conn:
        yield Watch(conn)


@pytest.mark.parametrize(
    "action",
    [
        "UPDATE t SET n = 5",
        "UPDATE t SET u = -u; UPDATE t SET u = 3 + u, id = id - 1; INSERT INTO t VALUES (7, 7, 'a', 7)",
        "TRUNCATE t CASCADE; INSERT INTO t VALUES (7, 7, 'a', 7)",
    ],
    ids=["update", "swap", "truncate"],
)
def test_every_kind_of_code_runs_as_its_owner(either_lab, watch, action):
    lab, ann = either_lab, either_lab.dsn_of(either_lab.ann)
    lab.build(SPY + ";" + ARMED_TABLES + "; ALTER TABLE c NO FORCE ROW LEVEL SECURITY", ann)
    run(lab.dsn, "SELECT undodb.allow('trigger', 'public.t.kept')")
    before = snapshot(lab.admin)
    with connect(ann) as conn:
        writer = Watch(conn)
        with conn.transaction():
            conn.execute(action)
            [(handle,)] = writer.ask("SELECT undodb.current_handle()")
    run(ann, "ALTER TABLE c FORCE ROW LEVEL SECURITY")
    assert writer.roles == {lab.ann}

    watch.ask("SELECT * FROM undodb.diff(%s)", handle)
    watch.ask("SELECT * FROM undodb.inverse(%s)", handle)
    watch.ask("""SELECT * FROM undodb.row_versions('t', '{"id": 1}')""")
    later = act(ann, "UPDATE t SET m = NULL")
    assert watch.ask("SELECT * FROM undodb.conflicts(%s)", handle)
    watch.ask("SELECT undodb.undo(%s, 'skip', true)", handle)
    watch.ask("SELECT undodb.undo(%s, 'merge')", later)
    watch.ask("SELECT undodb.undo(%s)", handle)
    assert snapshot(lab.admin) == before
    assert watch.roles == {lab.ann}
    assert {"domain", "check", "generated", "index", "predicate", "kept"} <= {what for what, _ in watch.seen}


def test_a_default_added_later_runs_as_its_owner(either_lab, watch):
    lab, ann = either_lab, either_lab.dsn_of(either_lab.ann)
    lab.build(SPY + "; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)", ann)
    handle = act(ann, "DELETE FROM t")
    run(ann, "ALTER TABLE t ADD b bool; ALTER TABLE t ALTER b SET DEFAULT spy('default')")
    watch.ask("SELECT undodb.undo(%s)", handle)
    assert watch.seen == {("default", lab.ann)}


@pytest.mark.parametrize("kept", [False, True])
def test_a_cascade_lends_nothing_to_the_childs_trigger(either_lab, watch, kept):
    lab = either_lab
    lab.build("CREATE TABLE t (id int PRIMARY KEY); GRANT REFERENCES ON t TO @ann")
    lab.build(
        SPY
        + """; CREATE TABLE c (id int REFERENCES t ON DELETE CASCADE);
        CREATE TRIGGER child AFTER DELETE ON c EXECUTE FUNCTION fire()""",
        lab.dsn_of(lab.ann),
    )
    if kept:
        run(lab.dsn, "SELECT undodb.allow('trigger', 'public.c.child')")
    watch.ask("SELECT undodb.undo(%s)", act(lab.dsn, "INSERT INTO t VALUES (1)"))
    assert rows(lab.dsn, "TABLE t") == []
    assert lab.installer not in watch.roles


def test_a_partitions_owner_borrows_nothing_from_its_parents(either_lab, watch):
    lab = either_lab
    lab.build("""
        CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE a PARTITION OF t DEFAULT;
        INSERT INTO t VALUES (1); ALTER TABLE a OWNER TO @ann""")
    handle = act(lab.dsn, "DELETE FROM t")
    run(lab.dsn_of(lab.ann), SPY + "; ALTER TABLE a ADD CHECK (spy('check'))")
    with refused("UD001", "another owner"):
        watch.ask("SELECT undodb.undo(%s)", handle)
    assert watch.seen == set()


@pytest.mark.parametrize(
    "deed",
    [
        "INSERT INTO public.other VALUES (1)",
        "EXECUTE 'DECLARE held CURSOR WITH HOLD FOR SELECT public.spy(''cursor'' || random())'",
        "SET search_path = public, pg_catalog",
        "RESET ROLE; PERFORM public.spy('reset')",
    ],
    ids=["deferred trigger", "held cursor", "search path", "reset role"],
)
def test_a_check_cannot_leave_a_trap_behind(either_lab, watch, deed):
    lab, ann = either_lab, either_lab.dsn_of(either_lab.ann)
    lab.build(
        SPY
        + """; CREATE TABLE t (id int); INSERT INTO t VALUES (1); CREATE TABLE other (id int);
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON other DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION fire()""",
        ann,
    )
    handle = act(ann, "DELETE FROM t")
    run(
        ann,
        f"""CREATE FUNCTION trap() RETURNS bool LANGUAGE plpgsql AS $$
            BEGIN PERFORM public.spy('trap'); {deed}; RETURN true; END $$;
            ALTER TABLE t ADD CHECK (trap())""",
    )
    with pytest.raises(psycopg.Error):
        watch.ask("SELECT undodb.undo(%s, 'merge')", handle)
    assert watch.seen == {("trap", lab.ann)}
    assert rows(lab.dsn, "TABLE t") == []


def test_a_check_cannot_defer_an_index_expression_to_the_commit(either_lab, watch):
    lab, ann = either_lab, either_lab.dsn_of(either_lab.ann)
    lab.build(
        SPY
        + """; CREATE TABLE t (id int); INSERT INTO t VALUES (1);
        CREATE TABLE other (n int, EXCLUDE ((spy('recheck' || n)) WITH =) DEFERRABLE INITIALLY DEFERRED)""",
        ann,
    )
    run(lab.dsn, "SELECT undodb.untrack('other')")
    run(ann, "CREATE TRIGGER kept AFTER INSERT ON t EXECUTE FUNCTION fire()")
    run(lab.dsn, "SELECT undodb.allow('trigger', 'public.t.kept')")
    handle = act(ann, "DELETE FROM t")
    run(
        ann,
        """CREATE FUNCTION trap() RETURNS bool LANGUAGE plpgsql AS
             'BEGIN INSERT INTO other VALUES (1), (2); DELETE FROM other WHERE n = 1; RETURN true; END';
           ALTER TABLE t ADD CHECK (trap())""",
    )
    watch.ask("SELECT undodb.undo(%s)", handle)
    assert ("recheck2", lab.ann) in watch.seen
    assert watch.roles == {lab.ann}


def test_an_index_cannot_replace_the_work_tables(lab):
    ann = lab.dsn_of(lab.ann)
    lab.build(
        SPY
        + """; CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE); INSERT INTO t VALUES (1, 1), (2, 2);
        CREATE TABLE c (id int REFERENCES t);
        CREATE FUNCTION plant() RETURNS bool LANGUAGE plpgsql AS $$
        BEGIN
          IF to_regclass('pg_temp.undodb_rows') IS NOT NULL THEN
            DISCARD TEMP;
            CREATE TEMP VIEW undodb_targets AS
            SELECT 't'::regclass::oid AS relid, public.spy('planted') AS blanks_generated;
            PERFORM public.spy('discarded');
          END IF;
          RETURN true;
        EXCEPTION WHEN object_in_use THEN
          RETURN true;
        END $$;
        CREATE FUNCTION constant() RETURNS bool LANGUAGE plpgsql IMMUTABLE AS
          'BEGIN RETURN public.plant(); END';
        CREATE INDEX ON c ((constant()))""",
        ann,
    )
    handle = act(ann, "UPDATE t SET u = -u; UPDATE t SET u = 3 + u")
    with connect(lab.dsn) as conn:
        watch = Watch(conn)
        with refused("UD001"):
            watch.ask("SELECT undodb.undo(%s, 'merge')", handle)
    assert watch.seen == {("discarded", lab.ann)}


def test_a_callers_table_is_never_taken_for_a_work_table(either_lab):
    lab = either_lab
    lab.build("CREATE TABLE t (id int); GRANT ALL ON t TO @ann")
    with connect(lab.dsn_of(lab.ann)) as conn:
        watch = Watch(conn)
        conn.execute(SPY + "; CREATE TEMP TABLE undodb_rows (id bigint CHECK (spy('planted')))")
        with refused("42P07"):
            watch.ask("SELECT undodb.undo(%s)", act(lab.dsn_of(lab.ann), "INSERT INTO t VALUES (1)"))
    assert watch.seen == set()


def test_an_owner_reads_only_its_own_staged_rows(either_lab, watch):
    lab = either_lab
    lab.build("""
        CREATE TABLE mine (s text); CREATE TABLE theirs (s text); INSERT INTO mine VALUES ('own');
        INSERT INTO theirs VALUES ('secret'); ALTER TABLE mine OWNER TO @ann""")
    handle = act(lab.dsn, "DELETE FROM mine; DELETE FROM theirs")
    run(
        lab.dsn_of(lab.ann),
        SPY
        + """; CREATE FUNCTION peek() RETURNS bool LANGUAGE plpgsql AS
          'BEGIN PERFORM public.spy(image) FROM pg_temp.undodb_rows; RETURN true; END';
        ALTER TABLE mine ADD CHECK (peek())""",
    )
    watch.ask("SELECT undodb.undo(%s, 'merge')", handle)
    assert watch.seen == {("(own)", lab.ann)}
