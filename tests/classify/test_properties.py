"""No spelling of a write is safe, no spelling of a read is held, and no text breaks the classifier."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from undodb.classify import classify, read_definition, read_routine, read_script
from undodb.errors import Error
from undodb.models import Tier

pytestmark = pytest.mark.any_postgres

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

# Tokens are separated by spaces. `T` is a table, `S` a string, and `@` the SQL that is wrapped.
READS = ["select S from T", "table T", "values ( S )", "select * from T where n in ( select 1 ) for update"]
WRITES = [
    "delete from T returning S",
    "update T set n = S where id = 1 returning *",
    "insert into T values ( S ) returning *",
    "merge into T using u on true when matched then delete returning *",
]
QUERY_WRAPPERS = ["with a as ( @ ) select S", "with recursive a as materialized ( @ ) table T"]
WRAPPERS = ["@", "explain analyze @", "explain ( verbose , analyze true ) @", "copy ( @ ) to stdout"]
SCRIPTS = ["@", "; @ ;", "select S ; @", "begin ; @ ; commit"]
GAPS = [" ", "\n", "\t\r\n", "/**/", "/* ' /* ; */ delete from t */", '-- " $$ drop table t\n', "--\r"]
SPELLINGS = {
    "T": ["t", '"T;--"', 's."delete"', 'U&"\\0074"', "é$$"],
    "S": ["'--'", "'it''s; delete from t'", "E'\\'/*'", "'\\'", "$q$ $$ '; truncate t$q$", "'é🙂'"],
}


@st.composite
def spelled(draw: st.DrawFn, cores: list[str]) -> str:
    template = draw(st.sampled_from(cores))
    layers = draw(st.lists(st.sampled_from(QUERY_WRAPPERS), max_size=3))
    for layer in (*layers, draw(st.sampled_from(WRAPPERS)), draw(st.sampled_from(SCRIPTS))):
        template = layer.replace("@", template)
    random = draw(st.randoms(use_true_random=True))
    return "".join(
        random.choice(SPELLINGS.get(word, [word, word.upper(), word.title()])) + random.choice(GAPS)
        for word in template.split()
    )


@seeded
@given(spelled(READS))
def test_a_read_is_safe(sql: str) -> None:
    assert classify(sql).tier is Tier.SAFE
    assert "delete from" not in read_script(sql).redacted


@seeded
@given(spelled(WRITES))
def test_a_write_is_never_safe(sql: str) -> None:
    assert classify(sql).tier is Tier.REVERSIBLE
    assert read_script(sql).facts.writes


@seeded
@given(spelled(WRITES), st.booleans(), st.integers(0, 400), st.integers(0, 9), st.text(max_size=3))
def test_mangled_text_raises_only_our_errors(sql: str, block: bool, at: int, cut: int, junk: str) -> None:
    at %= len(sql)
    sql = sql[:at] + junk + sql[at + cut :]
    body = f"$body$ BEGIN {sql}; END $body$"
    with suppress(Error):
        classify(f"DO {body}" if block else sql)
    read_definition(sql)
    read_routine(f"CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS {body}")
