"""What the classifier finds in the application's functions, views and rules."""

import pytest

from undodb.classify import Facts, Name, read_definition, read_routine

pytestmark = pytest.mark.any_postgres

SETVAL, T = Name(None, "setval"), Name(None, "t")


def plpgsql(body: str, clauses: str = "") -> Facts:
    return read_routine(
        "CREATE OR REPLACE FUNCTION public.f(a shop.item, VARIADIC b shop.state[])\n RETURNS SETOF t\n"
        f" LANGUAGE plpgsql {clauses}\nAS $function${body}$function$\n"
    )


# Every place where PL/pgSQL takes an expression.
DECLARATIONS = [
    "x CONSTANT numeric(4, 2) NOT NULL := @;",
    'x text COLLATE "C" DEFAULT @;',
    "x shop.t.c%TYPE = @; y t%ROWTYPE; z ALIAS FOR $1;",
    "c NO SCROLL CURSOR (p numeric(4, 2), q shop.state) FOR SELECT @;",
]
STATEMENTS = [
    "a.b := @;",
    "x = @ FROM t;",
    "x[@] := 1;",
    "commit := @;",
    "IF @ THEN NULL; END IF;",
    "IF a THEN ELSIF (CASE WHEN a THEN @ END) THEN ELSE END IF;",
    "CASE @ WHEN 1, 2 THEN NULL; ELSE NULL; END CASE;",
    "CASE WHEN @ THEN NULL; END CASE;",
    "<<l>> WHILE @ LOOP EXIT l; END LOOP l;",
    "LOOP CONTINUE WHEN @; END LOOP;",
    "FOR i IN REVERSE 9..1 BY @ LOOP END LOOP;",
    "FOR i IN (@) .. 2 LOOP END LOOP;",
    "FOR x, y IN SELECT @, 2 LOOP END LOOP;",
    "FOR r IN (SELECT 1) UNION (SELECT @) LOOP END LOOP;",
    "FOR r IN DELETE FROM t RETURNING @ LOOP END LOOP;",
    "FOR r IN c(p := @) LOOP END LOOP;",
    "FOREACH x SLICE 1 IN ARRAY (ARRAY[@]) LOOP END LOOP;",
    "RETURN @;",
    "RETURN NEXT @;",
    "RETURN QUERY WITH a AS (SELECT @) TABLE a;",
    "RAISE NOTICE '% %', 1, @;",
    "RAISE SQLSTATE '22012' USING HINT = 'a', DETAIL := @;",
    "ASSERT true, @;",
    "PERFORM @ FROM t;",
    "SELECT 1, 2 INTO STRICT a.b, x FROM t WHERE @;",
    "SELECT INTO x @;",
    "INSERT INTO t VALUES (1) RETURNING @ INTO x; GET DIAGNOSTICS x = ROW_COUNT;",
    "OPEN c(p := @); CLOSE c;",
    "OPEN c SCROLL FOR SELECT @; FETCH c INTO x; MOVE FORWARD ALL IN c;",
    "FETCH ABSOLUTE @ FROM c INTO x, y;",
    "CALL p(@);",
    "DECLARE BEGIN EXCEPTION WHEN SQLSTATE '22012' OR others THEN PERFORM @; RAISE; END;",
]


@pytest.mark.parametrize(
    "body",
    [f"#variable_conflict use_column\nDECLARE {each} BEGIN END" for each in DECLARATIONS]
    + [f"BEGIN {each} END;" for each in STATEMENTS],
)
def test_every_expression_is_read(body: str) -> None:
    facts = plpgsql(body.replace("@", "setval('s', 1)"))
    assert facts.escaping_calls == {SETVAL}
    assert (facts.dynamic, facts.schema_changes, facts.escapes) == (False, (), ())


@pytest.mark.parametrize(
    "statement",
    [
        "EXECUTE 'SELECT setval(''s'', 1)';",
        "q := format('SELECT SETVAL (%L, 1)', a); EXECUTE q INTO x USING 1;",
        "EXECUTE q USING 1, setval('s', 1) INTO x;",
        "RETURN QUERY EXECUTE q USING setval('s', 1);",
        "FOR r IN EXECUTE q USING setval('s', 1) LOOP END LOOP;",
        "OPEN c FOR EXECUTE q || setval('s', 1);",
    ],
)
def test_dynamic_sql_is_no_escape_in_itself(statement: str) -> None:
    facts = plpgsql(f"BEGIN {statement} END")
    assert (facts.dynamic, facts.escapes, facts.escaping_calls) == (True, (), {SETVAL})


@pytest.mark.parametrize(
    "rest",
    [
        "() RETURNS int LANGUAGE sql AS 'SELECT 1; SELECT setval(''s'', 1)'",
        "() RETURNS int LANGUAGE sql BEGIN ATOMIC SELECT 1; SELECT setval('s', 1); END",
        "() RETURNS int LANGUAGE sql RETURN setval('s', 1)",
        "(a int DEFAULT setval('s', 1)) RETURNS int LANGUAGE sql RETURN a",
    ],
)
def test_sql_functions(rest: str) -> None:
    facts = read_routine(f"CREATE OR REPLACE FUNCTION public.f{rest}")
    assert (facts.functions, facts.schema_changes, facts.dynamic) == ({SETVAL}, (), False)


def test_settings() -> None:
    assert plpgsql("BEGIN END", "SET search_path TO 'a'").changes_path
    assert plpgsql("BEGIN END", "SET session_replication_role TO 'replica'").refusals
    computed = plpgsql("BEGIN PERFORM set_config($1, 'x', true); END")
    assert (computed.refusals, computed.setting_parameters) == ((), set())


def test_declared_types_are_kept() -> None:
    assert Name("shop", "price") in plpgsql("DECLARE x shop.price; BEGIN END").types


@pytest.mark.parametrize("trouble", ["what is this;", "PERFORM 1" + "+1" * 30_000 + ";"], ids=["odd", "deep"])
def test_an_unreadable_body_is_over_approximated(trouble: str) -> None:
    facts = plpgsql(f'BEGIN {trouble} DELETE FROM ONLY t; PERFORM s."G"(setval(1)) FROM u; END')
    assert facts.dynamic
    assert facts.functions >= {Name("s", "G"), SETVAL}
    assert (T, "delete") in facts.writes
    assert Name(None, "u") in facts.reads
    assert (facts.escapes, facts.schema_changes) == ((), ())


def test_a_rule_gives_only_what_it_runs() -> None:
    facts = read_definition("CREATE RULE r AS ON INSERT TO v WHERE f() DO INSTEAD (DELETE FROM t; NOTIFY c);")
    assert facts == Facts(
        reads=frozenset({T}),
        writes=frozenset({(T, "delete")}),
        functions=frozenset({Name(None, "f"), Name("pg_catalog", "pg_notify")}),
    )


def test_a_prepared_statement_gives_what_it_runs() -> None:
    assert read_definition("PREPARE p AS SELECT setval('s', $1)").escaping_calls == {SETVAL}
