"""Text is read by the grammar of the server that will run it."""

import pytest
from pglast import keywords

from tests.support.harness import connect, run, value
from tests.support.wrapper import held
from undodb.classify import Name, classify, read_routine, read_script
from undodb.classify.grammar import KEYWORDS_SINCE
from undodb.errors import Unreadable

RESTRICTED = keywords.RESERVED_KEYWORDS | keywords.COL_NAME_KEYWORDS | keywords.TYPE_FUNC_NAME_KEYWORDS


def test_the_list_has_every_word_that_this_server_treats_differently(server):
    with connect(server.dsn()) as conn:
        known = {word for (word,) in conn.execute("SELECT word FROM pg_get_keywords() WHERE catcode <> 'U'")}
        newer = {word for word, since in KEYWORDS_SINCE.items() if since > conn.info.server_version}
    assert RESTRICTED - known == newer


@pytest.mark.any_postgres
@pytest.mark.parametrize("word", KEYWORDS_SINCE)
def test_a_newer_keyword_is_a_name_to_an_older_server(word):
    name, version = Name(None, word), KEYWORDS_SINCE[word] - 1
    for arguments in ("", "a", "a, '$.b'"):
        assert read_script(f"SELECT {word.upper()}({arguments})", version).facts.functions == {name}
    script = read_script(f"SELECT 'é{word}' FROM {word}; UPDATE t SET {word} = 1", version)
    assert [each.text for each in script.statements] == script.text.split("; ")
    assert name in script.facts.reads
    body = f"CREATE FUNCTION f() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN {word}(a, b); END'"
    assert read_routine(body, version).functions == {name}
    assert classify(f"CREATE TABLE t ({word} text); SELECT {word}(1, 2, 3)").tier == "reversible"


@pytest.mark.any_postgres
def test_newer_syntax_is_still_read_where_the_server_has_it():
    assert read_script("SELECT json_value(a, '$' RETURNING int)", 170000).facts.functions == set()
    assert read_script("SELECT a IS NOT JSON, json_array(b FORMAT JSON), c::json", 160000).statements
    with pytest.raises(Unreadable, match='column 12: syntax error at or near "json_value"'):
        read_script("SELECT a b json_value", 150000)


def test_the_gate_reads_as_its_server_does(agent, installed):
    dsn = installed("CREATE SEQUENCE marker")
    run(dsn, """CREATE FUNCTION "json_value"(jsonb, text) RETURNS bigint RETURN setval('marker', 99)""")
    run(
        dsn, "CREATE FUNCTION outer_call() RETURNS text LANGUAGE sql AS $$SELECT json_value('1', '$')::text$$"
    )
    conn = agent(dsn)
    for statement in ("SELECT json_value('1', '$')", "SELECT outer_call()"):
        if conn.info.server_version < KEYWORDS_SINCE["json_value"]:
            assert "setval" in held(conn.execute, statement).reasons[0]
        else:
            assert conn.execute(statement).fetchone() == ("1",)
    assert not value(dsn, "SELECT is_called FROM marker")
    if conn.info.server_version < KEYWORDS_SINCE["system_user"]:
        conn.execute("CREATE TABLE logins (system_user text); INSERT INTO logins (system_user) VALUES ('a')")
        assert conn.execute("UPDATE logins SET system_user = 'b' WHERE system_user = 'a'").action.rows == 1
