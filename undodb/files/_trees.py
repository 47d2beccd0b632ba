"""Making a change to many paths, and taking it back, which is the same operation.

It checks every path, then writes all new content to drafts, and only then touches the first path. A path that
is already as wanted is left alone, so an attempt that was killed can be repeated.
"""

import itertools
import os
import shutil
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from undodb.errors import Conflict
from undodb.files import _nodes, _versions
from undodb.files._nodes import is_folder
from undodb.files._root import ChangedError, Root
from undodb.files._tree_changes import TOP, Entry, TreeChange, joined
from undodb.files._versions import Version, is_unchanged

_WRITERS = 16  # Each draft is synced, and a file system commits waiting syncs together.


def make(root: Root, change: TreeChange) -> None:
    """Raises Conflict, having changed nothing, if a path is neither as before the change nor as after it."""
    _shift(root, change, change.top, "Nothing was changed: look at it, and call again.")


def take_back(root: Root, change: TreeChange) -> None:
    _shift(root, change, change.top.reversed(), "Nothing was undone: take that later change back first.")


class InterruptedChangeError(TimeoutError):
    """Some paths were changed, and others not. As a time-out, it leaves the call's outcome unknown."""


@dataclass
class _Step:
    name: bytes
    found: Version | None
    wanted: Version | None
    children: list["_Step"]
    draft: str | None = None

    @property
    def needs_draft(self) -> bool:
        if self.wanted is None or is_folder(self.wanted):
            return False
        return not self.found or (self.found.kind, self.found.sha256) != (
            self.wanted.kind,
            self.wanted.sha256,
        )

    def below(self) -> Iterator["_Step"]:
        for child in self.children:
            yield child
            yield from child.below()


def _shift(root: Root, change: TreeChange, top: Entry, advice: str) -> None:
    with root.locked(change.root) as folder, ExitStack() as finishing:
        try:
            step = _survey(folder, top, "")
            # The drafts are in the root, so its own time is set last, however this ends.
            finishing.callback(lambda: _finish_folder(folder, ending))
            ending = step.found
            finishing.enter_context(_nodes.opened(folder, TOP, stat.S_IRWXU))
            drafts = finishing.enter_context(_drafted(folder, change, step))
            for child in top.children if _nodes.names_in(drafts) else ():  # Writing the drafts took time.
                _survey(folder, child, "")
        except ChangedError as error:
            raise Conflict(f"{error} {advice}") from None
        try:
            for each in step.children:
                _carry_out(folder, each, drafts)
        except OSError as error:
            raise InterruptedChangeError(
                f"Only some of the files could be changed: {error}. Correct that, and undo the call."
            ) from error
        ending = step.wanted


def _survey(folder: int | None, entry: Entry, parent: str) -> _Step:
    """What there is to do. Changes nothing, and raises if it would overwrite or remove later work."""
    path, found = joined(parent, entry.name), _nodes.version_of(folder, entry.name)
    wanted = _wanted(path, found, entry.before, entry.after)
    with _nodes.entered(folder, entry.name, found) as inner:
        children = [_survey(inner, each, path) for each in entry.children]
        if not is_folder(wanted) and (others := _nodes.names_in(inner) - {each.name for each in children}):
            raise ChangedError(f"The file {joined(path, min(others))!r} was added later.")
    return _Step(entry.name, found, wanted, children)


def _wanted(path: str, found: Version | None, old: Version | None, new: Version | None) -> Version | None:
    if found and old and new and is_folder(found) and is_folder(old) and is_unchanged(old, new):
        # The folder only leads to the change, so what has happened to it since is left as it is.
        if found.mode == old.mode | stat.S_IRWXU:
            found = found.model_copy(update={"mode": old.mode})
        fields = ("mtime_ns", "attributes", "owner")
        same = [name for name in fields if getattr(found, name) == getattr(old, name)]
        return found.model_copy(update={name: getattr(new, name) for name in same})
    # A killed attempt can leave a folder open to its owner, or a gap where a folder and a file change places.
    folders = [each for each in (old, new) if each and is_folder(each)]
    on_the_way: list[Version | None] = [
        each.model_copy(update={"mode": each.mode | stat.S_IRWXU}) for each in folders
    ]
    on_the_way += [None] if len(folders) == 1 else []
    if any(is_unchanged(found, each) for each in (old, new, *on_the_way)):
        return new
    raise ChangedError(f"The {found.kind if found else 'file'} {path!r} was changed later.")


@contextmanager
def _drafted(root: int, change: TreeChange, top: _Step) -> Iterator[int]:
    """A folder with a draft of each new file and link, so that a full disk stops it before any change."""
    with suppress(FileNotFoundError):
        shutil.rmtree(change.draft, dir_fd=root)
    os.mkdir(change.draft, stat.S_IRWXU, dir_fd=root)
    try:
        with _nodes.opened(root, change.draft.encode(), stat.S_IRWXU) as drafts:
            steps = [each for each in top.below() if each.needs_draft]
            with ThreadPoolExecutor(_WRITERS) as pool:
                list(pool.map(partial(_write_draft, drafts, change), steps, itertools.count()))
            yield drafts
    finally:
        shutil.rmtree(change.draft, dir_fd=root)


def _write_draft(folder: int, change: TreeChange, step: _Step, number: int) -> None:
    assert step.wanted
    step.draft = name = str(number)
    version, content = step.wanted, change.content(step.wanted)
    if version.kind == "link":
        os.symlink(content, name, dir_fd=folder)
        _settle_link(folder, name.encode(), version)
        return
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        _versions.fill(descriptor, version, content)
    finally:
        os.close(descriptor)


def _settle_link(folder: int, name: bytes, version: Version) -> None:
    assert version.owner
    assert version.mtime_ns is not None
    os.chown(name, *version.owner, dir_fd=folder, follow_symlinks=False)
    os.utime(name, ns=(version.mtime_ns, version.mtime_ns), dir_fd=folder, follow_symlinks=False)


def _carry_out(folder: int, step: _Step, drafts: int) -> None:
    name, found, wanted = step.name, step.found, step.wanted
    if found and not is_folder(found) and (wanted is None or is_folder(wanted)):
        os.unlink(name, dir_fd=folder)
    if wanted and is_folder(wanted) and not is_folder(found):
        os.mkdir(name, wanted.mode | stat.S_IRWXU, dir_fd=folder)
        _set_mode(folder, name, wanted.mode | stat.S_IRWXU)
    if is_folder(found) or is_folder(wanted):
        with _nodes.opened(folder, name, stat.S_IRWXU, gives_back=False) as inner:
            for child in step.children:
                _carry_out(inner, child, drafts)
            if is_folder(wanted):
                _finish_folder(inner, wanted)
        if not is_folder(wanted):
            os.rmdir(name, dir_fd=folder)
    if step.draft:
        os.replace(step.draft, name, src_dir_fd=drafts, dst_dir_fd=folder)
    elif wanted and wanted.kind == "link":
        _settle_link(folder, name, wanted)
    elif wanted and wanted.kind == "file" and wanted != found:
        with _nodes.opened(folder, name, stat.S_IRUSR, gives_back=False) as descriptor:
            _versions.settle(descriptor, wanted)


def _set_mode(folder: int, name: bytes, mode: int) -> None:
    """mkdir leaves out what the umask forbids, and a repeat would not know the folder for its own."""
    with _nodes.opened(folder, name, stat.S_IRUSR) as descriptor:
        os.fchmod(descriptor, mode)


def _finish_folder(descriptor: int, version: Version | None) -> None:
    assert version
    if version.owner and os.geteuid() in (0, version.owner[0]):  # Only its owner may set a folder's time.
        _versions.settle(descriptor, version)
    with suppress(OSError):  # Some file systems cannot sync a folder.
        os.fsync(descriptor)
