"""The demo tells its story, and leaves nothing behind."""

import os
import re
import signal
import tempfile
from pathlib import Path

import httpx2
import pytest

from tests.support.cli_harness import finish, spawn, wait_until
from tests.support.console_harness import Page
from tests.support.harness import value
from undodb.admin.server import _running_processes

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def scratch():
    """The demo's temporary folder. Unlike tmp_path, the user who runs Postgres for root can enter it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def demo(server, scratch):
    settings = {
        "TMPDIR": str(scratch),
        "UNDODB_PG_BIN": str(server.binaries),
        "UNDODB_DSN": server.dsn("unused"),
    }
    with spawn("demo", env={**os.environ, **settings}, start_new_session=True) as process:
        yield process


def test_the_story(demo, scratch):
    outcome = finish(demo)
    steps = [
        str(scratch),
        'name: "Coffee mug" -> "Mug"',
        'name: "Mug" -> "Coffee mug"',
        "would change 6 rows",
        "cascade",
        '+ public.customers id=1  name="Grace"',
        "6 rows, undone",
        "drops table public.products",
        "creates table public.products",
        "creates constraint order_lines_product_fkey",
        "3 rows, undone",
        "Kettle",
        "Conflict",
        "by alice",
        "Teapot  19.00",
        "price: 0.00 -> 39.00",
        "Steel kettle  39.00",
        "ApprovalRequired",
        "1,200 deleted",
        "Denied: Keep them",
        "1200",
        "support-bot (role postgres)",
    ]
    assert re.search(".*?".join(map(re.escape, steps)), outcome.text, re.DOTALL), outcome.out
    assert (outcome.err, list(scratch.iterdir())) == ("", [])


@pytest.mark.parametrize("moment", ["*/data", "*/data/postmaster.opts"], ids=["initdb", "running"])
def test_ctrl_c_cleans_up(demo, scratch, moment):
    wait_until(lambda: list(scratch.glob(moment)))
    children = {pid for pid, parent in _running_processes().items() if parent == demo.pid}
    os.killpg(demo.pid, signal.SIGINT)  # As a terminal does, to the whole group that we started.
    assert "Interrupted" in finish(demo).failure(130)
    assert children
    assert (children & _running_processes().keys(), list(scratch.iterdir())) == (set(), [])


def test_the_console_opens_on_the_demos_data(server, scratch):
    settings = {"TMPDIR": str(scratch), "UNDODB_PG_BIN": str(server.binaries)}
    with spawn("demo", "--console", "--port=0", env={**os.environ, **settings}) as process:
        try:
            dsn = next(line for line in process.stdout if b" psql " in line).split()[-1].decode()
            assert value(dsn, "SELECT count(*) FROM products") > 0
            address = next(line for line in process.stdout if b"?token=" in line).split()[-1].decode()
            with httpx2.Client(follow_redirects=True, trust_env=False) as client:
                timeline = Page(client, client.get(address))
                assert "Dropped table public.products" in timeline.text
                assert "Approve" in timeline.follow("Approvals 1 waiting").buttons
                assert "Cancel" in timeline.follow("Effects 1 waiting").buttons
                assert "Rolled back" in timeline.follow("Tasks").text
        finally:
            process.send_signal(signal.SIGINT)
        outcome = finish(process)
    assert "The throwaway Postgres is gone" in outcome.text
    assert (outcome.err, list(scratch.iterdir())) == ("", [])


def test_missing_binaries_get_one_line(tmp_path):
    process = spawn("demo", env={**os.environ, "UNDODB_PG_BIN": str(tmp_path)})
    assert "holds no usable Postgres" in finish(process).failure()
