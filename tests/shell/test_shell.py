"""Shell commands: tried once on an overlay, applied through the journal, and undone exactly."""

import os
import shlex
import shutil
import socket
import subprocess
import sys

import pytest

import undodb
from tests.support.file_trees import exact_picture, plant_project
from tests.support.harness import lacks, rows, run, value
from tests.support.paths import ROOT
from undodb.files import _trees
from undodb.shell import Shell, _arguments, _overlay, _process
from undodb.tasks import compensating

pytestmark = pytest.mark.any_postgres

PYTHON = f"{shlex.quote(sys.executable)} -IS -c"
COMMANDS = [
    "rm -rf src bin",
    "rm -rf ./* .git .gitignore",
    "sed -i s/old/new/ notes.txt src/*.c",
    "mv notes.txt src/main.c",
    "mv src lib",
    "git clean -fdxq",
    "chmod 600 notes.txt; chmod -R go-rx src; chmod 750 .",
    "ln -s /etc/passwd outside; ln -sfn bin link; rm dangling; ln -sf notes.txt empty",
    "rm -r src; mkdir -p src/deep; echo new > src/deep/other",
    "rm -r src notes.txt link; echo file > src; mkdir notes.txt link; echo x > notes.txt/x",
    r"echo x > $'odd\n\xff name'; : > notes.txt; echo more >> bin/run; exit 3",
]


@pytest.fixture
def dsn(installed):
    return installed("CREATE TABLE notes (id int PRIMARY KEY)")


@pytest.fixture
def conn(dsn):
    with undodb.connect(dsn, actor="bot", autocommit=True) as opened:
        yield opened


@pytest.fixture
def root(tmp_path):
    return plant_project(tmp_path / "root")


@pytest.fixture
def shell(root):
    made = Shell(root)
    if why := made._sandbox.why_unavailable:
        lacks(why)
    return made


def approved(conn, dsn, shell, **arguments):
    """The request that the call first makes, and its result once that is approved."""
    with pytest.raises(undodb.ApprovalRequired) as held:
        conn.call(shell.run, **arguments)
    run(dsn, "SELECT undodb.approve(%s::text)", [held.value.request.id])
    return held.value.request, conn.call(shell.run, **arguments)


def test_commands_do_what_they_do_outside_and_are_undone_exactly(conn, shell, root, tmp_path):
    before = exact_picture(root)
    for number, command in enumerate(COMMANDS):
        twin = shutil.copytree(root, tmp_path / str(number), symlinks=True)
        status = subprocess.run(["bash", "-c", command], cwd=twin, check=False).returncode
        result = conn.call(shell.run, command=command)
        assert (result.value.exit_status, result.value.output) == (status, ""), command
        assert exact_picture(root, times=False) == exact_picture(twin, times=False) != before, command
        assert conn.undo(result.action.handle).status == "undone"
        assert exact_picture(root) == before, command


def test_a_command_runs_once_and_is_replayed_in_its_task(conn, shell, root):
    outcomes = []
    for _ in range(2):
        with conn.task("Draw a number", key="draw"):
            outcomes.append(shell.run("date +%N | tee -a drawn; echo warned >&2; rm empty"))
    assert outcomes[0] == outcomes[1]
    assert outcomes[0].output == (root / "drawn").read_text() + "warned\n"
    assert outcomes[0].changes == ["created drawn", "deleted empty"]


def test_a_task_is_rolled_back_with_its_rows(conn, dsn, shell, root):
    before = exact_picture(root)
    with pytest.raises(undodb.TaskRejected), conn.task("Tidy", rules=[undodb.rules.max_rows(0)]):  # noqa: PT012
        assert shell.run("ls src").changes == []
        shell.run("mv src lib && touch notes.txt")
        conn.execute("INSERT INTO notes VALUES (1)")
        shell.run("rm -r lib/deep")
    assert exact_picture(root) == before
    assert value(dsn, "SELECT state FROM undodb.tasks") == "rolled_back"


@pytest.mark.parametrize(
    ("later", "named"),
    [("echo mine > made/a", "made/a"), ("touch made/b", "made/b"), ("echo mine > empty", "empty")],
)
def test_later_work_is_a_conflict_that_changes_nothing(conn, shell, root, later, named):
    handle = conn.call(shell.run, command="mkdir made; touch made/a; rm empty; rm -r bin").action.handle
    subprocess.run(later, shell=True, cwd=root, check=True)
    before = exact_picture(root)
    with pytest.raises(undodb.Conflict, match=f"'{named}' was (changed|added) later"):
        conn.undo(handle)
    assert exact_picture(root) == before


def test_unrelated_later_work_stays(conn, shell, root):
    handle = conn.call(shell.run, command="rm src/main.c").action.handle
    (root / "src/new.c").write_text("mine")
    (root / "src").chmod(0o700)
    conn.undo(handle)
    assert (root / "src/main.c").exists()
    assert ((root / "src/new.c").read_text(), (root / "src").stat().st_mode & 0o777) == ("mine", 0o700)


def test_a_file_that_changes_while_the_command_runs_is_kept(conn, shell, root, monkeypatch):
    def edit_first(*arguments, real=_overlay.read_change):
        while (root / "notes.txt").stat().st_ctime_ns <= arguments[-1]:
            (root / "notes.txt").write_text("mine")
        return real(*arguments)

    monkeypatch.setattr(_overlay, "read_change", edit_first)
    with pytest.raises(undodb.Conflict, match="while the command ran"):
        conn.call(shell.run, command="echo more >> notes.txt; rm empty")
    assert ((root / "notes.txt").read_text(), (root / "empty").exists()) == ("mine", True)


def test_nothing_outside_the_root_is_written(conn, shell, root, tmp_path, monkeypatch):
    outside = tmp_path / "outside"
    outside.write_text("kept")
    (root / "door").symlink_to(tmp_path)
    for command in (f"echo x > {outside}", "rm ../outside", "touch door/new", "mv notes.txt ../moved"):
        outcome = conn.call(shell.run, command=command).value
        assert (outcome.exit_status, outcome.changes) == (1, [])
        assert "Read-only" in outcome.output
    assert (sorted(os.listdir(tmp_path)), outside.read_text()) == (["outside", "root"], "kept")  # noqa: PTH208

    monkeypatch.setenv("UNDODB_DSN", "secret")
    command = 'echo "$MODE$UNDODB_DSN" > "$TMPDIR/x"; cat "$TMPDIR/x"'
    assert conn.call(Shell(root, env={"MODE": "test"}).run, command=command).value.output == "test\n"


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_no_server_is_reached_until_a_person_agrees(conn, dsn, shell, tmp_path, family):
    address = ("127.0.0.1", 0) if family == "AF_INET" else str(tmp_path / "s")
    with socket.create_server(address, family=getattr(socket, family)) as server:
        server.setblocking(False)
        program = f"from socket import *; socketpair(); socket({family}).connect({server.getsockname()!r})"
        command = f"{PYTHON} {shlex.quote(program)}"
        assert "Error" in conn.call(shell.run, command=command).value.output
        with pytest.raises(BlockingIOError):
            server.accept()
        request, result = approved(conn, dsn, shell, command=command, network=True)
        server.accept()[0].close()
    assert request.reasons == ["the command may use the network, and has no undo"]
    with pytest.raises(undodb.NotUndoable):
        conn.undo(result.action.handle)


def test_only_the_approved_paths_are_opened(conn, dsn, shell, root, tmp_path):
    (tmp_path / "cache").mkdir()
    command = "touch ../cache/a ../b here"
    request, result = approved(conn, dsn, shell, command=command, paths=[tmp_path / "cache"])
    assert str(tmp_path / "cache") in request.reasons[0]
    assert (result.value.exit_status, (root / "here").exists()) == (1, True)
    assert ((tmp_path / "cache/a").exists(), (tmp_path / "b").exists()) == (True, False)


def test_without_bubblewrap_every_command_waits(conn, dsn, root, monkeypatch):
    path = os.environ["PATH"]
    monkeypatch.setenv("PATH", "")
    request, result = approved(conn, dsn, Shell(root, env={"PATH": path}), command="echo x >> made; cat made")
    assert "no sandbox and no undo, because bubblewrap is not installed" in request.reasons[0]
    assert (result.value.output, result.action.tier) == ("x\n", "irreversible")


def test_time_and_output_are_bounded(conn, shell, root):
    before = exact_picture(root)
    outcome = conn.call(Shell(root, timeout=0.5).run, command="rm empty; sleep 600").value
    assert (outcome.timed_out, outcome.exit_status, exact_picture(root)) == (True, 137, before)
    output = conn.call(shell.run, command=r"printf '\0\xff'; seq 200000; sleep 600 &").value.output
    assert output.startswith("\ufffd\ufffd1\n2\n")
    assert output.endswith("\n200000\n")
    assert "bytes left out" in output
    assert len(output) < _process.MAX_OUTPUT_BYTES + 100


def test_what_could_not_be_undone_is_refused(conn, dsn, shell, root, monkeypatch):
    os.link(root / "empty", root / "twin")
    monkeypatch.setattr(_overlay, "MAX_PATHS", 100)
    before = exact_picture(root)
    for command, why in {
        "rm twin": "hard links",
        "ln notes.txt again": "hard links",
        "mkfifo pipe": "pipe, socket or device",
        "chmod u+s bin/run": "this user's rights",
        "truncate -s 1G big; sleep 600": "256 MiB",
        "head -c 17M /dev/urandom > noise": "when compressed",
        "touch {1..101}": "100 paths",
        f"mkdir -p {'d/' * 70}": "folders deep",
        " ": "empty",
        "x" * 100_001: "100,000 bytes",
    }.items():
        with pytest.raises(undodb.Refused, match=why):
            conn.call(shell.run, command=command)
    for paths, why in ((["gone"], "There is no"), (["link"], "through a link")):
        with pytest.raises(undodb.Refused, match=why):
            conn.call(shell.run, command="true", paths=paths)
    with pytest.raises(TypeError, match="network True or False"):
        conn.call(shell.run, command="true", network="no")
    assert exact_picture(root) == before
    assert rows(dsn, "SELECT handle FROM undodb.effects UNION ALL SELECT id FROM undodb.requests") == []
    conn.undo(conn.call(shell.run, command=f"mkdir -p {'d/' * 64}").action.handle)


def test_the_verifier_sees_what_became_of_each_file(conn, shell):
    with conn.task("Tidy the folder", rules=undodb.rules.usual()) as moving:
        shell.run("mv src lib; chmod 600 notes.txt")
    with conn.task("Tidy the folder", rules=undodb.rules.usual()) as emptying:
        shell.run(": > notes.txt")
    assert (moving.state, emptying.state) == ("kept", "in_review")
    assert "notes.txt" in emptying.reasons[0]


def test_the_page(conn, shell, root):
    page = (ROOT / "docs/shell.md").read_text(encoding="utf-8")
    (root / "build").mkdir()
    (root / "Makefile").write_text("all:\n\ttouch old\n")
    example = page.split("```python\n")[1].partition("```")[0]
    exec(example.replace("/srv/project", str(root)), {"conn": conn})
    assert ((root / "build").is_dir(), "old" in (root / "Makefile").read_text()) == (True, True)
    counts = (_process.MAX_OUTPUT_BYTES, _arguments.MAX_COMMAND_BYTES, _overlay.MAX_PATHS, _overlay.MAX_DEPTH)
    sizes = (_overlay.MAX_BYTES, _overlay.MAX_COMPRESSED_BYTES)
    limits = [*(f"{each:,}" for each in counts), *(f"{each >> 20} MiB" for each in sizes)]
    assert [each for each in limits if each not in page] == []


def test_a_conflict_that_a_worker_met_is_not_called_undone(conn, dsn, shell, root, monkeypatch):
    with conn.task("Tidy") as task:
        shell.run("rm empty")
        shell.run("rm notes.txt")
    (root / "notes.txt").write_text("mine")
    worker = undodb.Worker(dsn, [shell.run])

    def after_the_worker(*arguments, real=compensating.compensate_all):
        worker.run_once()
        return real(*arguments)

    def only_once(*arguments, real=_trees.take_back):
        worker.stop()
        real(*arguments)

    monkeypatch.setattr(compensating, "compensate_all", after_the_worker)
    monkeypatch.setattr(_trees, "take_back", only_once)
    assert conn.undo(task.handle).status != "undone"
    assert ((root / "empty").exists(), (root / "notes.txt").read_text()) == (True, "mine")
