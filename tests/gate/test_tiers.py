"""The table of statements in docs/protection.md says what the gate does."""

import re

import pytest

import undodb
from tests.support.paths import ROOT

SETUP = (
    (ROOT / "examples/shop.sql").read_text(encoding="utf-8")
    + """
    CREATE SEQUENCE tickets;
    CREATE TYPE mood AS ENUM ('glad');
    CREATE VIEW cheap AS SELECT name FROM products WHERE price < 10;
    CREATE INDEX by_price ON products (price);
    CREATE PROCEDURE tidy() LANGUAGE sql AS 'DELETE FROM orders';
    CREATE FUNCTION rewind() RETURNS bigint RETURN setval('tickets', 1);
    CREATE SCHEMA reports;
    CREATE TABLE reports.days AS SELECT current_date AS day;
    CREATE MATERIALIZED VIEW reports.totals AS SELECT count(*) FROM reports.days WITH NO DATA;
"""
)


def documented():
    row = r"^\| .*? \| (`.*`) \| (safe|reversible|asked|irreversible|refused) \|$"
    found = re.findall(row, (ROOT / "docs/protection.md").read_text(encoding="utf-8"), re.MULTILINE)
    return [
        (example, outcome)
        for examples, outcome in found
        for example in re.findall("`(.*?)`", examples.replace(r"\|", "|"))
    ]


def outcome_of(conn, statement, requests):
    requests.clear()
    try:
        action = conn.execute(statement).action
    except undodb.ApprovalRequired:
        return "irreversible"
    except undodb.Refused:
        return "refused"
    if action is None:
        return "safe"
    assert conn.undo(action.handle).status == "undone", statement
    return "asked" if requests else action.tier


@pytest.mark.parametrize("outcome", ["safe", "reversible", "asked", "irreversible", "refused"])
def test_the_table_of_statements(installed, agent, outcome):
    requests = []

    def approve_if_reversible(request):
        requests.append(request)
        return request.preview.tier == "reversible" or None

    conn = agent(installed(SETUP, exclude=("page_views",)), on_approval=approve_if_reversible)
    examples = [example for example, expected in documented() if expected == outcome]
    assert examples
    found = {example: outcome_of(conn, example, requests) for example in examples}
    assert found == dict.fromkeys(examples, outcome)
