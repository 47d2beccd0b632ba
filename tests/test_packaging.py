"""Installed outside the checkout, from a wheel or from a git URL, undodb has all that it needs."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.cli_harness import NAME, RENAME, SHOP
from tests.support.harness import act, as_role, run, value

pytestmark = pytest.mark.any_postgres

CHECKOUT = Path(__file__).parent.parent
LOAD_CONSOLE = """
import sys
from starlette.testclient import TestClient
from undodb.console import create_app

client = TestClient(create_app(sys.argv[1], user=lambda _: "alice"))
for path in ("/", "/static/console.css", "/static/console.js", "/static/icon.svg"):
    print(client.get(path).raise_for_status().text.encode())
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(folder):
    """A repository of the working tree as it is, so that the test needs no commit and no .git."""
    shutil.copytree(
        CHECKOUT,
        folder,
        ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", ".hypothesis", "__pycache__"),
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--message=Snapshot"]):
        call("git", *step, cwd=folder)
    return folder


def from_wheel(source, folder):
    # Builds the sdist, and the wheel from that, as a release does.
    call(sys.executable, "-m", "build", "--outdir", folder / "dist", source)
    [wheel] = folder.glob("dist/*.whl")
    return wheel


def from_git(source, _folder):
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [from_wheel, from_git])
def test_the_installed_command(requirement, tmp_path, server, new_role, new_database):
    source = committed_copy(tmp_path / "source")
    home = tmp_path / "venv"
    venv.create(home)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    call(*pip, "install", "--no-deps", requirement(source, tmp_path))
    shutil.rmtree(source)
    # Borrows the dependencies. A folder named in a .pth file has its own .pth files ignored, so the
    # checkout stays out of reach.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    environment = {"PATH": os.environ["PATH"], "UNDODB_PG_BIN": str(server.binaries)}
    outside = {"cwd": tmp_path, "env": environment}
    assert call(python, "-c", "import undodb; print(undodb.__file__)", **outside).startswith(str(packages))
    undodb = home / "bin" / "undodb"
    assert (packages / "undodb/_native/Makefile").exists()
    assert "6 rows, undone" in call(undodb, "demo", **outside)

    owner = new_role()
    dsn = as_role(new_database(owner=owner), owner)
    run(dsn, SHOP)
    status = json.loads(call(undodb, "install", "--json", "--dsn", dsn, **outside))
    assert (status["installer"], len(status["tracked"])) == (owner, 4)
    assert "No actions yet" in call(python, "-c", LOAD_CONSOLE, dsn, **outside)
    call(undodb, "undo", act(dsn, RENAME), "--dsn", dsn, **outside)
    assert value(dsn, NAME) == "Coffee mug"
