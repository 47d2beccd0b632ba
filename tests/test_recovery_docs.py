"""The worked examples of getting data back do what their pages say."""

import re
import shlex

import pytest

from tests.support.cli_harness import cli
from tests.support.clients import psql
from tests.support.harness import rows, value
from tests.support.paths import ROOT

pytestmark = pytest.mark.any_postgres

PRODUCTS = "SELECT name, price::text FROM products ORDER BY id"
LINES = "SELECT quantity FROM {} ORDER BY order_id, product_id"
AS_BEFORE = {
    PRODUCTS: [("Cup", "8.50"), ("Kettle", "39.00")],
    LINES.format("order_lines"): [(4,), (1,), (2,)],
}
OUTCOMES = {
    "Stop it first": AS_BEFORE,
    "Find the mistake": AS_BEFORE,
    "The application has moved on": {PRODUCTS: [("Mug", "8.50"), ("Kettle", "42.00")]},
    "A counter is off": {LINES.format("order_lines"): [(4,), (1,), (3,)]},
    "Take back a part": {PRODUCTS: [("CUP", "8.50"), ("KETTLE", "39.00")]},
    "Others have built on it": AS_BEFORE,
    "A migration dropped something": AS_BEFORE,
    "Go back to a time": AS_BEFORE,
    "Get the rows out": {LINES.format("rescued.order_lines"): [(4,), (1,), (2,)]},
}


def blocks(text, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


EXAMPLES = {
    section.partition("\n")[0]: section
    for section in page("something-went-wrong.md").split("\n## ")
    if blocks(section, "sh")
}


@pytest.fixture
def shop(installed, monkeypatch):
    dsn = installed((ROOT / "examples/shop.sql").read_text(), exclude=("page_views",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


@pytest.mark.parametrize("title", EXAMPLES)
def test_something_went_wrong(shop, title):
    names = {"TIME": value(shop, "SELECT clock_timestamp()").isoformat()}
    printed = ""
    for line in blocks(EXAMPLES[title], "sh").splitlines():
        _, *arguments = [names.get(word, word) for word in shlex.split(line)]
        output = cli(*arguments).text
        printed += output
        if arguments[0] == "history":
            names["HANDLE"] = output.splitlines()[1][:8]
    assert blocks(EXAMPLES[title], "text") in printed
    assert {query: rows(shop, query) for query in OUTCOMES[title]} == OUTCOMES[title]


def test_reading_the_past(server, shop):
    output = psql(server, shop, blocks(page("reading-the-past.md"), "sql"))
    assert re.search(r"Kettle *\| *39.00 *\| *78.00", output)
    assert re.search(r"postgres *\| *1\b", output)
