"""Applying a command's changes, with no database: killed at each step, and as a user who is not root."""

import errno
import itertools
import os
import shutil
import tempfile
import traceback
from pathlib import Path

import pytest
from pydantic import ValidationError

from tests.support.file_trees import exact_picture, plant_project
from tests.support.harness import lacks
from undodb.files import _trees, _versions
from undodb.files._root import Root
from undodb.files._tree_changes import Entry, TreeChange
from undodb.shell._sandbox import Sandbox

pytestmark = pytest.mark.any_postgres

MIXED = "rm -r src notes.txt; echo x > src; mkdir -m 555 notes.txt; chmod 700 bin/run; ln -sfn bin link"
NOBODY = 65534


def tried(path, command):
    root = Root(path)
    sandbox = Sandbox(root, {"PATH": os.defpath}, 60)
    if why := sandbox.why_unavailable:
        lacks(why)
    ended, change = sandbox.try_out(command)
    assert (ended.status, ended.output) == (0, "")
    return root, TreeChange.model_validate_json(change.model_dump_json())


def in_a_child(work):
    """Its exit status."""
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def is_killed(shift, root, change, at):
    def work():
        calls = itertools.count()

        def dying(real):
            return lambda *args, **options: os._exit(9) if next(calls) == at else real(*args, **options)

        for name in ("replace", "unlink", "rmdir", "mkdir", "fchmod", "utime"):
            setattr(os, name, dying(getattr(os, name)))
        shift(root, change)

    status = in_a_child(work)
    assert status in (0, 9)
    return status == 9


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_is_mended_by_a_repeat(tmp_path):
    root, change = tried(plant_project(tmp_path / "root"), MIXED)
    before = exact_picture(root.path, folder_times=False)
    _trees.make(root, change)
    after = exact_picture(root.path, folder_times=False)
    for at in itertools.count():
        kills = []
        for shift, expected in ((_trees.take_back, before), (_trees.make, after)):
            kills.append(is_killed(shift, root, change, at))
            shift(root, change)
            assert exact_picture(root.path, folder_times=False) == expected, at
        if not any(kills):
            break
    assert at > 20


def test_a_full_disk_changes_nothing(tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    root, change = tried(plant_project(tmp_path / "root"), MIXED)
    before = exact_picture(root.path)
    monkeypatch.setattr(_versions, "fill", fill)
    with pytest.raises(OSError, match="No space"):
        _trees.make(root, change)
    assert exact_picture(root.path) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_owner_gets_back_what_it_has_locked_itself_out_of():
    def work():
        if os.geteuid() == 0:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        tempfile.tempdir = str(place)
        path = plant_project(place / "root", with_git=False)
        (path / "bin").chmod(0o555)
        before = exact_picture(path)
        for command in (
            "chmod 0 src/deep/old.c src/deep; chmod 644 src; chmod 555 .",
            "chmod u+w bin; rm bin/run; mkdir bin/new; echo x > bin/new/x; chmod -R a-w bin",
        ):
            root, change = tried(path, command)
            _trees.make(root, change)
            assert (path / "src").stat().st_mode & 0o777 == 0o644 or (path / "bin/new/x").exists()
            _trees.take_back(root, change)
            assert exact_picture(path) == before
        assert [each.name for each in place.iterdir()] == ["root"]

    place = Path(tempfile.mkdtemp(dir="/tmp"))
    place.chmod(0o777)
    try:
        tried(place, "touch x")
        assert in_a_child(work) == 0
    finally:
        shutil.rmtree(place, ignore_errors=True)


@pytest.mark.parametrize("name", [b"..", b"../x", b"", b"."])
def test_a_forged_change_cannot_leave_the_root(name):
    with pytest.raises(ValidationError, match="leads out"):
        Entry(name=b".", before=None, after=None, children=[{"name": name, "before": None, "after": None}])
