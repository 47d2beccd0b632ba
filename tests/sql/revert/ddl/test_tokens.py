"""The tokenizer in SQL, against Postgres's own scanner."""

import random

import pytest
from pglast import parser

from tests.support.harness import connect

PIECES = [
    *["drop", "Table", "é_1", "a$b", "x9", "_y", "e", "u", "b", "::", "12", *"(),.;[]=+*"],
    *['"a;b"', '"it\'s"', '"say ""x"""', '"É--"', r'U&"\0061b"', "''", "'a;b'", "'it''s'", r"'\'", "'/*'"],
    *[r"E'\';'", r"e'\\'", "$$ ; ' $$", "$a$ $$ ; $b$ $a$", "$é$;$é$", "'a'\n';'", "B'01'", "$1"],
    *[
        "x -- it's; \n",
        '+ -- "\r',
        "'a' -- ;\n 'b'",
        "/* ; ' */",
        "/* /* ; */ ' */",
        "/*/ */",
        "/* " * 12 + "*/ " * 12,
    ],
    *[f"'{'x;' * 300}'", f"x -- {';' * 500}\n", f"$t${';' * 2000}$t$"],
]


def expected(script):
    statements, depth = [[]], 0
    for token in parser.scan(script):
        text = script[token.start : token.end + 1]
        depth += (text == "(") - (text == ")")
        if text == ";" and depth <= 0:
            statements.append([])
            depth = 0
        elif token.name in ("SCONST", "BCONST"):
            statements[-1].append("'")
        elif token.name == "UIDENT":
            statements[-1].append('"ab')
        elif token.name == "PARAM":
            statements[-1] += ["$", text[1:]]
        elif text.startswith('"'):
            statements[-1].append('"' + text[1:-1].replace('""', '"'))
        elif not token.name.endswith("_COMMENT"):
            statements[-1].append(text.lower())
    return [tokens for tokens in statements if tokens]


@pytest.fixture
def tokens(installed):
    with connect(installed("")) as conn:
        yield lambda text: [each for (each,) in conn.execute("SELECT undodb._statements(%s)", [text])]


def test_it_agrees_with_postgres(tokens):
    chance = random.Random(13)
    for _ in range(150):
        script = "".join(f"{piece} " for piece in chance.choices(PIECES, k=chance.randrange(1, 60)))
        assert tokens(script) == expected(script), script


def test_a_function_body_is_part_of_its_statement(tokens):
    script = "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END; DROP VIEW v"
    assert [each[:2] for each in tokens(script)] == [["create", "function"], ["drop", "view"]]
    assert len(parser.split(script)) == 2
