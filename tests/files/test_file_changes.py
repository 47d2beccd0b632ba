"""Changes to files, with no database: exact, confined to the root, and safe to repeat after a kill."""

import itertools
import os
import resource
import shutil
import signal
import sys

import pytest

from tests.support.file_trees import picture, plant
from undodb import Conflict, Refused
from undodb.files._changes import MAX_BYTES, Change, make, plan_delete, plan_move, plan_write, take_back
from undodb.files._root import OtherRootError, Root

pytestmark = pytest.mark.any_postgres

NEW = b"new \x80"
CALLS = {
    "create": (plan_write, "new.txt", NEW),
    "create in new folders": (plan_write, "bin/a/b/new.txt", NEW),
    "overwrite": (plan_write, "notes.txt", NEW),
    "overwrite read-only": (plan_write, "./empty", NEW),
    "delete": (plan_delete, "bin/run"),
    "move": (plan_move, "notes.txt", "a/b/notes.txt"),
    "move over": (plan_move, "notes.txt", "bin/run"),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def root(tmp_path):
    return Root(plant(tmp_path / "root"))


def planned(root, call):
    """As it comes back from the journal."""
    plan, *args = call
    return Change.model_validate_json(plan(root, *args).model_dump_json())


def made(root, call):
    make(root, change := planned(root, call), NEW)
    return change


@every_call
def test_a_change_is_made_and_taken_back_exactly(root, call):
    before = picture(root.path)
    change = planned(root, call)
    assert picture(root.path) == before

    make(root, change, NEW)
    after = picture(root.path)
    if change.source:
        assert (change.source in after, after[change.path]) == (False, before[change.source])
    elif change.after:
        usual = root.path.parent / "usual"
        usual.touch()
        assert after[change.path][0] == before.get(change.path, [usual.stat().st_mode])[0]
        assert (root.path / change.path).read_bytes() == NEW
    else:
        assert change.path not in after
    assert {name for name in after.keys() - before.keys() if not change.path.startswith(name)} == set()

    take_back(root, change)
    assert picture(root.path) == before


def test_changes_are_taken_back_newest_first(root):
    shutil.copy2(root.path / "notes.txt", root.path / "twin")
    before = picture(root.path)
    calls = [
        (plan_move, "twin", "notes.txt"),
        (plan_write, "a/x", NEW),
        (plan_write, "a/x", NEW),
        (plan_move, "notes.txt", "a/x"),
        (plan_write, "a/x", NEW),
        (plan_delete, "a/x"),
    ]
    changes = [made(root, call) for call in calls]
    assert picture(root.path).keys() == {"a", "bin", "bin/run", "empty"}
    for change in reversed(changes):
        take_back(root, change)
    assert picture(root.path) == before


def killed_at(step, work, *args):
    """Runs `work` in a child that gets SIGKILL after that many calls that touch the disk. True if it did."""
    if (child := os.fork()) == 0:
        count = itertools.count()
        touching = {os.open, os.mkdir, os.rmdir, os.replace, os.unlink, os.fchmod, os.utime}

        def watch(_frame, event, function):
            if event == "c_return" and function in touching and next(count) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.setprofile(watch)
            work(*args)
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


@every_call
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_point_is_mended_by_a_repeat(root, call):
    before = picture(root.path)
    change = made(root, call)
    after = picture(root.path, times=False)
    take_back(root, change)
    target = root.path / change.path
    whole = [tree[change.path][3] if change.path in tree else None for tree in (before, after)]

    for step in itertools.count():
        kills = killed_at(step, make, root, change, NEW)
        assert (target.read_bytes() if target.exists() else None) in whole
        make(root, change, NEW)
        assert picture(root.path, times=False) == after
        kills += killed_at(step, take_back, root, change)
        take_back(root, change)
        assert picture(root.path) == before
        if not kills:
            break
    assert step > 2


def edit(path):
    """Keeps the size and the time, so that only the content tells."""
    status = path.stat() if path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(b"?" * (status.st_size or 1 if status else 1))
    if status:
        path.chmod(status.st_mode)
        os.utime(path, ns=(0, status.st_mtime_ns))


def chmod(path):
    path.touch()
    path.chmod(0o711)


def swap_for_link(path):
    path.unlink(missing_ok=True)
    path.symlink_to("/nowhere")


@every_call
@pytest.mark.parametrize("meddle", [edit, chmod, swap_for_link])
def test_a_later_change_is_never_overwritten(root, call, meddle):
    change = made(root, call)
    meddle(root.path / change.path)
    later = picture(root.path)
    for step in (lambda: make(root, change, NEW), lambda: take_back(root, change)):
        with pytest.raises(Conflict, match="changed later"):
            step()
        assert picture(root.path) == later


@every_call
def test_a_change_between_plan_and_call_is_a_conflict(root, call):
    change = planned(root, call)
    edit(root.path / (change.source or change.path))
    later = picture(root.path)
    with pytest.raises(Conflict, match="call again"):
        make(root, change, NEW)
    assert picture(root.path) == later


@pytest.mark.parametrize("call", ["move", "move over"])
def test_a_new_file_at_the_source_of_a_move_stays(root, call):
    change = made(root, CALLS[call])
    (root.path / "notes.txt").write_text("someone's")
    later = picture(root.path)
    make(root, change)
    with pytest.raises(Conflict, match=r"notes\.txt"):
        take_back(root, change)
    assert picture(root.path) == later


def test_a_repeated_delete_spares_a_new_file_with_the_same_content(root):
    change = made(root, (plan_delete, "notes.txt"))
    (root.path / "notes.txt").write_bytes(b"old notes")
    (root.path / "notes.txt").chmod(0o640)
    with pytest.raises(Conflict):
        make(root, change)
    assert (root.path / "notes.txt").exists()


def test_a_new_folder_stays_if_someone_uses_it(root):
    change = made(root, CALLS["create in new folders"])
    (root.path / "bin/a/theirs").touch()
    take_back(root, change)
    assert [path.name for path in (root.path / "bin/a").iterdir()] == ["theirs"]


def test_a_folder_that_is_gone_is_a_conflict(root):
    change = made(root, CALLS["delete"])
    (root.path / "bin").rmdir()
    with pytest.raises(Conflict, match="its folder is gone"):
        take_back(root, change)


@pytest.mark.skipif(sys.platform != "linux", reason="Python has extended attributes only on Linux")
@pytest.mark.parametrize("call", [CALLS["overwrite"], (plan_delete, "notes.txt")])
def test_the_owner_and_extended_attributes_come_back(root, call):
    notes = root.path / "notes.txt"
    try:
        os.setxattr(notes, "user.origin", b"\xffscan")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    if os.geteuid() == 0:
        os.chown(notes, 1234, 5678)
    before = picture(root.path)
    take_back(root, made(root, call))
    assert (picture(root.path), os.getxattr(notes, "user.origin")) == (before, b"\xffscan")


def test_a_write_that_fails_leaves_nothing(root):
    before = picture(root.path)
    change = plan_write(root, "a/b/big", content := b"x" * 5000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            make(root, change, content)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert picture(root.path) == before


def test_what_is_refused(root, tmp_path):
    outside = plant(tmp_path / "outside")
    (root.path / "link").symlink_to(outside / "notes.txt")
    (root.path / "door").symlink_to(outside)
    os.mkfifo(root.path / "pipe")
    before = picture(tmp_path)
    refusals = {
        "../outside/notes.txt": "out of the root",
        "bin/../../outside/notes.txt": "out of the root",
        str(outside / "notes.txt"): "out of the root",
        "link": "symbolic link",
        "door/notes.txt": "symbolic link",
        "pipe": "special file",
        "bin": "is a folder",
        "notes.txt/x": "is a file",
        "": "names no file",
        "new/": "names no file",
        "a\0b": "NUL",
        "\ud800": "Unicode",
        "x" * 256: "too long",
        "x/" * 5000 + "x": "too long",
    }
    for path, why in refusals.items():
        for call in [
            (plan_write, path, NEW),
            (plan_delete, path),
            (plan_move, path, "x"),
            (plan_move, "empty", path),
        ]:
            with pytest.raises(Refused, match=why):
                planned(root, call)
    with pytest.raises(Refused, match="same file"):
        plan_move(root, "empty", "./empty")
    for call in [(plan_delete, "no/such"), (plan_move, "such", "x")]:
        with pytest.raises(FileNotFoundError, match="such"):
            planned(root, call)
    with pytest.raises(NotADirectoryError, match="Create it first"):
        Root(tmp_path / "no such")
    assert picture(tmp_path) == before


def test_what_could_not_be_put_back_can_only_be_moved(root):
    with (root.path / "big").open("wb") as big:
        big.truncate(MAX_BYTES + 1)
    (root.path / "linked").hardlink_to(root.path / "notes.txt")
    for path, why in {"big": "over 10 MiB", "linked": "hard links"}.items():
        for call in [(plan_write, path, NEW), (plan_delete, path), (plan_move, "empty", path)]:
            with pytest.raises(Refused, match=why):
                planned(root, call)
        status = (root.path / path).stat()
        take_back(root, made(root, (plan_move, path, "aside")))
        assert os.path.samestat((root.path / path).stat(), status)
    with pytest.raises(Refused, match="over 10 MiB"):
        plan_write(root, "new", bytes(MAX_BYTES + 1))


def test_a_folder_swapped_for_a_link_is_not_followed(root, tmp_path):
    change = planned(root, CALLS["delete"])
    (root.path / "bin").rename(tmp_path / "outside")
    (root.path / "bin").symlink_to(tmp_path / "outside")
    with pytest.raises(Conflict):
        make(root, change)
    assert (tmp_path / "outside/run").exists()


@pytest.mark.parametrize("at_the_same_path", [False, True])
def test_another_root_never_acts(root, tmp_path, at_the_same_path):
    change = made(root, CALLS["overwrite"])
    other = shutil.copytree(root.path, tmp_path / "copy")
    if at_the_same_path:
        root.path.rename(tmp_path / "away")
        other = other.rename(root.path)
    before = picture(tmp_path)
    for step in (make, take_back):
        with pytest.raises(OtherRootError, match="same folder"):
            step(Root(other), change)
    assert picture(tmp_path) == before
