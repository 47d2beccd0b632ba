"""The statements in the history hold no literals."""

import random

import pytest

from tests.support.harness import connect

# Every literal and comment holds a 7 or a Z, and nothing else does.
SECRETS = [
    "'Z'", "'Z''Z'", "'Z\"Z'", "'Z--Z'", "'Z/*Z'", "'Z$$Z'", "'Z\\'", "'Z'\n'Z'", "'Z\nZ'", "'é Z'",
    "E'Z\\'Z'", "E'Z\\\\'", "e'\\'Z''Z'", "U&'Z\\0077'", "X'77'", "N'Z'",
    "$$Z$$", "$$Z'Z$$", "$a$Z$$Z$a$", "$_1$Z$_1$", "$é$Z$é$",
    "7", "77.7", ".7", "7.", "7e7", "7e-7", "-7", "0x77", "7_777",
    "--Z'Z\n", "--Z\r", "/*Z*/", "/*Z'*/", "/*/*Z*/Z*/", "/*Z**/", "/*/Z*/",
]  # fmt: skip
OTHERS = ["SELECT", "t1", "é", "a$b", "$1", '"a b"', '"a\'b"', '"a""b"', '"--"', "-", "/", "*", "x" * 480]
GAPS = [" ", "\n", ",", "(", "=", "::", "["]


@pytest.fixture
def redact(installed):
    with connect(installed("")) as conn:
        query = "SELECT undodb._without_literals(s) FROM unnest(%s::text[]) s"
        yield lambda statements: [kept for (kept,) in conn.execute(query, [list(statements)])]


def test_the_shape_of_a_statement_is_kept(redact):
    expected = {
        'UPDATE "t1" SET a = a - $1 WHERE id = $2': 'UPDATE "t1" SET a = a - $1 WHERE id = $2',
        "UPDATE t1 SET a = 'it''s', b = 1.5 WHERE id = $12": "UPDATE t1 SET a = ?, b = ? WHERE id = $12",
        "/* app */ -- note\nDELETE FROM t": "DELETE FROM t",
        "UPDATE t SET a = $$x$$ WHERE true": "UPDATE t SET a =  ...",
        "x" * 1000: "x" * 1000,
        "x" * 1001: "x" * 1000 + " ...",
    }
    assert redact(expected) == list(expected.values())


def test_no_literal_or_comment_is_kept(redact):
    choose = random.Random(0)
    statements = [f"SELECT{gap}{secret}" for gap in GAPS for secret in SECRETS] + SECRETS
    for _ in range(5000):
        tokens = choose.choices(SECRETS + OTHERS * 3, k=choose.randint(1, 8))
        statements.append("".join(token + choose.choice(GAPS) for token in tokens))
    for statement, kept in zip(statements, redact(statements), strict=True):
        assert not {"7", "Z"} & set(kept), statement
