"""Reads what a command left in an overlay's upper folder as a change to the root below it."""

import os
import stat
import zlib
from contextlib import suppress
from pathlib import Path

from undodb.errors import Conflict, Refused
from undodb.files import _nodes
from undodb.files._nodes import is_folder
from undodb.files._root import Identity, Root, draft_name
from undodb.files._tree_changes import TOP, Entry, TreeChange
from undodb.files._versions import Version, can_own

MAX_PATHS = 20_000
MAX_DEPTH = 64
MAX_BYTES = 256 << 20
MAX_COMPRESSED_BYTES = 15 << 20  # In base64, and with the paths, it must fit the journal.

_OPAQUE = "user.overlay.opaque"


def cannot_be_undone(why: str) -> Refused:
    return Refused(
        f"The command {why}, so it could not be undone. Nothing was changed. Do less at once, or call again "
        'with paths=["."], which waits for a person and has no undo.'
    )


def check_size(upper: Path) -> None:
    """For while the command runs, so what vanishes or cannot be read meanwhile is passed over."""
    pending, paths, size = [os.fspath(upper)], 0, 0
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                paths += 1
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    size += entry.stat(follow_symlinks=False).st_size
                _check_limits(paths, size)


def _check_limits(paths: int, size: int) -> None:
    if paths > MAX_PATHS:
        raise cannot_be_undone(f"changes over {MAX_PATHS:,} paths")
    if size > MAX_BYTES:
        raise cannot_be_undone(f"changes over {MAX_BYTES >> 20} MiB of files")


def read_change(root: Root, identity: Identity, upper: Path, started_ns: int) -> TreeChange | None:
    if upper.stat().st_mode & (stat.S_IRUSR | stat.S_IXUSR) != stat.S_IRUSR | stat.S_IXUSR:
        raise cannot_be_undone("makes the root unreadable")
    reader = _Reader(started_ns)
    descriptor = os.open(upper, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with root.locked(identity) as lower:
            top = reader.entry(lower, descriptor, (TOP,), shows_lower=True)
    finally:
        os.close(descriptor)
    return TreeChange(root=identity, top=top, contents=reader.contents, draft=draft_name()) if top else None


class _Reader:
    def __init__(self, started_ns: int) -> None:
        self.contents: dict[str, bytes] = {}
        self._started_ns = started_ns
        self._paths = self._bytes = self._compressed_bytes = 0

    def entry(
        self, lower: int | None, upper: int | None, path: tuple[bytes, ...], *, shows_lower: bool
    ) -> Entry | None:
        """`shows_lower`: whether the lower folder's names are still seen beside the upper one's."""
        name = path[-1]
        old, new = _nodes.status_of(lower, name), _nodes.status_of(upper, name)
        if new and stat.S_ISCHR(new.st_mode) and new.st_rdev == 0:  # how an overlay notes a deletion
            upper = new = None
        self._check(path, old, new, lower)
        before = _nodes.version_of(lower, name, with_content=True)
        after = _nodes.version_of(upper, name, with_content=True)
        if before and after and len(path) == 1:  # The upper folder is ours, whoever owns the root.
            after = after.model_copy(update={"owner": before.owner})
        before, after = self._stored(before, after)
        with _nodes.entered(lower, name, before) as below, _nodes.entered(upper, name, after) as above:
            shows_lower = shows_lower and above is not None and _OPAQUE not in os.listxattr(above)
            names = _nodes.names_in(above) | (set() if shows_lower else _nodes.names_in(below))
            entries = (
                self.entry(below, above, (*path, each), shows_lower=shows_lower) for each in sorted(names)
            )
            children = list(filter(None, entries))
        if before and after and is_folder(before) and is_folder(after) and not children:
            # A temporary file that came and went has changed its folder's time, and nothing else.
            after = after.model_copy(update={"mtime_ns": before.mtime_ns})
        return (
            Entry(name=name, before=before, after=after, children=children)
            if children or before != after
            else None
        )

    def _check(
        self,
        path: tuple[bytes, ...],
        old: os.stat_result | None,
        new: os.stat_result | None,
        lower: int | None,
    ) -> None:
        shown = repr(b"/".join(path[1:]).decode(errors="backslashreplace")[:200])
        files = [each for each in (old, new) if each and not stat.S_ISDIR(each.st_mode)]
        self._paths += len(path) > 1
        self._bytes += max((each.st_size for each in files), default=0)
        _check_limits(self._paths, self._bytes)
        if len(path) > MAX_DEPTH + 1:
            raise cannot_be_undone(f"changes a path that is over {MAX_DEPTH} folders deep")
        if any(not (stat.S_ISREG(each.st_mode) or stat.S_ISLNK(each.st_mode)) for each in files):
            raise cannot_be_undone(f"changes {shown}, which is a pipe, socket or device")
        if any(each.st_nlink > 1 for each in files):
            raise cannot_be_undone(f"changes {shown}, which has other hard links")
        if new and stat.S_ISREG(new.st_mode) and new.st_mode & (stat.S_ISUID | stat.S_ISGID):
            raise cannot_be_undone(
                f"leaves {shown} as a program that others could run with this user's rights"
            )
        if old and lower is not None and len(path) > 1 and not can_own(old, os.fstat(lower)):
            raise cannot_be_undone(f"changes {shown}, which belongs to another user or group")
        if old and not stat.S_ISDIR(old.st_mode) and old.st_ctime_ns > self._started_ns:
            raise Conflict(f"Someone changed {shown} while the command ran. Nothing was changed: call again.")

    def _stored(self, before: Version | None, after: Version | None) -> list[Version | None]:
        """The two without their content, which is kept apart if it changes."""
        stays = before and after and (before.kind, before.sha256) == (after.kind, after.sha256)
        for each in filter(None, () if stays else (before, after)):
            if each.content is not None and each.sha256 not in self.contents:
                self._keep(each.sha256, each.content)
        return [each and each.model_copy(update={"content": None}) for each in (before, after)]

    def _keep(self, sha256: str, content: bytes) -> None:
        compressor, chunks = zlib.compressobj(1), []
        for start in range(0, len(content), 1 << 20):  # in pieces, so that too much is refused soon
            chunks.append(compressor.compress(content[start : start + (1 << 20)]))
            self._count(chunks[-1])
        chunks.append(compressor.flush())
        self._count(chunks[-1])
        self.contents[sha256] = b"".join(chunks)

    def _count(self, compressed: bytes) -> None:
        self._compressed_bytes += len(compressed)
        if self._compressed_bytes > MAX_COMPRESSED_BYTES:
            raise cannot_be_undone(
                f"changes files that take over {MAX_COMPRESSED_BYTES >> 20} MiB when compressed"
            )
