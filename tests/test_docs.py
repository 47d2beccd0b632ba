"""The code in the README, the docs and the examples runs, and what they list matches the product."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import undodb
from tests.support.clients import psql
from tests.support.harness import connect, rows, run, snapshot, value
from tests.support.paths import ROOT
from undodb.classify import MAX_BYTES, MAX_DEPTH, MAX_NESTING, MAX_TOKENS

pytestmark = pytest.mark.any_postgres

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
SHOP = (ROOT / "examples/shop.sql").read_text()


@pytest.fixture
def shop(installed):
    return installed(SHOP, exclude=("page_views",))


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code(page, language):
    """All of a page's blocks in that language, as one program."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", read(page), re.DOTALL | re.MULTILINE)
    assert blocks
    return "\n".join(blocks)


def prose(page):
    return re.sub(r"^```.*?^```$", "", read(page), flags=re.DOTALL | re.MULTILINE)


def launch(dsn, *command, stdin="", path=()):
    folders = [Path(sys.executable).parent, *path, os.environ["PATH"]]
    environment = os.environ | {"UNDODB_DSN": dsn, "PATH": os.pathsep.join(map(str, folders))}
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=environment,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def python(dsn, *arguments, stdin=""):
    return launch(dsn, sys.executable, *arguments, stdin=stdin)


def history(dsn):
    return rows(dsn, "SELECT actor, rows, undone_by IS NOT NULL FROM undodb.history ORDER BY created_at")


def test_the_readmes_install_command(empty_dsn):
    run(empty_dsn, SHOP)
    # The demo, pip and `undodb run` have tests of their own.
    [command] = [line for line in code("README.md", "sh").splitlines() if line.startswith("undodb install")]
    launch(empty_dsn, "sh", "-ec", command)
    assert "public.products" in value(empty_dsn, "SELECT undodb.status()")["tracked"]


def test_the_quick_start(empty_dsn, shop):
    run(empty_dsn, SHOP)
    launch(empty_dsn, "sh", "-ec", code("docs/quick-start.md", "sh"))
    assert history(empty_dsn)[0] == ("support-bot", 5, True)
    assert snapshot(empty_dsn) == snapshot(shop)


def test_the_readmes_python(shop):
    before = snapshot(shop)
    output = python(shop, "-c", code("README.md", "python"))
    request = value(shop, "SELECT id FROM undodb.requests WHERE status = 'pending'")
    assert output == f"5\nundodb approve {request}\n"
    assert history(shop) == [("support-bot", 1, True), ("support-bot", 1, False)]
    assert snapshot(shop) == before


def test_the_python_page(shop):
    with connect(shop) as operator, ThreadPoolExecutor() as pool:
        operator.execute("LISTEN undodb_requests")
        program = pool.submit(python, shop, "-c", code("docs/python.md", "python"))
        while not program.done():
            for request in list(operator.notifies(timeout=0.2, stop_after=1)):
                operator.execute("SELECT undodb.approve(%s)", [request.payload])
        program.result()
    assert rows(shop, "SELECT name, price FROM products ORDER BY id") == [("Cup", 17), ("Teapot", 78)]
    assert value(shop, "SELECT count(*) FROM page_views") == 0
    assert history(shop)[-2:] == [("support-bot", 5, True), ("support-bot", 5, False)]


def test_the_sql_page(server, shop):
    before = snapshot(shop)
    assert "Mug" in psql(server, shop, code("docs/sql.md", "sql"))
    assert history(shop) == [("support-bot", 1, True), ("postgres", 1, False)]
    assert snapshot(shop) == before


def test_the_getting_back_page(server, shop):
    prices = rows(shop, "SELECT price FROM products ORDER BY id")
    output = psql(server, shop, code("docs/getting-back.md", "sql"))
    assert all(word in output for word in ("partial", "partly_undone", '{"postgres": 1}'))
    assert rows(shop, "SELECT price FROM products ORDER BY id") == prices


def test_the_examples_setup_and_preview_and_undo(server, shop, empty_dsn):
    output = launch(empty_dsn, "sh", "-ec", code("examples/README.md", "sh"), path=[server.binaries])
    assert "public.order_lines would lose 2 (67%), by a cascade" in output
    assert history(empty_dsn) == [("cleanup-bot", 3, True), ("cleanup-bot", 3, False)]
    assert snapshot(empty_dsn) == snapshot(shop)


def test_conflict_and_merge(shop):
    assert "changed later" in python(shop, "examples/conflict_and_merge.py")
    assert rows(shop, "SELECT name, price FROM products WHERE id = 7") == [("Cup", 9.5)]


@pytest.mark.parametrize(("answer", "status", "left"), [("y", "used", 0), ("n", "denied", 2)])
def test_ask_a_person(shop, answer, status, left):
    assert "not recorded" in python(shop, "examples/ask_a_person.py", stdin=answer)
    assert value(shop, "SELECT status FROM undodb.requests") == status
    assert value(shop, "SELECT count(*) FROM page_views") == left


def test_langgraph_agent(shop):
    assert "A person must approve" in python(shop, "examples/langgraph_agent.py")
    assert history(shop) == [("shop-agent", 2, True), ("shop-agent", 2, False), ("shop-agent", 1, False)]
    assert rows(shop, "SELECT name FROM products ORDER BY id") == [("Mug",), ("Kettle",)]


def test_the_sqlalchemy_page(shop):
    assert "undodb approve" in python(shop, "-c", code("docs/sqlalchemy.md", "python"))
    assert history(shop) == [("support-bot", 2, True), ("support-bot", 2, False), ("support-bot", 1, False)]
    assert rows(shop, "SELECT name FROM products ORDER BY id") == [("Mug",), ("Kettle",)]


def test_refund_agent(shop):
    before = snapshot(shop)
    output = python(shop, "examples/refund_agent.py", "deletes-orders")
    assert all(part in output for part in ("public.orders", "reversed", "Task: rolled_back", "Files: []"))
    assert ("SMTP" in output, snapshot(shop)) == (False, before)

    output = python(shop, "examples/refund_agent.py", "mails-outside").splitlines()
    assert output[0] == "Payments: 73.00 refunded for order 1"
    assert output[2:] == ["Task: kept", "Files: ['receipts/1.txt']", "SMTP: mail to customer@example.com"]
    assert "audit@elsewhere.test" in value(
        shop, "SELECT statement FROM undodb.requests WHERE status = 'pending'"
    )
    assert value(shop, "SELECT sum(quantity) FROM order_lines") == 2


def test_the_tasks_page(shop):
    before = snapshot(shop)
    output = python(shop, "-c", code("docs/tasks.md", "python"))
    assert output.startswith("closing 1\nrolled_back")
    assert output.splitlines()[-1] in read("docs/tasks.md")
    assert snapshot(shop) == before


def test_the_verifier_page(shop):
    before = snapshot(shop)
    state, reasons = python(shop, "-c", code("docs/verifier.md", "python")).splitlines()
    assert (state, reasons[2:-2] in read("docs/verifier.md"), snapshot(shop)) == ("in_review", True, before)


def test_every_example_is_listed_and_tested():
    for example in ROOT.glob("examples/*.py"):
        assert example.name in read("examples/README.md")
        assert any(name.endswith(example.stem) for name in globals() if name.startswith("test_"))


def test_the_sql_page_lists_every_function_policy_and_error(shop):
    page = read("docs/sql.md")
    functions = rows(
        shop, "SELECT proname FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace AND proname !~ '^_'"
    )
    expected = [f"`{name}(" for (name,) in functions]
    expected += [
        f"| `{name}` | `{default}` |" for name, default, _ in rows(shop, "SELECT * FROM undodb.policy()")
    ]
    errors = [getattr(undodb, name) for name in undodb.__all__]
    expected += [
        f"| {error.sqlstate} | `{error.__name__}` |"
        for error in errors
        if (getattr(error, "sqlstate", None) or "").startswith("UD")
    ]
    assert [each for each in expected if each not in page] == []


def test_the_stated_limits_are_the_real_ones():
    for limit in (f"{MAX_BYTES >> 20} MiB", f"{MAX_TOKENS:,}", f"{MAX_DEPTH:,}", f"{MAX_NESTING} levels"):
        assert f"| {limit} |" in read("docs/limits.md")


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name})" in read("README.md")
